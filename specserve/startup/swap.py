"""Sizes the swap space, and times a block's way to the host and back."""

import logging
import time
from dataclasses import replace

from specserve.config.limits import Limits, size_text
from specserve.kv_cache.ops import SwapIn, SwapOut
from specserve.kv_cache.swap import SwapSpace
from specserve.process import host
from specserve.runner.kv_pool import KvPool
from specserve.runner.target_runner import TargetRunner
from specserve.scheduler.output import BatchUpdate

logger = logging.getLogger(__name__)

_TRIAL_BLOCKS = 16


def measure_swap_space(gibibytes: float, runner: TargetRunner, token_seconds: float, limits: Limits) -> SwapSpace:
    """Only the target's state is swapped. A drafter catches up by itself, if that pays."""

    def round_trip(count: int) -> float:
        blocks, started = list(range(count)), time.perf_counter()
        runner.update(BatchUpdate(cache_ops=(SwapOut(0, blocks), SwapIn(0, blocks, blocks))))
        return time.perf_counter() - started

    many = min(_TRIAL_BLOCKS, limits.num_blocks)
    for_one, for_many = (min(round_trip(count) for _ in range(2)) for count in (1, many))
    pool = runner.model_runner.pool
    block_bytes, state_bytes = pool.block_bytes * runner.tp_group.size, pool.state_bytes * runner.tp_group.size
    # A CPU's pool takes its memory only as it fills.
    pool_bytes = limits.num_blocks * block_bytes + limits.num_states * state_bytes
    untouched = pool_bytes if runner.backend.device.type == "cpu" else 0
    size = min(int(gibibytes * 2**30), max(0, host.available_memory() - untouched) // 2)
    logger.info("Swap space: up to %s of host memory", size_text(size))
    block_seconds = max(0.0, for_many - for_one) / many
    return SwapSpace(size // block_bytes, for_one, block_seconds, token_seconds, _state_blocks(pool))


def in_new_blocks(swap: SwapSpace, old_block_bytes: int, pool: KvPool) -> SwapSpace:
    """The same memory, after another drafter's hidden states have changed the size of a block."""
    num_blocks = swap.num_blocks * old_block_bytes // pool.block_bytes
    return replace(swap, num_blocks=num_blocks, state_blocks=_state_blocks(pool))


def _state_blocks(pool: KvPool) -> int:
    return -(-pool.state_bytes // pool.block_bytes)
