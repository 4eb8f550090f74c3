"""What a drafter of your own implements, and what it is shown."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specserve.speculation.offers import Offers


@dataclass(eq=False, frozen=True)
class DraftNode:
    """A guessed token in its place."""

    token: int
    position: int
    chance: float  # an estimate that it and all its ancestors are right
    path: tuple[int, ...]  # the guessed tokens up to and with its own
    offer: int  # its number among the request's offers


class Draft:
    """One reply that is being written, as one drafter sees it in one step."""

    def __init__(self, offers: "Offers", entry: int, drafter: int, reach: int, vocab: int) -> None:
        self._offers, self._entry, self._drafter, self._reach, self._vocab = offers, entry, drafter, reach, vocab
        self._sequence = sequence = offers.step.sequences[entry]
        self._last_known = DraftNode(sequence.tokens[-1], len(sequence.tokens) - 1, 1.0, (), -1)
        self._made: dict[tuple[int, ...], DraftNode] = {}

    @property
    def tokens(self) -> list[int]:
        """A copy of the prompt and the reply so far."""
        return self._sequence.tokens[: self._last_known.position + 1]

    @property
    def prompt_length(self) -> int:
        return self._sequence.prompt_length

    @property
    def key(self) -> Hashable:
        """The same in every step of this reply. In a `WeakKeyDictionary`, its entry goes when the reply ends."""
        return self._sequence

    def add(self, token: int, after: DraftNode | None = None, confidence: float = 0.5) -> DraftNode | None:
        """Guesses the token that follows `tokens`, or an earlier guess. None means that this line is not worth more.

        `confidence` is the chance that it is right if `after` is. It need only be in the right order.
        """
        token = operator.index(token)
        if not 0 <= token < self._vocab:
            raise ValueError(f"the token id {token} is outside the model's {self._vocab}")
        if after is not None and self._made.get(getattr(after, "path", ())) is not after:
            raise ValueError("`after` must be a guess that this draft returned")
        parent, sequence = after or self._last_known, self._sequence
        path = (*parent.path, token)
        if path in self._made:
            return self._made[path]
        if len(path) > self._reach:
            return None
        if sequence.constraint and (token in sequence.end_tokens or not sequence.constraint.allows(parent.path, token)):
            return None

        confidence = min(1.0, max(0.0, float(confidence)))  # in this order, NaN becomes 0
        # Even a guess that is too unlikely is offered, so that its drafter is marked on it.
        number = self._offers.add(self._entry, self._drafter, parent.offer, parent.position + 1, token, confidence)
        chance = parent.chance * self._offers.estimate(self._entry, self._drafter, confidence)
        if number is None or chance < self._offers.budget.entries["least_chance"][self._entry]:
            return None
        self._made[path] = DraftNode(token, parent.position + 1, chance, path, number)
        return self._made[path]


class Drafter(ABC):
    """Guesses how replies go on. Whatever it guesses, they stay the same."""

    name = "custom"  # its label in the metrics

    @abstractmethod
    def propose(self, drafts: Sequence[Draft]) -> None:
        """Adds guesses to any of the drafts."""
