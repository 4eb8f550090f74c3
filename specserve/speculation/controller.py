"""Decides in each step whether and how far to draft.

The rule: a drafted token gets a row if its chance of being accepted exceeds the tokens that the engine would
otherwise commit in the time that it costs. Where rows are dear, as in a batch that is bound by arithmetic,
nothing pays and no drafter runs.
"""

from collections.abc import Sequence

from specserve.scheduling.scheduler import Scheduler
from specserve.scheduling.sequence import Work
from specserve.speculation.drafter import Drafter, DraftPlan
from specserve.speculation.estimates import StepCost

_MEMORY = 0.97  # of the measured gain, per step


class Controller:
    def __init__(
        self, scheduler: Scheduler, drafters: Sequence[Drafter], cost: StepCost, max_tokens: int, pinned: bool
    ) -> None:
        """Drafters are asked in order, each for the sequences that those before it passed over."""
        self._scheduler, self._drafters, self._cost = scheduler, drafters, cost
        self._max_tokens, self._pinned = max_tokens, pinned
        self._plain_seconds = self._actual_seconds = cost.seconds(1)
        self._decoding = self._rows = 0
        self._only_decoding = False

    def draft(self, step: list[Work]) -> None:
        candidates = [work for work in step if work.is_decoding]
        self._decoding, self._only_decoding = len(candidates), len(candidates) == len(step)
        if not candidates:
            return
        gain = max(1.0, self._plain_seconds / self._actual_seconds)
        rate = 0.0 if self._pinned else gain * len(candidates) / self._cost.seconds(len(candidates))
        plan = DraftPlan(self._scheduler, self._cost, sum(work.count for work in step), self._max_tokens, rate)
        for drafter in self._drafters:
            drafter.propose([work for work in candidates if not work.draft and plan.has_room(work)], plan)
        self._rows = sum(work.count + len(work.draft) for work in step)

    def observe(self, tokens: int, draft_seconds: float, verify_seconds: float) -> None:
        """Learns from the step just drafted for, which committed `tokens`."""
        if not self._decoding:
            return
        for drafter in self._drafters:
            drafter.observe()
        if self._only_decoding:
            self._cost.observe(self._rows, verify_seconds)
            plain = tokens / self._decoding * self._cost.seconds(self._decoding)
            self._plain_seconds = _MEMORY * self._plain_seconds + plain
            self._actual_seconds = _MEMORY * self._actual_seconds + draft_seconds + verify_seconds
