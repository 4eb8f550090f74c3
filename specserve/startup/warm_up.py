"""Warms a model up, and times it for a first estimate of what its passes cost."""

from collections import Counter

from specserve.config.limits import Limits
from specserve.runner.model_runner import ModelRunner
from specserve.runner.target_runner import TargetRunner
from specserve.speculation.costs import StepCost

_MOST_TOUCHED_BYTES = 2 << 30


def touch_first_blocks(runner: TargetRunner, drafter: ModelRunner | None, limits: Limits) -> None:
    """For a server that has just started on a CPU. Page faults would add a sixth to the prefill of its first prompts.

    The pool hands out its lowest blocks first. The others take no memory until they are needed.
    """
    if not runner.backend.is_async:
        fitting = _MOST_TOUCHED_BYTES // (runner.model_runner.pool.block_bytes * runner.tp_group.size)
        runner.touch_blocks(count := min(fitting, limits.max_blocks_per_request))
        if drafter:
            drafter.pool.touch(count)


def warm_up(runner: ModelRunner | TargetRunner) -> StepCost:
    def timed(num_tokens: int) -> tuple[float, int]:
        stopwatch = runner.backend.stopwatch()
        count = runner.run_blank(num_tokens)
        return stopwatch.lap(), count

    wanted = runner.backend.timed_tokens or runner.backend.compute_bound_tokens
    many_seconds, many = min(timed(wanted) for _ in range(2))
    cost = StepCost(min(timed(1)[0] for _ in range(2)), 0.0, overlap=runner.backend.memory_overlap)
    model_runner = runner.model_runner if isinstance(runner, TargetRunner) else runner
    config = runner.model.model_config
    windows = Counter(window for window in config.windows if window)
    cost.windows = tuple((window, count / len(config.windows)) for window, count in windows.items())
    if experts := config.experts:
        routed = sum(3 * experts.top_k * experts.size * config.hidden_size for layer in config.layers if layer.experts)
        cost.expert_share, cost.expert_chance = routed / config.active_parameters, experts.top_k / experts.count
    cost.fit(many, many_seconds)

    # Attention starts from its bytes and its multiplications beside those of the weights.
    weights, all_weights = config.active_parameters, config.layer_parameters + config.vocab_size * config.hidden_size
    all_weights += config.per_layer_parameters
    read_bytes = model_runner.weight_bytes * weights / all_weights
    specs = config.cache_specs(runner.model.kv_dtype, runner.model.tp_group.size)
    cost.per_key = cost.floor * sum(spec.attended_width * spec.dtype.itemsize for spec in specs) / read_bytes
    mixers = zip(config.attention_layers.values(), specs, strict=True)
    cost.per_pair = cost.per_token * 2 * sum(mixer.heads * spec.head_dim for mixer, spec in mixers) / weights
    return cost
