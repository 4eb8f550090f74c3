"""From settings to a warm engine. Whatever can be refused is refused before the weights are loaded."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace

from specserve.config import EngineConfig, SpeculationConfig
from specserve.engine.devices import make_backend
from specserve.engine.engine import Engine
from specserve.engine.memory import MemoryBudget
from specserve.engine.messages import EngineInfo
from specserve.engine.model_plan import ModelPlan
from specserve.engine.verifier import Verifier
from specserve.limits import Limits
from specserve.models.checkpoint import Checkpoint
from specserve.models.generation_defaults import read_eos_tokens, read_sampling_defaults
from specserve.scheduling.scheduler import Scheduler
from specserve.speculation import lookup
from specserve.speculation.calibration import warm_up
from specserve.speculation.controller import Controller
from specserve.speculation.draft_model import ModelDrafter
from specserve.speculation.drafter import Drafter
from specserve_kernels.ops import Backend

logger = logging.getLogger(__name__)


def start_engine(
    config: EngineConfig,
    backend: Backend | None = None,
    drafters: Sequence[Drafter] = (),
    announce: Callable[[EngineInfo], None] = lambda info: None,
) -> Engine:
    """`backend` replaces this machine's own, and `drafters` are asked before the configured ones.

    `announce` learns what the engine will be like: before the weights load, or on a GPU once it is measured.
    """
    backend = backend or make_backend(config)
    speculation = config.speculation
    models = [ModelPlan.for_target(config)]
    if speculation.model:
        drafter = Checkpoint(speculation.model, speculation.revision, config.has_dummy_weights)
        models.append(ModelPlan.for_drafter(drafter, models[0]))
    checkpoint, budget = models[0].checkpoint, MemoryBudget(config, models, backend)
    info = _describe(config, checkpoint, budget.estimate())
    if not budget.needs_measuring:
        announce(info)
    logger.info("Running %s on %s", models[0], backend.name)
    if config.has_dummy_weights:
        logger.warning("The weights are random, so replies mean nothing")

    loaded = [model.load(backend) for model in models]
    if budget.needs_measuring:
        info = replace(info, limits=budget.measure(loaded, info.limits))
        backend.memory()  # gives back the trial's
        announce(info)
    budget.report(info.limits)
    target, *draft_models = [make_runner(info.limits) for make_runner in loaded]
    scheduler = Scheduler(info.limits)
    drafters = [
        *drafters,
        *([_lookup_drafter(speculation)] if speculation.lookup else []),
        *(ModelDrafter(runner, warm_up(runner), scheduler.pool, info.num_tokens) for runner in draft_models),
    ]
    controller = Controller(scheduler, drafters, warm_up(target), speculation.max_tokens, speculation.pinned)
    logger.info("Speculation: %s", _summary(speculation))
    return Engine(info, checkpoint.tokenizer, scheduler, controller, Verifier(target, info.num_tokens))


def _describe(config: EngineConfig, checkpoint: Checkpoint, limits: Limits) -> EngineInfo:
    stated_in = checkpoint.folder if config.generation_config == "auto" else None
    defaults = read_sampling_defaults(stated_in, config.override_generation_config)
    logger.info("Sampling defaults: %s", ", ".join(f"{key}={value}" for key, value in defaults.items()) or "OpenAI's")
    eos_tokens = read_eos_tokens(checkpoint.folder, checkpoint.tokenizer.eos_token_id)
    return EngineInfo(
        folder=checkpoint.folder,
        limits=limits,
        num_tokens=checkpoint.num_tokens,
        eos_tokens=frozenset(token for token in eos_tokens if 0 <= token < checkpoint.num_tokens),
        sampling_defaults=defaults,
        prefix_caching=config.enable_prefix_caching,
        max_draft_tokens=config.speculation.max_tokens,
    )


def _lookup_drafter(speculation: SpeculationConfig) -> Drafter:
    shortest = lookup.DEFAULT_SHORTEST_WITH_MODEL if speculation.model else lookup.DEFAULT_SHORTEST
    longest = speculation.lookup_max or lookup.DEFAULT_LONGEST
    return lookup.LookupDrafter(speculation.lookup_min or min(shortest, longest), longest)


def _summary(speculation: SpeculationConfig) -> str:
    sources = ["n-gram lookup"] * speculation.lookup + ([speculation.model] if speculation.model else [])
    length = f"{'always' if speculation.pinned else 'up to'} {speculation.max_tokens} tokens"
    return f"{' and '.join(sources)}, {length}" if sources else "off"
