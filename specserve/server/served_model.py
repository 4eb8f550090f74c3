"""A model as the routes see it: what checks its calls, where they wait, and what runs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from specserve.server.engine_client.admission_queue import AdmissionQueue
from specserve.server.engine_client.request_state import RequestState
from specserve.server.monitoring.metrics import Metrics
from specserve.server.settings import ServerConfig

if TYPE_CHECKING:
    from specserve.engine.input_processor import InputProcessor


class Engines(Protocol):
    def submit(self, state: RequestState) -> None: ...

    def withdraw(self, state: RequestState) -> None:
        """Every submitted request is withdrawn in the end, finished or not."""


@dataclass(eq=False)
class ServedModel:
    name: str  # in replies
    config: ServerConfig
    input_processor: "InputProcessor"
    engines: Engines
    metrics: Metrics
    has_priorities: bool
    slots: int  # choices that can run at once
    admission_queue: AdmissionQueue = field(init=False)

    def __post_init__(self) -> None:
        self.admission_queue = AdmissionQueue(self.config.max_waiting_requests, self.config.queue_timeout)

    @contextmanager
    def running(self, state: RequestState) -> Iterator[None]:
        """Leaving the block cancels whatever has not finished."""
        self.admission_queue.enter(state, self.slots)
        state.on_start = self.admission_queue.start
        state.watchers.append(self.metrics.timer(state))
        self.engines.submit(state)
        try:
            yield
        finally:
            state.is_withdrawn = True
            self.engines.withdraw(state)
            self.admission_queue.leave(state)
