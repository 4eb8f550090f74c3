"""From settings to a warm engine. Whatever can be refused is refused before the weights are loaded."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from specserve.checkpoint.generation_defaults import read_sampling_defaults
from specserve.config.engine import EngineConfig
from specserve.config.limits import Limits
from specserve.engine.engine import Engine
from specserve.engine.messages import EngineInfo
from specserve.errors import ConfigError
from specserve.kv_cache.manager import KVCacheManager
from specserve.models.checkpoint import Checkpoint
from specserve.models.heads.fusion import AuxHiddenFusion
from specserve.models.loaded import LoadedModel
from specserve.runner.model_runner import batch_capacity
from specserve.scheduler.policy import SchedulingPolicy
from specserve.scheduler.scheduler import Scheduler
from specserve.speculation.controller import Controller
from specserve.speculation.drafter import Drafter
from specserve.speculation.speculator import Speculator
from specserve.startup.devices import explaining_kernel_errors, make_backend
from specserve.startup.drafter_choice import DrafterChoice
from specserve.startup.drafter_plans import DrafterPlan, MakeRunners, Runners, load_drafter, target_with_hidden_states
from specserve.startup.drafter_swap import DrafterSwapper, LoadedDrafter
from specserve.startup.drafters import Drafters, drafters_without_weights
from specserve.startup.memory import MemoryBudget
from specserve.startup.model_plan import ModelPlan
from specserve.startup.ranks import DriverGroup
from specserve.startup.self_test import check_batch_invariance, check_untuned_kernels
from specserve.startup.swap import measure_swap_space
from specserve.startup.warm_up import warm_up
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_kernels.ops import Backend
from specserve_kernels.persistent_batch import Capacity

logger = logging.getLogger(__name__)


def start_engine(
    config: EngineConfig,
    backend: Backend | None = None,
    drafters: Sequence[Drafter] = (),
    *,
    loaded: LoadedModel | None = None,
    hidden_layers: Sequence[int] = (),
) -> Engine:
    """For an engine that keeps its drafter."""
    return start_engine_with_swapper(config, backend, drafters, loaded=loaded, hidden_layers=hidden_layers)[0]


@explaining_kernel_errors()
def start_engine_with_swapper(
    config: EngineConfig,
    backend: Backend | None = None,
    drafters: Sequence[Drafter] = (),
    announce: Callable[[EngineInfo], None] = lambda info: None,
    loaded: LoadedModel | None = None,
    on_lost_rank: Callable[[], object] | None = None,
    will_swap: bool = False,
    hidden_layers: Sequence[int] = (),
) -> tuple[Engine, DrafterSwapper]:
    """`backend` replaces this machine's own, and `drafters` join the configured ones.

    `announce` learns what the engine will be like: before the weights load, or on a GPU once it is measured.
    `loaded` is the target as another engine on that backend holds it, to be shared.
    With `will_swap`, the configured drafter is about to be replaced, so the start does not fail for want of it.
    An engine without a drafter keeps the inputs of `hidden_layers` for each cached token, in order to train one.
    """
    backend = backend or make_backend(config)
    target = ModelPlan.for_target(config)
    checkpoint, vocab = target.checkpoint, target.checkpoint.num_tokens
    budget = MemoryBudget(config, target, backend, loaded is not None, len(hidden_layers))
    choice = DrafterChoice(config, target, budget, is_optional=will_swap)
    others = drafters_without_weights(config, drafters, choice.plan is not None, vocab, backend.device)
    estimated = _with_drafts(budget.with_drafter(choice.plan).estimate(), config, others, choice.plan)
    info = replace(_describe(config, checkpoint, estimated, backend), loras=target.lora.adapters if target.lora else {})
    if not budget.needs_measuring:
        announce(info)
    logger.info("Running %s on %s", target, backend.name)
    if config.has_dummy_weights:
        logger.warning("The weights are random, so replies mean nothing")

    model = loaded or _load(config, target, backend)
    if on_lost_rank and isinstance(model.tp_group, DriverGroup):
        model.tp_group.on_loss(on_lost_rank)

    def load_and_fit(plan: DrafterPlan | None) -> tuple[Limits, Runners, MakeRunners]:
        make_runners = load_drafter(plan, model)
        if hidden_layers:
            fusion = AuxHiddenFusion.unchanged(hidden_layers, checkpoint.model_config.hidden_size)
            make_runners = partial(target_with_hidden_states, model, fusion)

        def capacity_for(limits: Limits) -> Capacity:
            return batch_capacity(limits, vocab, len(others) + bool(plan))

        def runners_for(limits: Limits) -> Runners:
            return make_runners(limits, capacity_for(limits), None)

        own_budget = budget.with_drafter(plan)
        limits = _with_drafts(own_budget.estimate(), config, others, plan)
        if budget.needs_measuring:
            limits = _with_drafts(own_budget.measure(runners_for, limits), config, others, plan)
            head_shapes = plan.head_shapes if plan else None
            check_untuned_kernels(backend, target.shapes, head_shapes, capacity_for(limits), model.decoder.lora)
            backend.memory()  # gives back what the trial and the self-test took
        else:  # the context has been announced, even if the first choice of drafter has failed since
            limits = replace(limits, max_model_len=min(limits.max_model_len, estimated.max_model_len))
        return limits, runners_for(limits), make_runners

    limits, runners, make_runners = choice.load(load_and_fit)
    choice.report()
    info = replace(info, limits=limits)
    if budget.needs_measuring:
        announce(info)
    budget.with_drafter(choice.plan).report(limits)
    engine = _assemble(config, info, checkpoint.tokenizer, runners, others, choice.plan)
    if target.lora:
        target.lora.load_configured(engine)
    return engine, DrafterSwapper(engine, config, target, budget, others, LoadedDrafter(choice.plan, make_runners))


def _with_drafts(limits: Limits, config: EngineConfig, others: Drafters, plan: DrafterPlan | None) -> Limits:
    """A tree takes a slot for each depth of its trunk, and as many again for its branches."""
    depth = config.speculation.max_tokens if others else 0
    return replace(limits, max_draft_tokens=depth, num_lookahead_slots=max(2 * depth, plan.block_size if plan else 0))


def _assemble(
    config: EngineConfig,
    info: EngineInfo,
    tokenizer: Tokenizer,
    runners: Runners,
    others: Drafters,
    plan: DrafterPlan | None,
) -> Engine:
    limits, speculation, backend = info.limits, config.speculation, runners.target.backend
    if limits.compression:
        logger.info("KV compression: %s, to %d tokens. It is lossy", config.kv_compression, config.kv_budget)
    labels = ", ".join(others.labels + ([plan.label] if plan else []))
    length = f"{'always' if speculation.pinned else 'up to'} {speculation.max_tokens} tokens"
    logger.info("Speculation: %s", f"{labels}; {length}" if labels else "off")

    model = (
        plan.drafter(len(others), runners.drafter, warm_up(runners.drafter), limits)
        if plan and runners.drafter
        else None
    )
    check_batch_invariance(runners.target, limits)
    cost = warm_up(runners.target)
    overlaps = backend.is_async and config.async_scheduling
    num_drafters = len(others) + 1 if model else len(others)
    controller = Controller(limits, cost, num_drafters, speculation.pinned, backend.is_async, overlaps)
    speculator = Speculator(runners.target.state, controller, others.on_host, others.lookup, model)
    swap = measure_swap_space(config.swap_space, runners.target, cost.per_token, limits) if config.swap_space else None
    kv_cache = KVCacheManager(limits, swap, model.cache_spec if model else None, config.enable_prefix_caching)
    scheduler = Scheduler(kv_cache, _policy(config, limits, backend))
    return Engine(info, tokenizer, scheduler, speculator, runners.target, overlaps)


def _load(config: EngineConfig, target: ModelPlan, backend: Backend) -> LoadedModel:
    if target.ranks == 1:
        return target.load(backend)
    leader = DriverGroup(config, target, backend)
    try:
        loaded = target.load(backend, leader)
    except BaseException:
        leader.dismiss()
        raise
    leader.drives_workers = True
    return loaded


def _policy(config: EngineConfig, limits: Limits, backend: Backend) -> SchedulingPolicy:
    policy, slots, reserved = config.scheduling_policy or "fcfs", limits.max_num_seqs, config.high_priority_slots
    if reserved is None:
        reserved = min(-(-slots // 8), slots - 1) if policy == "priority" else 0
    elif reserved >= slots:
        raise ConfigError(f"high_priority_slots is {reserved}, which leaves none of the {slots} slots for the others")
    return SchedulingPolicy(policy, config.enable_chunked_prefill, reserved, backend.compute_bound_tokens)


def _describe(config: EngineConfig, checkpoint: Checkpoint, limits: Limits, backend: Backend) -> EngineInfo:
    stated = checkpoint.generation_config if config.generation_config == "auto" else {}
    defaults = read_sampling_defaults(stated, config.override_generation_config)
    logger.info("Sampling defaults: %s", ", ".join(f"{key}={value}" for key, value in defaults.items()) or "OpenAI's")
    return EngineInfo(
        folder=checkpoint.folder,
        tokenizer=checkpoint.tokenizer.source,
        device=backend.device.type,
        limits=limits,
        num_tokens=checkpoint.num_tokens,
        eos_tokens=frozenset(token for token in checkpoint.eos_tokens() if 0 <= token < checkpoint.num_tokens),
        sampling_defaults=defaults,
        prefix_caching=config.enable_prefix_caching,
        max_draft_tokens=config.speculation.max_tokens,
        base_folder=checkpoint.config_folder if checkpoint.is_adapter else None,
    )
