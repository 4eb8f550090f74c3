"""Replaces the drafter with weights in a running engine.

The weights are read and packed while the requests go on. Then, between two steps, the target and the drafter get new
runners. The target's weights, its KV cache and the scheduler stay, so no request computes anything again.
"""

import logging
import time
from dataclasses import dataclass, replace

from specserve.config.engine import EngineConfig
from specserve.config.speculation import DrafterSource
from specserve.engine.engine import Engine
from specserve.engine.messages import DrafterInfo
from specserve.errors import CheckpointError, ConfigError
from specserve.runner.model_runner import batch_capacity
from specserve.runner.target_runner import Handover, TargetRunner
from specserve.speculation.model_drafter import ModelDrafter
from specserve.startup.drafter_choice import plan_named_drafter
from specserve.startup.drafter_plans import DrafterPlan, MakeRunners, load_drafter
from specserve.startup.drafters import Drafters
from specserve.startup.memory import MemoryBudget
from specserve.startup.model_plan import ModelPlan
from specserve.startup.swap import in_new_blocks
from specserve.startup.warm_up import warm_up

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedDrafter:
    """Its weights are in memory, and it has no runner yet."""

    plan: DrafterPlan | None
    make_runners: MakeRunners
    load_seconds: float | None = None


class DrafterSwapper:
    """`load` and `swap` raise ConfigError or CheckpointError for a drafter that is refused. The old one then stays."""

    def __init__(
        self,
        engine: Engine,
        config: EngineConfig,
        target: ModelPlan,
        budget: MemoryBudget,
        others: Drafters,
        current: LoadedDrafter,
    ) -> None:
        self._engine, self._config, self.target, self._budget = engine, config, target, budget
        self._others, self._current, self._model = others, current, engine.runner.model

    @property
    def plan(self) -> DrafterPlan | None:
        return self._current.plan

    @property
    def info(self) -> DrafterInfo:
        plan, model = self._current.plan, self._engine.speculator.model
        without = "no drafter with weights" if self._others else "no speculation"
        # A path need not be valid UTF-8, and a label in the metrics must be.
        name = plan.label.encode(errors="replace").decode() if plan else without
        return DrafterInfo(name, model.name if model else None)

    def load(self, source: DrafterSource) -> LoadedDrafter:
        """The slow part. It may run in another thread than the engine's steps, but only one at a time."""
        if self._config.speculation.method == "none":
            raise ConfigError(
                "speculation is off, so the engine has no room for drafts; "
                "start it with another spec_method than none, and with more than 0 draft tokens"
            )
        started = time.perf_counter()
        try:
            plan = plan_named_drafter(self._config.with_drafter(source), self.target)
            if plan:
                self._budget.check_room(plan, self._current.plan, self._engine.info.limits)
            return LoadedDrafter(plan, load_drafter(plan, self._model), time.perf_counter() - started)
        except (ConfigError, CheckpointError):
            raise
        except Exception as error:  # someone else's files, which may be broken in any way
            raise CheckpointError(f"cannot load {source.model or source.method}: {error!r}") from error

    def swap(self, new: LoadedDrafter) -> DrafterInfo:
        """Between two steps, once the engine is drained. The requests pause meanwhile."""
        started, block_bytes = time.perf_counter(), self._engine.runner.model_runner.pool.block_bytes
        handover, failure = self._engine.detach_runners(), None
        try:
            runner, model = self._build(new, handover)
        except Exception as error:  # such as a lack of memory, or a shape that the kernels refuse
            failure = f"cannot run {new.plan.label if new.plan else 'without a drafter'}: {error!r}"
        if failure:  # only now, since the exception has held what was built
            handover.pool.set_hidden_states(None)
            new = self._current
            runner, model = self._build(new, handover)
        self._attach(new, runner, model, block_bytes)
        if failure:
            raise ConfigError(failure)
        info = replace(self.info, load_seconds=new.load_seconds, pause_seconds=time.perf_counter() - started)
        logger.info("Drafting with %s, after a pause of %.0f ms", info.name, 1000 * (info.pause_seconds or 0))
        return info

    def _build(self, loaded: LoadedDrafter, handover: Handover) -> tuple[TargetRunner, ModelDrafter | None]:
        info, plan, number = self._engine.info, loaded.plan, len(self._others)
        self._model.backend.memory()  # gives back what the old runners took
        capacity = batch_capacity(info.limits, info.num_tokens, number + bool(plan))
        target, drafter = loaded.make_runners(info.limits, capacity, handover)
        return target, plan.drafter(number, drafter, warm_up(drafter), info.limits) if plan and drafter else None

    def _attach(
        self, loaded: LoadedDrafter, runner: TargetRunner, model: ModelDrafter | None, old_block_bytes: int
    ) -> None:
        scheduler, target = self._engine.scheduler, runner.model_runner
        self._current = loaded
        self._others.set_match_lengths(self._config.speculation, has_model=model is not None)
        self._engine.attach_runners(runner, self._others.lookup, model)
        cache = model.cache_spec if model else None
        # An assistant has no KV of its own to fill, so it reads only the hidden state of the latest token.
        reads_hidden_states = cache is not None and target.hidden_states is not None
        scheduler.replace_drafter(cache, reads_hidden_states, loaded.plan.block_size if loaded.plan else 0)
        if swap_space := scheduler.kv_cache.swap:
            scheduler.kv_cache.swap = in_new_blocks(swap_space, old_block_bytes, target.pool)
