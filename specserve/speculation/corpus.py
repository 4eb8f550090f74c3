"""The tokens of earlier requests, indexed by their n-grams, in bounded memory."""

from dataclasses import dataclass, field
from itertools import count

from specserve.speculation.matching import common_ending

_GRAMS = (8, 3)  # the longer finds the right occurrence where the shorter has many
_TOKENS_A_SHELF = 16  # what a shelf's own memory counts as


@dataclass
class _Shelf:
    """Those of one scope. An n-gram's hash leads to its latest occurrence, as a text's number and an end."""

    texts: list[str] = field(default_factory=list)
    places: dict[int, int] = field(default_factory=dict)


class Corpus:
    """Two generations: when the young one has half the capacity, the old one is dropped."""

    def __init__(self, capacity: int) -> None:
        self._half = capacity // 2
        self.clear()

    def clear(self) -> None:
        self._generations: list[dict[bytes, _Shelf]] = [{}, {}]
        self._young_size = 0

    def add(self, scope: bytes, text: str) -> None:
        text = text[max(0, len(text) + _TOKENS_A_SHELF - self._half) :]
        if len(text) <= min(_GRAMS):
            return
        if self._young_size + len(text) + _TOKENS_A_SHELF > self._half:
            self._generations, self._young_size = [{}, self._generations[0]], 0
        shelf = self._generations[0].setdefault(scope, _Shelf())
        for size in _GRAMS:
            grams = (text[start : start + size] for start in range(len(text) - size))
            shelf.places.update(zip(map(hash, grams), count(len(shelf.texts) * self._half + size)))
        shelf.texts.append(text)
        self._young_size += len(text) + _TOKENS_A_SHELF

    def longest_match(self, scope: bytes, tail: str) -> tuple[int, str, int]:
        """The length of a match of the end of `tail`, the text that holds it, and its end there."""
        best = (0, "", 0)
        for shelf in filter(None, (generation.get(scope) for generation in self._generations)):
            for size in _GRAMS:
                if (place := shelf.places.get(hash(tail[-size:]))) is not None:
                    number, end = divmod(place, self._half)
                    if (length := common_ending(shelf.texts[number], end, tail)) > best[0]:
                        best = length, shelf.texts[number], end
        return best
