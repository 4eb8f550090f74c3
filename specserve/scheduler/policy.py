"""The rules for ranking, throttling and preempting requests. The scheduler applies them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from specserve.kv_cache.ops import Ints
from specserve.scheduler.running import RunningRequests
from specserve.scheduler.sequence import Sequence

AGEING_PERIOD = 4  # one admission in this many goes to the sequence that has waited longest
LONG_REPLY = 128
_SHORTEST_CLASS = 256  # tokens
_LONG_PROMPT_CLASS = 2
_ORDINARY_CONTEXT = 4096  # beyond it, attention decides what a token costs
_MIN_TOKENS_BEFORE_PREEMPTION = 16  # since its admission
_PAUSED_SHARE = 4  # new requests preempt long replies only while at most one in this many slots' worth are paused


def size_class(tokens: int) -> int:
    """0 up to 256 tokens, 1 up to 1,024, and so on."""
    number = 0
    while tokens > _SHORTEST_CLASS * 4**number:
        number += 1
    return number


@dataclass(frozen=True)
class SchedulingPolicy:
    policy: str = "fcfs"
    chunks_prompts: bool = True  # otherwise nothing else runs during a prefill
    reserved_slots: int = 0  # for priorities below 0
    throttled_tokens: int = 12  # in a step, for all the prompts that are held back

    @property
    def is_fair(self) -> bool:
        return self.policy != "fcfs"

    def rank(self, sequence: Sequence) -> tuple[int, int, int, int]:
        if not self.is_fair:
            return sequence.priority, 0, 0, sequence.arrival
        return sequence.priority, sequence.size_class, sequence.turn, sequence.arrival

    def may_wait_for(self, sequence: Sequence, other: Sequence) -> bool:
        """For a prefix that they share. Behind a request of worse rank, it would inherit that request's throttling."""
        if not self.is_fair or other.call is sequence.call:
            return True
        return (other.priority, other.size_class) <= (sequence.priority, sequence.size_class)

    def throttles(self, prefill: Sequence, running: RunningRequests, scheduled: Ints) -> bool:
        """Whether a long chunk of this prompt would delay a scheduled request that should not wait for it."""
        if not (self.is_fair and self.chunks_prompts):
            return False
        priorities = running.priorities[scheduled]
        deserves_pace = priorities < prefill.priority
        if prefill.size_class >= _LONG_PROMPT_CLASS:
            has_short_prompt = running.size_classes[scheduled] < _LONG_PROMPT_CLASS
            is_short = has_short_prompt & (running.num_generated(scheduled) < LONG_REPLY)
            deserves_pace |= is_short & (priorities == prefill.priority)
        return bool(deserves_pace.any())

    def prefill_cost(self, context: int, has_decodes: bool) -> int:
        """How many of a step's tokens each token of a prompt counts as, so that streams keep their pace."""
        return 1 + context // _ORDINARY_CONTEXT if self.is_fair and self.chunks_prompts and has_decodes else 1

    def may_pace(self, positions: Ints) -> bool:
        return self.is_fair and len(positions) > 1 and max(positions.tolist()) >= _ORDINARY_CONTEXT

    def paced(self, running: RunningRequests, decodes: Ints, contexts: Ints, slots: int) -> NDArray[np.bool_]:
        """Which of them decode in this step. Beside other calls, a call's choices with long contexts take turns."""
        is_long, calls = contexts >= _ORDINARY_CONTEXT, running.calls[decodes]
        costs = np.where(is_long, 1 + contexts // _ORDINARY_CONTEXT, 0)
        if costs.sum() <= slots or (calls == calls[0]).all():
            return np.ones(len(decodes), np.bool_)
        spent, takes_part = Counter[int](), np.ones(len(decodes), np.bool_)
        for place in np.argsort(running.num_generated(decodes), kind="stable").tolist():
            takes_part[place] = not is_long[place] or spent[calls[place]] < slots
            spent[calls[place]] += costs[place]
        return takes_part

    def preemption_victim(
        self, running: RunningRequests, newcomer: Sequence, num_paused: int, slots: int
    ) -> int | None:
        """The row of the running request that should be preempted for a waiting one."""
        rows = running.rows
        priorities, gained = running.priorities[rows], running.lengths[rows] - running.admitted_lengths[rows]
        is_preemptible = priorities > newcomer.priority
        if newcomer.size_class == 0 and (newcomer.num_generated or num_paused <= slots // _PAUSED_SHARE):
            is_long_peer = (priorities == newcomer.priority) & (running.num_generated(rows) >= LONG_REPLY)
            if newcomer.num_generated:  # long replies take turns, or a paused one would wait for another's end
                is_long_peer &= gained >= LONG_REPLY
            is_same_call = running.calls[rows] == id(newcomer.call)
            if is_same_call.any():  # or a batch would push out every stream
                is_long_peer &= is_same_call
            is_preemptible |= is_long_peer
        preemptible = np.flatnonzero(is_preemptible & (gained >= _MIN_TOKENS_BEFORE_PREEMPTION))
        if not len(preemptible):
            return None
        return int(rows[preemptible[np.lexsort((-gained[preemptible], -priorities[preemptible]))[0]]])


class CallerTurns:
    """Start-time fair queuing: a caller has one sequence in each round, and a newcomer joins the current round."""

    def __init__(self) -> None:
        self._current = 0
        self._next_of_caller: dict[str, int] = {}

    def take(self, caller: str) -> int:
        turn = max(self._current, self._next_of_caller.get(caller, 0))
        self._next_of_caller[caller] = turn + 1
        return turn

    def begin(self, turn: int) -> None:
        """A sequence of this round has been admitted."""
        self._current = max(self._current, turn)

    def forget_all_but(self, sequences: Iterable[Sequence]) -> None:
        """A caller owes nothing for sequences that have left the queue, and takes no memory without any."""
        self._next_of_caller = {}
        for sequence in sequences:
            self._next_of_caller[sequence.caller] = max(sequence.turn + 1, self._next_of_caller.get(sequence.caller, 0))
