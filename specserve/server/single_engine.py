"""The service of `specserve serve`."""

import asyncio
import importlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from specserve.config.engine import EngineConfig
from specserve.engine.messages import EngineInfo
from specserve.errors import ConfigError
from specserve.process.garbage import long_lived_objects
from specserve.server.engine_client.dispatcher import Dispatcher, EngineHandle
from specserve.server.engine_client.drafter_loads import DrafterLoads
from specserve.server.engine_client.supervisor import Supervisor
from specserve.server.http.errors import ApiError
from specserve.server.monitoring.metrics import GateStatus, Metrics
from specserve.server.served_model import ServedModel
from specserve.server.service import Service, still_loading
from specserve.server.settings import ServerConfig
from specserve.server.tasks import first_failure

if TYPE_CHECKING:
    from specserve.engine.input_processor import InputProcessor


def for_serving(config: EngineConfig) -> EngineConfig:
    return replace(config, scheduling_policy=config.scheduling_policy or "fair")


def make_input_processor(info: EngineInfo, config: EngineConfig, server: ServerConfig) -> "InputProcessor":
    from specserve.engine.input_processor import InputProcessor
    from specserve.tokenizer.tokenizer import Tokenizer

    return InputProcessor(info, Tokenizer(info.tokenizer), config.seed, server.tool_call_parser)


class SingleEngine(Service):
    def __init__(self, engine_config: EngineConfig, config: ServerConfig, gate: GateStatus) -> None:
        names = config.model_names(engine_config.model)
        super().__init__(config, names, [(adapter, names[0]) for adapter in engine_config.lora_modules or ()])
        self._engine_config, self._metrics = for_serving(engine_config), Metrics(self.names[0], gate)
        self._dispatcher = Dispatcher[EngineHandle](self._metrics.record_stats)
        self._drafters = DrafterLoads(self._dispatcher, self._metrics)
        self._supervisor: Supervisor | None = None
        self._model: ServedModel | None = None

    async def run(self) -> None:
        self._supervisor = supervisor = Supervisor(
            self._engine_config, self.config, self._dispatcher, self._drafters, self._note_restart
        )
        await first_failure(supervisor.run(), self._open(supervisor))

    async def _open(self, supervisor: Supervisor) -> None:
        # transformers takes seconds to import and a tokenizer to load. Both happen while the engine starts.
        with long_lived_objects():
            await asyncio.to_thread(importlib.import_module, "specserve.engine.input_processor")
            info = await asyncio.shield(supervisor.link.described)
            input_processor = await asyncio.to_thread(make_input_processor, info, self._engine_config, self.config)
        await supervisor.warm.wait()
        self._metrics.describe_engine(info)
        has_priorities = self._engine_config.scheduling_policy == "priority"
        self._model = ServedModel(
            self.names[0],
            self.config,
            input_processor,
            self._dispatcher,
            self._metrics,
            has_priorities,
            info.limits.max_num_seqs,
        )
        self.has_opened.set()

    def _note_restart(self) -> None:
        self._metrics.count_restart()
        if self._model:
            self._model.admission_queue.forget_pause()

    @property
    def models(self) -> Sequence[ServedModel]:
        return [self._model] if self._model else []

    @property
    def metrics(self) -> Sequence[Metrics]:
        return [self._metrics]

    def choose(self, name: str, user: str | None) -> ServedModel:
        if self._model is None:
            raise still_loading()
        return self._model

    def check_health(self) -> None:
        self.model(None)
        if self._supervisor and (trouble := self._supervisor.trouble):
            raise ApiError(503, f"{trouble}; a new one is starting", code="restarting")

    def reset_prefix_cache(self) -> None:
        self._dispatcher.reset_prefix_cache()

    @property
    def all_drafters(self) -> Sequence[DrafterLoads]:
        return [self._drafters]

    def drafters_of(self, model: str | None, variant: str | None) -> DrafterLoads:
        if model is not None and model not in self.names:
            raise ConfigError(f"there is no model {model[:200]!r}; there is {self.names[0]}")
        self.check_health()
        if variant is not None:
            raise ConfigError("this is a `specserve serve`, which has no variants")
        return self._drafters

    def device_bytes(self) -> int:
        return self._supervisor.device_bytes if self._supervisor else 0
