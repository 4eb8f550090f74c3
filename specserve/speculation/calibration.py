"""Warms a model up, and times it for a first estimate of its step cost."""

from specserve.models.runner import ModelRunner
from specserve.speculation.estimates import StepCost
from specserve_kernels.batch import Span


def warm_up(runner: ModelRunner) -> StepCost:
    """Only before the first request: it writes to KV block 0."""

    def seconds(rows: int) -> float:
        stopwatch = runner.backend.stopwatch()
        runner.forward([Span([0] * rows, 0, [0] * -(-rows // runner.block_size), rows)])
        for _ in runner.logits():
            pass
        stopwatch.stop()
        return stopwatch.seconds()

    rows = min(runner.backend.busy_rows, runner.max_rows, runner.max_positions)
    many_rows = min(seconds(rows), seconds(rows))
    return StepCost.from_timings(min(seconds(1), seconds(1)), rows, many_rows)
