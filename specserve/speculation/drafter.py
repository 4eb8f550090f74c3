"""What a source of guesses implements, and the terms on which its guesses get rows in a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from specserve.scheduling.scheduler import Scheduler
from specserve.scheduling.sequence import Sequence, Work
from specserve.speculation.estimates import HitRate, StepCost


class DraftPlan:
    """One step's drafts. Time is priced in tokens: a second costs what the engine now commits in a second."""

    def __init__(self, scheduler: Scheduler, cost: StepCost, rows: int, max_tokens: int, tokens_per_second: float):
        """A rate of 0 makes time free, which pins every draft at its longest."""
        self._scheduler, self._cost, self._rows = scheduler, cost, rows
        self._max_tokens, self._tokens_per_second = max_tokens, tokens_per_second

    def price(self, seconds: float) -> float:
        return seconds * self._tokens_per_second

    def row_price(self) -> float:
        """The price of verifying one more drafted token."""
        return self.price(self._cost.seconds(self._rows + 1) - self._cost.seconds(self._rows))

    def has_room(self, work: Work) -> bool:
        # The target adds a token of its own after the draft, so the last token of a reply is never drafted.
        remaining = work.sequence.max_length - len(work.sequence.tokens) - 1
        in_step = self._rows < self._scheduler.limits.max_num_batched_tokens
        return in_step and len(work.draft) < min(self._max_tokens, remaining)

    def extend(self, work: Work, token: int, chance: float) -> bool:
        """Appends a token if it fits and pays. `chance` is that of the whole draft up to it being accepted."""
        if not self.has_room(work) or chance < self.row_price():
            return False
        if not self._scheduler.reserve(work.sequence, len(work.sequence.tokens) + len(work.draft) + 1):
            return False
        work.draft.append(token)
        self._rows += 1
        return True


Observer = Callable[[], None]


class Drafter(ABC):
    @abstractmethod
    def propose(self, candidates: list[Work], plan: DraftPlan) -> Observer | None:
        """Extends the empty drafts of any of the candidates, through `plan`.

        On a GPU a sequence's last token may be a promise. The result is called once the step's tokens are in their
        sequences, which may be after the next `propose`.
        """


class Guesses:
    """A drafter's chain of guesses for one sequence, kept until the target has answered."""

    def __init__(self, sequence: Sequence, start: int) -> None:
        self.start = start  # the position of the first
        self.chance = 1.0  # of every guess so far being right
        self._sequence = sequence
        self._guesses: list[tuple[int, Iterable[HitRate]]] = []

    def add(self, token: int, rate: HitRate, *also: HitRate) -> None:
        self.chance *= rate.value
        self._guesses.append((token, (rate, *also)))

    def settle(self, resolve: Callable[[list[int]], list[int]] = list) -> int:
        """Tells the rates how their guesses did, those that got no row included. Returns how many were right."""
        right = 0
        guessed = resolve([guess for guess, _ in self._guesses])
        for guess, (_, rates), token in zip(guessed, self._guesses, self._sequence.tokens[self.start :], strict=False):
            for rate in rates:
                rate.record(guess == token)
            if guess != token:
                break
            right += 1
        return right
