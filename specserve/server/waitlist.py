"""The bounded queue. It refuses at the door what would only expire inside."""

import asyncio
import time
from collections import deque

from specserve.server.api_errors import ApiError
from specserve.server.tickets import Ticket

# A call waits at most for the age of the oldest plus the time to clear the queue. Both stay below this.
_SHARE_OF_DEADLINE = 1 / 3
_GAPS_KEPT, _GAPS_NEEDED = 64, 8
_LONGEST_RETRY = 60


class Waitlist:
    def __init__(self, max_waiting: int, timeout: float) -> None:
        self._max_waiting, self._timeout = max_waiting, timeout
        self.tickets: dict[Ticket, None] = {}  # in order of arrival
        self._deadlines: dict[Ticket, asyncio.TimerHandle] = {}  # of those that have not started
        self._gaps = deque[float](maxlen=_GAPS_KEPT)  # seconds that the queue took for each start
        self._last_start = 0.0

    @property
    def num_waiting(self) -> int:
        return len(self._deadlines)

    def enter(self, ticket: Ticket, slots: int) -> None:
        """`slots` is the number of choices that can run at once."""
        waiting = [other for other in self._deadlines if not other.error]
        ahead = [other for other in waiting if other.priority <= ticket.priority]
        gap = sum(self._gaps) / len(self._gaps) if len(self._gaps) >= _GAPS_NEEDED else 0.0
        wait = max(gap * len(ahead), time.monotonic() - ahead[0].queued) if ahead else 0.0
        retry = min(_LONGEST_RETRY, max(1.0, gap * len(ahead) / 2))
        if wait > self._timeout * _SHARE_OF_DEADLINE:
            raise ApiError(429, f"the queue is {wait:.0f} seconds long; try again later", None, "queue_full", retry)
        if sum(other.open_choices for other in self.tickets) >= slots + self._max_waiting:
            if len(ahead) == len(waiting):
                raise ApiError(429, "the queue is full; try again shortly", None, "queue_full", retry)
            last = max(reversed(waiting), key=lambda other: other.priority)
            last.fail(ApiError(429, "the queue is full of more urgent requests", None, "queue_full", retry))
        self.tickets[ticket] = None
        expiry = ApiError(503, f"the request waited {self._timeout:g} seconds in the queue", code="queue_timeout")
        self._deadlines[ticket] = asyncio.get_running_loop().call_later(self._timeout, ticket.fail, expiry)

    def start(self, ticket: Ticket) -> None:
        ticket.start()
        if deadline := self._deadlines.pop(ticket, None):
            deadline.cancel()
            self._gaps.append(ticket.started - max(self._last_start, ticket.queued))
            self._last_start = ticket.started

    def leave(self, ticket: Ticket) -> None:
        del self.tickets[ticket]
        if deadline := self._deadlines.pop(ticket, None):
            deadline.cancel()

    def forget_pause(self) -> None:
        """Time without an engine says nothing about how fast the queue moves."""
        self._last_start = time.monotonic()
