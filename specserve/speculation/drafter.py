"""What a source of guesses implements."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from specserve.scheduler.sequence import Sequence as Choice
from specserve.speculation.market import Market
from specserve.speculation.odds import Odds
from specserve.speculation.tree import Guess, Tree


@dataclass(eq=False)
class Draft:
    """One reply that is being written, as one drafter sees it in one step."""

    _tree: Tree
    _market: Market
    _drafter: str
    _odds: Odds
    _num_tokens: int
    _made: set[Guess] = field(default_factory=set)

    @property
    def tokens(self) -> list[int]:
        """A copy of the prompt and the reply so far."""
        return self._tree.sequence.tokens[: self._tree.last_known.position + 1]

    @property
    def prompt_length(self) -> int:
        return self._tree.sequence.prompt_length

    @property
    def key(self) -> Hashable:
        """The same in every step of this reply. In a `WeakKeyDictionary`, its entry goes when the reply ends."""
        return self._tree.sequence

    def add(self, token: int, after: Guess | None = None, confidence: float = 0.5) -> Guess | None:
        """Guesses the token that follows `tokens`, or an earlier guess. None means that this line is not worth more.

        `confidence` is the chance that it is right if `after` is. It need only be in the right order.
        """
        if not 0 <= (token := operator.index(token)) < self._num_tokens:
            raise ValueError(f"the token id {token} is outside the model's {self._num_tokens}")
        if after is not None and after not in self._made:
            raise ValueError("`after` must be a guess that this draft returned")
        guess, _ = self._tree.offer(self._drafter, self._odds, after or self._tree.last_known, token, confidence)
        if guess:
            self._made.add(guess)
        return guess


class Drafter(ABC):
    """Guesses how replies go on. Whatever it guesses, they stay the same."""

    name = "custom"  # its label in the metrics

    @abstractmethod
    def propose(self, drafts: Sequence[Draft]) -> None:
        """Adds guesses to any of the drafts."""


class BuiltInDrafter(Drafter):
    """It also sees the other drafters' guesses, the prices, and promises."""

    def propose(self, drafts: Sequence[Draft]) -> None:
        if drafts:
            self.grow([draft._tree for draft in drafts], drafts[0]._market, drafts[0]._odds)

    @abstractmethod
    def grow(self, trees: list[Tree], market: Market, odds: Odds) -> None: ...

    def after_step(self) -> None:
        """For work that no draft waits for."""

    def remember(self, sequence: Choice) -> None:
        """Learns of a sequence that has ended."""

    def forget(self) -> None:
        """Drops what it remembers."""
