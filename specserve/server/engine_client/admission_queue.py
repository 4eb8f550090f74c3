"""The bounded queue. It refuses at the door what would only expire inside."""

import asyncio
import math
import time
from collections import Counter, deque
from statistics import fmean

from specserve.server.engine_client.request_state import RequestState
from specserve.server.http.errors import ApiError

# A call waits at most for the age of the oldest plus the time to clear the queue. Both stay below this.
_SHARE_OF_DEADLINE = 1 / 4
_GAPS_KEPT, _GAPS_NEEDED = 64, 8
_LONGEST_RETRY = 60


class _Pace:
    """How fast the queue moves for one class of priority, which is what the higher ones leave of it."""

    def __init__(self) -> None:
        self._gaps = deque[float](maxlen=_GAPS_KEPT)
        self.last_start = 0.0

    def note(self, state: RequestState) -> None:
        self._gaps.append(state.started - max(self.last_start, state.queued))
        self.last_start = state.started

    def seconds_a_call(self) -> float:
        """The estimate rises at once when the queue slows down, and falls only gradually when it speeds up."""
        gaps = list(self._gaps)
        return max(fmean(gaps), fmean(gaps[-_GAPS_NEEDED:])) if len(gaps) >= _GAPS_NEEDED else 0.0


def _ahead_of(state: RequestState, waiting: list[RequestState]) -> list[RequestState]:
    """Callers take turns, so each of the others has at most one call more before it than its own caller has."""
    rounds = 1 + sum(other.caller == state.caller and other.priority == state.priority for other in waiting)
    ahead, seen = [], Counter[str]()
    for other in waiting:
        if other.priority == state.priority:
            seen[other.caller] += 1
        if other.priority < state.priority or (other.priority == state.priority and seen[other.caller] <= rounds):
            ahead.append(other)
    return ahead


class AdmissionQueue:
    def __init__(self, max_waiting: int, timeout: float) -> None:
        self._max_waiting, self._timeout = max_waiting, timeout
        self.request_states: dict[RequestState, None] = {}  # in order of arrival
        self._deadlines: dict[RequestState, asyncio.TimerHandle] = {}  # of those that have not started
        self._paces = {level: _Pace() for level in ("high", "normal", "low")}

    @property
    def num_waiting(self) -> int:
        return len(self._deadlines)

    def enter(self, state: RequestState, slots: int) -> None:
        """`slots` is the number of choices that can run at once."""
        waiting = [other for other in self._deadlines if not other.error]
        ahead = _ahead_of(state, waiting)
        gap, now = self._pace(state).seconds_a_call(), time.monotonic()
        # Another caller's call can be old because that caller has many, which says nothing about this one's wait.
        ages = [now - one.queued for one in ahead if one.caller == state.caller or one.priority < state.priority]
        wait = max([gap * len(ahead), *ages])
        retry = min(_LONGEST_RETRY, max(1.0, gap * len(ahead) / 2))
        if wait > self._timeout * _SHARE_OF_DEADLINE:
            raise ApiError(429, f"the queue is {wait:.0f} seconds long; try again later", None, "queue_full", retry)
        if self._is_full_for(state, slots + self._max_waiting):
            if all(other.priority <= state.priority for other in waiting):
                raise ApiError(429, "the queue is full; try again shortly", None, "queue_full", retry)
            last = max(reversed(waiting), key=lambda other: other.priority)
            last.fail(ApiError(429, "the queue is full of more urgent requests", None, "queue_full", retry))
        self.request_states[state] = None
        expiry = ApiError(503, f"the request waited {self._timeout:g} seconds in the queue", code="queue_timeout")
        self._deadlines[state] = asyncio.get_running_loop().call_later(self._timeout, state.fail, expiry)

    def note_start(self, state: RequestState) -> None:
        if deadline := self._deadlines.pop(state, None):
            deadline.cancel()
            self._pace(state).note(state)

    def leave(self, state: RequestState) -> None:
        del self.request_states[state]
        if deadline := self._deadlines.pop(state, None):
            deadline.cancel()

    def forget_pause(self) -> None:
        """Time without an engine says nothing about how fast the queue moves."""
        for pace in self._paces.values():
            pace.last_start = time.monotonic()

    def _is_full_for(self, state: RequestState, capacity: int) -> bool:
        """The busiest other caller counts for at most half of the capacity, so one key cannot shut out the rest."""
        choices = Counter[str]()
        for other in self.request_states:
            choices[other.caller] += other.open_choices
        busiest = max((count for caller, count in choices.items() if caller != state.caller), default=0)
        return choices.total() - max(0, busiest - math.ceil(capacity / 2)) >= capacity

    def _pace(self, state: RequestState) -> _Pace:
        if state.priority == 0:
            return self._paces["normal"]
        return self._paces["high" if state.priority < 0 else "low"]
