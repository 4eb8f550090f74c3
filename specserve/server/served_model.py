"""A model as the routes see it: what checks its calls, where they wait, and what runs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from specserve.server.engine_client.admission_queue import Waitlist
from specserve.server.engine_client.request_state import Ticket
from specserve.server.monitoring.metrics import Metrics
from specserve.server.settings import ServerConfig

if TYPE_CHECKING:
    from specserve.engine.input_processor import Intake


class Engines(Protocol):
    def submit(self, ticket: Ticket) -> None: ...

    def withdraw(self, ticket: Ticket) -> None:
        """Every submitted ticket is withdrawn in the end, finished or not."""


@dataclass(eq=False)
class ServedModel:
    name: str  # in replies
    config: ServerConfig
    intake: "Intake"
    engines: Engines
    metrics: Metrics
    has_priorities: bool
    slots: int  # choices that can run at once
    waitlist: Waitlist = field(init=False)

    def __post_init__(self) -> None:
        self.waitlist = Waitlist(self.config.max_waiting_requests, self.config.queue_timeout)

    @contextmanager
    def running(self, ticket: Ticket) -> Iterator[None]:
        """Leaving the block cancels whatever has not finished."""
        self.waitlist.enter(ticket, self.slots)
        ticket.on_start = self.waitlist.start
        ticket.watchers.append(self.metrics.timer(ticket))
        self.engines.submit(ticket)
        try:
            yield
        finally:
            ticket.is_withdrawn = True
            self.engines.withdraw(ticket)
            self.waitlist.leave(ticket)
