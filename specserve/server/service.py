"""What stands behind the routes. `specserve serve` has one model on one engine."""

import asyncio
import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import TYPE_CHECKING, Any

import psutil
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specserve.engine.messages import Stats
from specserve.errors import ConfigError
from specserve.process.logs import with_fields
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http.errors import ApiError
from specserve.server.http.gateway import Exchange
from specserve.server.http.keys import KeyRing
from specserve.server.monitoring.history import History
from specserve.server.monitoring.metrics import Metrics
from specserve.server.recording.recorder import Recorders
from specserve.server.response_store import ResponseStore
from specserve.server.served_model import ServedModel
from specserve.server.settings import ServerConfig

if TYPE_CHECKING:
    from specserve.server.monitoring.tracing import Tracing

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LOG_LINES = 10
_LOGGED = ("tokens_per_second", "prompt_tokens_per_second", "running", "waiting", "kv_usage", "acceptance")


def shutting_down() -> ApiError:
    return ApiError(503, "the server is shutting down", code="shutting_down")


def still_loading() -> ApiError:
    return ApiError(503, "the model is still loading", code="loading")


def _tracing(endpoint: str) -> "Tracing":
    try:
        from specserve.server.monitoring.tracing import Tracing

        return Tracing(endpoint)
    except ImportError as error:
        raise ConfigError(
            "otlp_traces_endpoint needs OpenTelemetry; install specserve with the extra [tracing]"
        ) from error


class Service(Collector, ABC):
    def __init__(self, config: ServerConfig, names: list[str], loras: Sequence[tuple[str, str]] = ()) -> None:
        """`loras` has the name of each LoRA adapter, and that of its model."""
        self.lora_parents = dict(loras)
        for name, count_of_name in Counter([*set(names), *(name for name, _ in loras)]).items():
            if count_of_name > 1:
                raise ConfigError(f"the adapter {name!r} has the name of a model or of another adapter")
        self.config, self.names, self.keys, self.history = config, names, KeyRing(config), History()
        self.has_opened, self.is_draining = asyncio.Event(), False
        self.recorders = Recorders({names[0]: config})
        self.responses = ResponseStore(config, len(self.keys))
        self.tracing = _tracing(config.otlp_traces_endpoint) if config.otlp_traces_endpoint else None
        self._registry = CollectorRegistry()
        self._registry.register(self)

    @abstractmethod
    async def run(self) -> None:
        """Brings the models up and keeps them so, until it is cancelled or fails."""

    @property
    @abstractmethod
    def models(self) -> Sequence[ServedModel]:
        """Those that have come up."""

    @property
    @abstractmethod
    def metrics(self) -> Sequence[Metrics]: ...

    @abstractmethod
    def choose(self, name: str, user: str | None) -> ServedModel:
        """For a name among `names`."""

    @abstractmethod
    def check_health(self) -> None: ...

    @abstractmethod
    def reset_prefix_cache(self) -> None: ...

    @abstractmethod
    def device_bytes(self) -> int: ...

    def model(self, name: str | None, user: str | None = None) -> ServedModel:
        """For the name of an adapter, it is the model that has it."""
        name = self.lora_parents.get(name or "", name)
        if name and name not in self.names:
            others = ", and the adapters that /v1/models lists" if self.lora_parents else ""
            message = f"The model {name[:200]!r} does not exist. This server has {self.names[0]!r}{others}."
            raise ApiError(404, message, "model", "model_not_found")
        return self.choose(name or self.names[0], user)

    def check_is_open(self) -> None:
        if self.is_draining:
            raise shutting_down()

    def request_states(self) -> list[RequestState]:
        return [state for model in self.models for state in model.admission_queue.request_states]

    def record(self, exchange: Exchange) -> None:
        self.history.open_exchanges.discard(exchange)
        if not exchange.is_probe:
            metrics = exchange.model.metrics if exchange.model else self.metrics[0]
            metrics.count_request(exchange.route, exchange.method, exchange.status, exchange.code)
            self.history.record(exchange)
            if self.tracing:
                self.tracing.record(exchange)

    def dashboard(self) -> dict[str, Any]:
        try:
            self.check_health()
            self.check_is_open()
            state = None
        except ApiError as error:
            state = str(error)
        facts = {"models": self.names, "trouble": state, "device_bytes": self.device_bytes()}
        drafters = [one.drafter_report() for one in self.metrics if one.drafters.current]
        return facts | {"drafters": drafters, "points": list(self.history.points), "slowest": self.history.slowest()}

    def render_metrics(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, Metric] = {}
        for family in (family for metrics in self.metrics for family in metrics.collect()):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        yield from families.values()
        for name, value, text in (
            ("memory_bytes", _resident_bytes(), "Resident, of the server's processes."),
            ("device_memory_bytes", self.device_bytes(), "In use on the GPU."),
        ):
            gauge = GaugeMetricFamily(f"specserve:{name}", text, labels=["model_name", "engine"])
            gauge.add_metric([self.names[0], "0"], value)
            yield gauge

    async def keep_history(self) -> None:
        for second in count(1):
            await asyncio.sleep(1)
            self.responses.drop_expired()
            try:
                self._sample(should_log=second % _SECONDS_BETWEEN_LOG_LINES == 0)
            except Exception:  # monitoring is no reason to stop serving
                logger.exception("Cannot sample the server's statistics")

    def _sample(self, should_log: bool) -> None:
        self.history.sample(Stats.of_all([one.stats for one in self.metrics]), self.request_states(), _resident_bytes())
        point = self.history.points[-1]
        if should_log and point["busy"] and not self.config.disable_log_stats:
            figures = {name: round(value, 2) for name in _LOGGED if (value := point[name]) is not None}
            logger.info("Engine", extra=with_fields(**figures))


def _resident_bytes() -> int:
    """Of the processes that can be read: a child may have just ended, and /proc needs a free file descriptor."""
    total = 0
    with suppress(psutil.Error, OSError):
        own = psutil.Process()
        for process in (own, *own.children()):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
    return total
