"""A model as the routes see it: what checks its calls, where they wait, and what runs them."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from specserve.engine.messages import Request, Update
from specserve.server.engine_client.admission_queue import AdmissionQueue
from specserve.server.engine_client.request_state import ChoiceState, Observer, Outlet, RequestState
from specserve.server.http.keys import Rate
from specserve.server.monitoring.metrics import Metrics
from specserve.server.settings import ServerConfig

if TYPE_CHECKING:
    from specserve.engine.input_processor import InputProcessor


class Engines(Protocol):
    def submit(self, state: RequestState) -> None: ...

    def withdraw(self, state: RequestState) -> None:
        """Every submitted request is withdrawn in the end, finished or not."""


class _Accounting(Observer):
    """Charges a call's progress to the queue, the metrics and its key's rate limit."""

    def __init__(self, admission_queue: AdmissionQueue, metrics: Metrics, rate: Rate | None) -> None:
        self._admission_queue, self._metrics = admission_queue, metrics
        self._rate = rate if rate and rate.is_limited else None

    def note_start(self, state: RequestState) -> None:
        self._admission_queue.note_start(state)

    def note_update(self, state: RequestState, choice: ChoiceState, update: Update, now: float) -> None:
        self._metrics.record_update(state, choice, update, now)
        if self._rate:
            self._rate.spend(len(update.tokens))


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
        self.metrics.request_states = self.admission_queue.request_states

    @contextmanager
    def running(
        self, requests: list[Request], arrived: float, rate: Rate | None = None, outlet: Outlet | None = None
    ) -> Iterator[RequestState]:
        """Generated tokens are spent from `rate`. Leaving the block cancels whatever has not finished."""
        state = RequestState(requests, arrived, _Accounting(self.admission_queue, self.metrics, rate), outlet)
        self.admission_queue.enter(state, self.slots)
        self.engines.submit(state)
        try:
            yield state
        finally:
            state.is_withdrawn = True
            self.engines.withdraw(state)
            self.admission_queue.leave(state)
