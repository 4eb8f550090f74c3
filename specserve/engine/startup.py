"""From settings to a warm engine. Whatever can be refused is refused before the weights are loaded."""

import logging
from collections.abc import Callable, Sequence

from specserve import host
from specserve.config import EngineConfig, SpeculationConfig
from specserve.engine.engine import Engine
from specserve.engine.messages import EngineInfo
from specserve.engine.model_plan import ModelPlan
from specserve.engine.verifier import Verifier
from specserve.errors import ConfigError
from specserve.limits import Limits, batched_tokens, fit_limits, size_text
from specserve.models.checkpoint import Checkpoint
from specserve.models.generation_defaults import read_eos_tokens, read_sampling_defaults
from specserve.scheduling.scheduler import Scheduler
from specserve.speculation import lookup
from specserve.speculation.calibration import warm_up
from specserve.speculation.controller import Controller
from specserve.speculation.draft_model import ModelDrafter
from specserve.speculation.drafter import Drafter
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.library import instruction_set, library_path
from specserve_kernels.ops import Backend

logger = logging.getLogger(__name__)


def start_engine(
    config: EngineConfig,
    backend: Backend | None = None,
    drafters: Sequence[Drafter] = (),
    announce: Callable[[EngineInfo], None] = lambda info: None,
) -> Engine:
    """`backend` replaces this machine's own, and `drafters` are asked before the configured ones.

    `announce` learns what the engine will be like, before the weights load.
    """
    backend = backend or _cpu_backend(config)
    speculation = config.speculation
    models = [ModelPlan.for_target(config)]
    if speculation.model:
        models.append(ModelPlan.for_drafter(Checkpoint(speculation.model, speculation.revision), models[0]))
    checkpoint = models[0].checkpoint
    info = _describe(config, checkpoint, _fit(config, models))
    announce(info)
    logger.info("Running %s on %s", models[0], backend.name)

    target, *draft_models = [model.load(backend, info.limits) for model in models]
    scheduler = Scheduler(info.limits)
    drafters = [
        *drafters,
        *([_lookup_drafter(speculation)] if speculation.lookup else []),
        *(ModelDrafter(runner, warm_up(runner), scheduler.pool, info.num_tokens) for runner in draft_models),
    ]
    controller = Controller(scheduler, drafters, warm_up(target), speculation.max_tokens, speculation.pinned)
    logger.info("Speculation: %s", _summary(speculation))
    return Engine(info, checkpoint.tokenizer, scheduler, controller, Verifier(target, info.num_tokens))


def choose_kernels(config: EngineConfig) -> tuple[str, str]:
    """The kind of device that the engine will run on, and its instruction set."""
    try:
        return "cpu", instruction_set(config.cpu_isa)
    except ValueError as error:
        raise ConfigError(f"cpu_isa: {error}") from error


def _cpu_backend(config: EngineConfig) -> Backend:
    _, isa = choose_kernels(config)
    return CpuBackend(config.threads or host.usable_cores(), library_path(isa))


def _fit(config: EngineConfig, models: list[ModelPlan]) -> Limits:
    available, fixed = host.available_memory(), sum(model.fixed_bytes(batched_tokens(config)) for model in models)
    if fixed >= available:
        raise ConfigError(f"weights and buffers need {size_text(fixed)} of memory, but {size_text(available)} are free")
    positions = models[0].checkpoint.shape.rope.max_positions
    bytes_per_token = sum(model.kv_bytes_per_token() for model in models)
    limits = fit_limits(config, positions, bytes_per_token, available - fixed)
    tokens = limits.num_blocks * limits.block_size
    logger.info(
        "KV cache: %s for %d tokens; max_model_len %d, max_num_seqs %d, max_num_batched_tokens %d",
        size_text(tokens * bytes_per_token),
        tokens,
        limits.max_model_len,
        limits.max_num_seqs,
        limits.max_num_batched_tokens,
    )
    if limits.max_model_len < positions and not config.max_model_len:
        logger.warning(
            "The KV cache limits the context to %d of the model's %d tokens", limits.max_model_len, positions
        )
    return limits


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
