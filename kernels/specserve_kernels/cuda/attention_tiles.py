"""How many queries an attention program takes, and how far it loads ahead. None of it shapes a sum."""

from typing import NamedTuple

import torch
import triton

from specserve_kernels.cuda.attention_jobs import KEYS, NARROW_QUERIES
from specserve_kernels.cuda.device import CONSUMER_BLACKWELL, CudaDevice
from specserve_kernels.ops import CacheSpec


class AttentionTile(NamedTuple):
    queries: int
    warps: int
    stages: int  # the block table takes every other one, so 3 load one tile of keys ahead, and 5 two


SAFE_TILE = AttentionTile(NARROW_QUERIES, 4, 1)


def padded(width: int) -> int:
    return max(16, int(triton.next_power_of_2(width)))


def keys_in_a_tile(spec: CacheSpec, operands: torch.dtype) -> int:
    """Fewer of wide heads, or they would not fit in shared memory."""
    if spec.key_dim > 256 and operands == torch.float32:
        return KEYS // 4
    return KEYS if spec.head_dim <= 128 else KEYS // 2


def operand_type(spec: CacheSpec, query_type: torch.dtype) -> torch.dtype:
    return spec.dtype if spec.dtype.itemsize == 2 else query_type


def candidate_tiles(gpu: CudaDevice, spec: CacheSpec, query_type: torch.dtype, is_wide: bool) -> list[AttentionTile]:
    """The first is the default."""
    operands, block_dim = operand_type(spec, query_type), padded(spec.head_dim)
    rope_width, keys = padded(spec.rope_dim) if spec.rope_dim else 0, keys_in_a_tile(spec, operands)
    entries = keys * (block_dim + (rope_width or block_dim))
    converted = entries * operands.itemsize * (operands != spec.dtype or spec.rope_dim > 0)
    # Widening FP8 takes registers too, and the compiler's code for sm_120 needs more of them.
    is_short_of_registers = spec.dtype.itemsize == 1 or gpu.architecture >= CONSUMER_BLACKWELL
    most_for_four_warps = (32 if is_short_of_registers else 64) * 128  # outputs

    def tile(queries: int, stages: int, least_warps: int = 4) -> AttentionTile:
        other_bytes = queries * (block_dim + rope_width + keys) * operands.itemsize + converted + 4096
        warps = 8 if queries * block_dim > most_for_four_warps or block_dim > 128 else least_warps
        return AttentionTile(queries, warps, gpu.stages(stages, entries * spec.dtype.itemsize, other_bytes))

    queries = _most_queries(gpu, spec, operands) if is_wide else NARROW_QUERIES
    tiles = [tile(queries, 3)]
    if operands != torch.float32:
        other = max(NARROW_QUERIES, queries // 2)
        tiles += [tile(queries, 5), tile(other, 3, 4 if is_wide else 2), tile(other, 5, 4 if is_wide else 8)]
    return list(dict.fromkeys(tiles))


def _most_queries(gpu: CudaDevice, spec: CacheSpec, operands: torch.dtype) -> int:
    block_dim = padded(spec.head_dim)
    if block_dim > 256 and spec.dtype != operands:  # converting such wide keys leaves no registers for more
        return NARROW_QUERIES
    is_small = operands == torch.float32 or block_dim > 128
    most_outputs = 128 * (128 if gpu.has_async_mma else 64)  # that fit in a program's registers
    return max(NARROW_QUERIES, min(32 if is_small else 128, most_outputs // max(128, block_dim)))
