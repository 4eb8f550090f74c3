"""Decides in each step whether and how far to draft.

The rule: a drafted token gets a row if its chance of being accepted exceeds the tokens that the engine would
otherwise commit in the time that it costs. Where rows are dear, as in a batch that is bound by arithmetic,
nothing pays and no drafter runs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from specserve.scheduling.scheduler import Scheduler
from specserve.scheduling.sequence import Work
from specserve.speculation.drafter import Drafter, DraftPlan, Observer
from specserve.speculation.estimates import StepCost

_MEMORY = 0.97  # of the measured gain, per step


class Round(NamedTuple):
    rows: int
    decoding: int  # sequences; 0 if the step also reads a prompt, so that its time says little
    observers: list[Observer]


class Controller:
    def __init__(
        self, scheduler: Scheduler, drafters: Sequence[Drafter], cost: StepCost, max_tokens: int, pinned: bool
    ) -> None:
        """Drafters are asked in order, each for the sequences that those before it passed over."""
        self._scheduler, self._drafters, self._cost = scheduler, drafters, cost
        self._max_tokens, self._pinned = max_tokens, pinned
        self._plain_seconds = self._actual_seconds = cost.seconds(1)

    def draft(self, step: list[Work]) -> Round:
        candidates = [work for work in step if work.is_decoding]
        observers = []
        if candidates:
            gain = max(1.0, self._plain_seconds / self._actual_seconds)
            rate = 0.0 if self._pinned else gain * len(candidates) / self._cost.seconds(len(candidates))
            plan = DraftPlan(self._scheduler, self._cost, sum(work.count for work in step), self._max_tokens, rate)
            for drafter in self._drafters:
                undrafted = [work for work in candidates if not work.draft and plan.has_room(work)]
                if observer := drafter.propose(undrafted, plan):
                    observers.append(observer)
        rows = sum(work.count + len(work.draft) for work in step)
        return Round(rows, len(step) if len(candidates) == len(step) else 0, observers)

    def observe(self, drafted: Round, tokens: int, draft_seconds: float, verify_seconds: float) -> None:
        """Learns from a round that committed `tokens`."""
        for observer in drafted.observers:
            observer()
        if drafted.decoding:
            self._cost.observe(drafted.rows, verify_seconds)
            plain = tokens / drafted.decoding * self._cost.seconds(drafted.decoding)
            self._plain_seconds = _MEMORY * self._plain_seconds + plain
            self._actual_seconds = _MEMORY * self._actual_seconds + draft_seconds + verify_seconds
