"""The service of `specserve deploy`: the routes of `serve`, with replicas behind them."""

import asyncio
import gc
import importlib
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import TYPE_CHECKING, Any, TypeVar

from prometheus_client.core import GaugeMetricFamily, Metric

from specserve.deploy.deploy_file import ModelEntry
from specserve.deploy.evidence import sample_of
from specserve.deploy.judge import Sample
from specserve.deploy.replica_listener import Hello, Line, ReplicaListener
from specserve.deploy.state import StateFile
from specserve.deploy.traffic import Traffic
from specserve.deploy.variant import Variant
from specserve.errors import ConfigError
from specserve.server.engine_client.drafter_loads import DrafterLoads
from specserve.server.http.gateway import Exchange
from specserve.server.monitoring.metrics import GateStatus, Metrics
from specserve.server.recording.recorder import Recorders
from specserve.server.served_model import ServedModel
from specserve.server.service import Service, still_loading
from specserve.server.settings import ServerConfig
from specserve.server.tasks import first_failure

if TYPE_CHECKING:
    from specserve.deploy.on_ray import Cluster

logger = logging.getLogger(__name__)

T = TypeVar("T")

_TICK_SECONDS, _TICKS_A_REVIEW = 0.25, 4


def _join(address: str | None) -> "Cluster":
    # Ray reads these when it is imported. Its signal handler would abort at SIGTERM, in place of a drain.
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_DISABLE_FAILURE_SIGNAL_HANDLER="1")
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # keeps the cluster on loopback
        os.environ.setdefault("RAY_SERVE_CONTROL_LOOP_INTERVAL_S", "0.5")  # the controller shares the engine's cores
        os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, any busy process would starve the engines
    from specserve.deploy.on_ray import Cluster

    return Cluster(address)


