"""Warms a model up, and times it for a first estimate of its step cost."""

from specserve.models.runner import ModelRunner
from specserve.speculation.costs import StepCost
from specserve_kernels.batch import Span


def blank_span(runner: ModelRunner, rows: int) -> Span:
    """Only before the first request: it writes to KV block 0."""
    rows = min(rows, runner.max_num_tokens, runner.max_positions)
    tokens = [row % runner.model.shape.vocab_size for row in range(rows)]  # equal ones would share their experts
    return Span(tokens, 0, [0] * -(-rows // runner.block_size), rows)


def warm_up(runner: ModelRunner) -> StepCost:
    def seconds(span: Span) -> float:
        stopwatch = runner.backend.stopwatch()
        runner.forward([span])
        for _ in runner.logits():
            pass
        stopwatch.stop()
        return stopwatch.seconds()

    one, many = blank_span(runner, 1), blank_span(runner, runner.backend.compute_bound_tokens)
    many_rows = min(seconds(many), seconds(many))
    cost = StepCost.from_timings(min(seconds(one), seconds(one)), len(many.tokens), many_rows)

    # Attention starts from its bytes and its multiplications beside those of the weights.
    shape = runner.model.shape
    weights = shape.active_parameters
    read_bytes = runner.weight_bytes * weights / (shape.layer_parameters + shape.vocab_size * shape.hidden_size)
    cost.per_key = cost.floor * sum(cache.spec.bytes_per_token for cache in runner.caches) / read_bytes
    cost.per_pair = cost.per_token * 2 * len(shape.windows) * shape.heads * runner.caches[0].spec.head_dim / weights
    return cost
