"""Launches the kernels that write and read the KV cache."""

from typing import Any

import torch
import triton
import triton.language as tl

from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.cuda import attention_jobs
from specserve_kernels.cuda.attention_jobs import MAX_PARTIALS, NARROW_QUERIES, AttentionJobs
from specserve_kernels.cuda.attention_tiles import AttentionTile, keys_in_a_tile, operand_type, padded
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import attention as attention_code
from specserve_kernels.cuda.device_code import rope as rope_code
from specserve_kernels.cuda.device_code import rows as rows_code
from specserve_kernels.ops import KEY_MOVES, WHOLE_WEIGHT, KvCache, Rope

_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
_QUERY_PAIRS_IN_A_WARP = 512
_TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def _stored(cache: KvCache) -> torch.Tensor:
    return cache.data.view(torch.uint8) if cache.spec.dtype in _MANTISSAS else cache.data


def _constants(qkv: torch.Tensor, cache: KvCache) -> dict[str, Any]:
    spec = cache.spec
    return {
        "HEADS": spec.query_heads(qkv.shape[1]),
        "KV_HEADS": spec.heads,
        "ROW_KV_HEADS": spec.row_heads,
        "STRIDE": cache.data.stride(0),
        "DIM": spec.head_dim,
        "ROPE_DIM": spec.rope_dim,
        "PAGE": cache.block_size,
        "MANTISSA": _MANTISSAS.get(spec.dtype, 0),
        "BLOCK_DIM": padded(spec.head_dim),
    }


def _scoring_constants(gpu: CudaDevice, qkv: torch.Tensor, cache: KvCache) -> dict[str, Any]:
    spec = cache.spec
    return _constants(qkv, cache) | {
        "WINDOW": spec.window or 0,
        "NATIVE_FP8": gpu.has_fp8,
        "OPERANDS": _TRITON_TYPES[operand_type(spec, qkv.dtype)],
        "SCALE": spec.scale,
        "KEYS": keys_in_a_tile(spec, operand_type(spec, qkv.dtype)),
        "BLOCK_ROPE": padded(spec.rope_dim),
    }


def rope_and_cache(
    gpu: CudaDevice,
    index: torch.Tensor,
    max_num_tokens: int,
    qkv: torch.Tensor,
    rope: Rope,
    metadata: AttentionMetadata,
    cache: KvCache,
) -> None:
    spec, constants, norms = cache.spec, _constants(qkv, cache), (rope.query_norm, rope.key_norm, rope.value_norm)
    arguments = (
        *(index, metadata.batch.positions, metadata.slots.values, qkv, rope.table, rope.query_scales),
        *(norm and norm.weight for norm in norms),
        *(_stored(cache), cache.scales),
    )
    constants |= {
        "EPS": next((norm.eps for norm in norms if norm), 0.0),
        "SCALE_PERIOD": rope.scale_period,
        "ANGLES": rope.angles,
        "DISTANCE": rope.distance,
        "LIMIT": torch.finfo(spec.dtype).max,
        "BLOCK_HALF": triton.next_power_of_2(spec.key_dim // 2),
    }
    if spec.rounds_keys_for_queries:
        del constants["ROPE_DIM"], constants["ROW_KV_HEADS"]
        group = triton.next_power_of_2(constants["HEADS"] // spec.heads)
        gpu.launch(
            rope_code.rope_and_cache_fp8,
            (max_num_tokens, spec.heads),
            *arguments,
            **constants,
            MOVES=KEY_MOVES,
            BLOCK_GROUP=group,
            # As few as hold the queries in registers, since a reduction across warps needs a barrier.
            num_warps=min(8, triton.cdiv(group * constants["BLOCK_HALF"], _QUERY_PAIRS_IN_A_WARP)),
        )
    else:
        gpu.launch(
            rope_code.rope_and_cache,
            (max_num_tokens, 1 if spec.is_borrowed else 2),
            *arguments,
            **constants,
            BLOCK_HEADS=triton.next_power_of_2(constants["HEADS"]),
            BLOCK_KV_HEADS=triton.next_power_of_2(spec.heads),
        )


def copy_slots(gpu: CudaDevice, cache: KvCache, sources: torch.Tensor, targets: torch.Tensor) -> None:
    spec = cache.spec
    gpu.launch(
        rows_code.copy_slots,
        (gpu.processors,),
        *(sources, targets, _stored(cache)),
        HEADS=spec.heads,
        STRIDE=cache.data.stride(0),
        PAGE=cache.block_size,
        KEY_DIM=spec.key_dim,
        DIM=spec.head_dim,
        BLOCK_HEADS=triton.next_power_of_2(spec.heads),
        BLOCK_DIM=triton.next_power_of_2(max(spec.key_dim, spec.head_dim)),
    )


def weigh_keys(
    gpu: CudaDevice,
    index: torch.Tensor,
    max_num_tokens: int,
    qkv: torch.Tensor,
    metadata: AttentionMetadata,
    cache: KvCache,
    totals: torch.Tensor,
) -> None:
    """Its tile never changes, because the order of a float sum within it follows the shape."""
    constants = _scoring_constants(gpu, qkv, cache)
    gpu.launch(
        attention_code.weigh_keys,
        (cache.spec.heads, triton.cdiv(max_num_tokens * constants["HEADS"], cache.spec.heads * NARROW_QUERIES)),
        *(index, metadata.places, metadata.batch.spans.data, metadata.block_table, qkv, _stored(cache), cache.scales),
        *(totals, metadata.block_table.shape[1]),
        **constants,
        QUERIES=NARROW_QUERIES,
        CAPACITY=totals.shape[1],
        WHOLE=float(WHOLE_WEIGHT),
        num_stages=1,
    )


def attend(
    gpu: CudaDevice,
    tile: AttentionTile,
    is_wide: bool,
    jobs: AttentionJobs,
    max_num_tokens: int,
    qkv: torch.Tensor,
    metadata: AttentionMetadata,
    cache: KvCache,
    out: torch.Tensor,
    sinks: torch.Tensor | None = None,
) -> None:
    """Either the wide jobs or the narrow ones."""
    spec, constants, batch = cache.spec, _scoring_constants(gpu, qkv, cache), metadata.batch
    partials = counters = None
    if is_wide:
        workers = triton.cdiv(max_num_tokens * constants["HEADS"], spec.heads * tile.queries)
    else:
        workers, places = max(jobs.workers_to_fill, min(max_num_tokens // 4, 256)), MAX_PARTIALS * spec.heads
        partials = gpu.scratch("attention", places * NARROW_QUERIES * (constants["BLOCK_DIM"] + 2), torch.float32)
        counters = gpu.scratch("counters", places, torch.int32)
    gpu.launch(
        attention_code.attention,
        (spec.heads, workers),
        *(jobs.wide if is_wide else jobs.narrow, metadata.block_table, metadata.places),
        *(batch.branch_depths, batch.ancestors, qkv, _stored(cache), cache.scales, sinks, out, partials, counters),
        metadata.block_table.shape[1],
        **constants,
        IS_CAUSAL=spec.is_causal,
        SEGMENT=attention_jobs.SEGMENT,
        QUERIES=tile.queries,
        MAX_DEPTH=batch.state.capacity.max_depth if spec.is_causal and not is_wide else 0,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