class Front(Service):
    def __init__(
        self, entries: list[ModelEntry], config: ServerConfig, state: StateFile, ray_address: str | None
    ) -> None:
        loras = [(adapter, entry.name) for entry in entries for adapter in entry.adapter_names]
        super().__init__(config, [name for entry in entries for name in entry.names], loras)
        self._entries, self._state, self._ray_address = entries, state, ray_address
        self.recorders = Recorders({entry.name: entry.recording_config() for entry in entries})
        self._traffic: dict[str, Traffic] = {}
        self._pools: dict[str, Variant] = {}
        self._unrouted = Metrics(self.names[0], GateStatus(), "none")  # for requests that reach no variant
        self._ray_thread = ThreadPoolExecutor(1)

    async def run(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._traffic = {entry.name: Traffic(entry, self._state, self) for entry in self._entries}
        joining = self._ray_thread.submit(_join, self._ray_address)
        try:
            self._cluster = await asyncio.wrap_future(joining)
            self._replica_listener = ReplicaListener(self._cluster.host, self._answer)
            await first_failure(self._open(), self._tick())
        finally:
            for variant in self._pools.values():
                variant.close()
            await self._on_ray(lambda: None if joining.exception() else joining.result().close())

    def traffic(self, name: str) -> Traffic:
        self.check_health()
        if name not in self._traffic:
            raise ConfigError(f"there is no model {name[:200]!r}; there is {', '.join(self._traffic)}")
        return self._traffic[name]

    @property
    def all_drafters(self) -> Sequence[DrafterLoads]:
        return [variant.drafters for variant in self._pools.values()]

    def drafters_of(self, model: str | None, variant: str | None) -> DrafterLoads:
        if model is None and len(self._entries) > 1:
            raise ConfigError(f"choose a model with --model; there is {', '.join(one.name for one in self._entries)}")
        return self.traffic(model or self._entries[0].name).variant(variant).drafters

    def status(self) -> dict[str, Any]:
        return {name: traffic.status() for name, traffic in self._traffic.items()}

    async def launch(self, variant: Variant) -> None:
        entry, config = variant.entry, variant.orders.config
        wants_gpu = config.device == "cuda" or (config.device == "auto" and self._cluster.has_gpus)
        cpus = (config.threads or 0) if entry.cpus is None else entry.cpus
        gpus = wants_gpu * config.tensor_parallel_size if entry.gpus is None else entry.gpus
        most = entry.autoscaling.most + entry.autoscaling.warm_spares
        self._pools[variant.pool] = variant
        await self._on_ray(
            lambda: self._cluster.run(variant.pool, self._replica_listener.address, most, cpus, float(gpus))
        )

    def dismiss(self, variant: Variant) -> None:
        self._pools.pop(variant.pool).close()
        self._ray_thread.submit(self._cluster.delete, variant.pool)

    @property
    def models(self) -> Sequence[ServedModel]:
        return [variant.model for variant in self._pools.values() if variant.model]

    @property
    def metrics(self) -> Sequence[Metrics]:
        return [self._unrouted, *(model.metrics for model in self.models)]

    def choose(self, name: str, user: str | None) -> ServedModel:
        self.check_health()
        model = next(one for one in self._traffic.values() if name in one.entry.names).choose(user).model
        assert model
        return model

    def check_health(self) -> None:
        if not self.has_opened.is_set():
            raise still_loading()

    def reset_prefix_cache(self) -> None:
        for variant in self._pools.values():
            variant.reset_prefix_cache()

    def device_bytes(self) -> int:
        return sum(replica.device_bytes for variant in self._pools.values() for replica in variant.handles)

    def record(self, exchange: Exchange) -> None:
        super().record(exchange)
        has_failed = exchange.status >= 500 or exchange.code == "queue_full"
        for variant in self._pools.values():
            if exchange.model and variant.model is exchange.model and (exchange.request_state or has_failed):
                variant.evidence.add(
                    sample_of(exchange.request_state, has_failed)
                    if exchange.request_state
                    else Sample(0, 0, None, True)
                )

    def dashboard(self) -> dict[str, Any]:
        variants = (variant for model in self.status().values() for variant in model["variants"])
        shown = [
            {name: value for name, value in variant.items() if name not in ("replicas", "note")} for variant in variants
        ]
        return super().dashboard() | {"variants": shown}

    def collect(self) -> Iterator[Metric]:
        yield from super().collect()
        replicas = GaugeMetricFamily("specserve:replicas", "Of each variant.", labels=["model_name", "engine", "state"])
        for variant in self._pools.values():
            counts = {
                "serving": len(variant.active),
                "spare": len(variant.handles) - len(variant.active),
                "wanted": variant.wanted,
            }
            for state, value in counts.items():
                replicas.add_metric([variant.entry.name, variant.label, state], value)
        yield replicas

    async def _on_ray(self, act: Callable[[], T]) -> T:
        return await self._loop.run_in_executor(self._ray_thread, act)

    async def _open(self) -> None:
        # transformers takes seconds to import. That happens while the replicas start.
        importing = asyncio.to_thread(importlib.import_module, "specserve.engine.input_processor")
        await first_failure(*(traffic.open() for traffic in self._traffic.values()), importing)
        gc.freeze()  # or each full collection would scan all that transformers and Ray have made, and pause the streams
        self.has_opened.set()

    async def _tick(self) -> None:
        for tick in count():
            await asyncio.sleep(_TICK_SECONDS)
            for traffic in self._traffic.values():
                traffic.tick()
                try:
                    if tick % _TICKS_A_REVIEW == 0 and self.has_opened.is_set() and not self.is_draining:
                        traffic.review()
                except ConfigError as error:  # the state cannot be saved, which is no reason to stop serving
                    logger.error("%s", error)

    def _answer(self, hello: Hello, line: Line) -> None:
        variant = self._pools.get(hello.pool)
        if variant and hello.node:
            asyncio.run_coroutine_threadsafe(variant.employ(hello, line), self._loop)
            return
        while variant and (wanted := variant.wanted) >= 0:
            line.connection.send(wanted)
            time.sleep(_TICK_SECONDS)
        line.interrupt()
