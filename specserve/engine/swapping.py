"""Copies a model's blocks to host memory and back."""

import logging
import time

from specserve.config.limits import Limits, size_text
from specserve.models.runner import ModelRunner
from specserve.process import host
from specserve.scheduler.swap import SwapSpace
from specserve.speculation.costs import StepCost

logger = logging.getLogger(__name__)

_TRIAL_BLOCKS = 16


class HostMover:
    """Only the target's state moves. A drafter catches up by itself, if that pays."""

    def __init__(self, runner: ModelRunner, cost: StepCost, limits: Limits) -> None:
        self.save, self.restore, self.discard = runner.pool.save, runner.pool.restore, runner.pool.discard
        self._cost, self._block_size = cost, limits.block_size
        self.block_bytes = runner.pool.block_bytes * runner.tp_group.size
        many = min(_TRIAL_BLOCKS, limits.num_blocks)
        self._fixed_seconds, for_many = (min(self._round_trip(count) for _ in range(2)) for count in (1, many))
        self._block_seconds = max(0.0, for_many - self._fixed_seconds) / many

    def is_cheaper_than_computing(self, num_blocks: int) -> bool:
        computing = num_blocks * self._block_size * self._cost.per_token
        return self._fixed_seconds + num_blocks * self._block_seconds < computing

    def _round_trip(self, count: int) -> float:
        started = time.perf_counter()
        self.save(0, range(count))
        self.restore(0, 0, range(count))
        self.discard(0)
        return time.perf_counter() - started


def make_swap_space(gibibytes: float, runner: ModelRunner, cost: StepCost, limits: Limits) -> SwapSpace | None:
    if limits.windows:
        logger.warning("swap_space has no effect on a model whose sliding windows free their blocks")
        return None
    mover = HostMover(runner, cost, limits)
    # A CPU's pool takes its memory only as it fills.
    untouched = limits.num_blocks * mover.block_bytes if runner.backend.device.type == "cpu" else 0
    size = min(int(gibibytes * 2**30), max(0, host.available_memory() - untouched) // 2)
    logger.info("Swap space: up to %s of host memory", size_text(size))
    return SwapSpace(mover, size // mover.block_bytes)
