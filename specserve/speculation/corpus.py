"""The tokens of earlier requests, indexed by their n-grams, in bounded memory."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count

from specserve.speculation.matching import as_text, common_ending

_GRAMS = (8, 3)  # the longer finds the right occurrence where the shorter has many
_TOKENS_A_SHELF = 16  # what a shelf's own memory counts as
_TOKENS_AT_ONCE = 8192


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
        self._unindexed = deque[tuple[_Shelf, int, int]]()  # each with a text's number, and where to go on in it

    def add(self, scope: bytes, text: str) -> None:
        text = text[max(0, len(text) + _TOKENS_A_SHELF - self._half) :]
        if len(text) <= min(_GRAMS):
            return
        if self._young_size + len(text) + _TOKENS_A_SHELF > self._half:
            self._generations, self._young_size = [{}, self._generations[0]], 0
        shelf = self._generations[0].setdefault(scope, _Shelf())
        self._unindexed.append((shelf, len(shelf.texts), 0))
        shelf.texts.append(text)
        self._young_size += len(text) + _TOKENS_A_SHELF

    def index_some(self) -> None:
        """Once a step. All of a long text at once would pause the streams."""
        left = _TOKENS_AT_ONCE
        while self._unindexed and left > 0:
            shelf, number, first = self._unindexed.popleft()
            text, end = shelf.texts[number], first + left
            for size in _GRAMS:
                grams = (text[start : start + size] for start in range(first, min(end, len(text) - size)))
                shelf.places.update(zip(map(hash, grams), count(number * self._half + first + size)))
            if end < len(text):
                self._unindexed.appendleft((shelf, number, end))
            left -= len(text) - first

    @property
    def is_empty(self) -> bool:
        return not any(self._generations)

    def longest_match(self, scope: bytes, tokens: Sequence[int]) -> tuple[int, str, int]:
        """The length of a match of the last of these tokens, the text that holds it, and its end there."""
        best, shortest = (0, "", 0), hash(as_text(tokens[-_GRAMS[-1] :]))
        for generation in self._generations:
            shelf = generation.get(scope)
            if shelf is None or shortest not in shelf.places:
                continue
            tail = as_text(tokens)
            for size in _GRAMS:
                if (place := shelf.places.get(hash(tail[-size:]))) is not None:
                    number, end = divmod(place, self._half)
                    if (length := common_ending(shelf.texts[number], end, tail)) > best[0]:
                        best = length, shelf.texts[number], end
        return best
