"""Launches the kernels that write and read the KV cache."""

from typing import Any

import torch
import triton
import triton.language as tl

from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.cuda import attention_jobs
from specserve_kernels.cuda.attention_jobs import KEYS, MAX_PARTIALS, MOST_TOKENS_ALL_NARROW, NARROW_QUERIES
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import attention as attention_code
from specserve_kernels.cuda.device_code import rows as rows_code
from specserve_kernels.cuda.step_ops import CudaStepOps
from specserve_kernels.ops import WHOLE_WEIGHT, KvCache, Rope

_MANTISSAS = {torch.float8_e4m3fn: 3, torch.float8_e5m2: 2}
_TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def _stored(cache: KvCache) -> torch.Tensor:
    return cache.data.view(torch.uint8) if cache.spec.dtype in _MANTISSAS else cache.data


def _constants(qkv: torch.Tensor, cache: KvCache) -> dict[str, Any]:
    spec = cache.spec
    return {
        "HEADS": spec.query_heads(qkv.shape[1]),
        "KV_HEADS": spec.heads,
        "DIM": spec.head_dim,
        "ROPE_DIM": spec.rope_dim,
        "PAGE": cache.block_size,
        "MANTISSA": _MANTISSAS.get(spec.dtype, 0),
        "BLOCK_DIM": max(16, triton.next_power_of_2(spec.head_dim)),
    }


def _operands(qkv: torch.Tensor, cache: KvCache) -> torch.dtype:
    return cache.spec.dtype if cache.spec.dtype.itemsize == 2 else qkv.dtype


def _scoring_constants(gpu: CudaDevice, qkv: torch.Tensor, cache: KvCache) -> dict[str, Any]:
    spec = cache.spec
    return _constants(qkv, cache) | {
        "WINDOW": spec.window or 0,
        "NATIVE_FP8": gpu.has_fp8,
        "OPERANDS": _TRITON_TYPES[_operands(qkv, cache)],
        "SCALE": spec.scale,
        "KEYS": KEYS if spec.head_dim <= 128 else KEYS // 2,  # or wide heads would not fit in shared memory
        "BLOCK_ROPE": max(16, triton.next_power_of_2(spec.rope_dim)),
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
    gpu.launch(
        rows_code.rope_and_cache,
        (max_num_tokens, 2),
        *(
            index,
            metadata.batch.positions,
            metadata.slots.values,
            qkv,
            rope.table,
            *(norm and norm.weight for norm in norms),
        ),
        *(_stored(cache), cache.scales),
        **constants,
        EPS=next((norm.eps for norm in norms if norm), 0.0),
        LIMIT=torch.finfo(spec.dtype).max,
        BLOCK_HEADS=triton.next_power_of_2(constants["HEADS"]),
        BLOCK_KV_HEADS=triton.next_power_of_2(spec.heads),
        BLOCK_HALF=triton.next_power_of_2(spec.key_dim // 2),
    )


def copy_slots(gpu: CudaDevice, cache: KvCache, sources: torch.Tensor, targets: torch.Tensor) -> None:
    spec = cache.spec
    gpu.launch(
        rows_code.copy_slots,
        (gpu.processors,),
        *(sources, targets, _stored(cache)),
        HEADS=spec.heads,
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
    step_ops: CudaStepOps,
    max_num_tokens: int,
    qkv: torch.Tensor,
    metadata: AttentionMetadata,
    cache: KvCache,
    out: torch.Tensor,
) -> None:
    spec, constants, operands = cache.spec, _scoring_constants(gpu, qkv, cache), _operands(qkv, cache)
    block_dim, keys = constants["BLOCK_DIM"], constants["KEYS"]
    # From 64 queries on, Hopper takes another instruction, which sums keys that were loaded as bytes in another order.
    is_small = operands == torch.float32 or (gpu.architecture >= 90 and spec.dtype.itemsize == 1)
    most_outputs = 128 * (128 if gpu.architecture >= 90 else 64)  # that fit in a program's registers
    wide_queries = max(
        NARROW_QUERIES, min(32 if is_small or block_dim > 128 else 128, most_outputs // max(128, block_dim))
    )
    batch, jobs = metadata.batch, step_ops.attention_jobs(metadata, constants["HEADS"], spec.heads, wide_queries)
    rope_width = constants["BLOCK_ROPE"] if spec.rope_dim else 0
    tile_bytes = keys * (block_dim + (rope_width or block_dim))
    most_for_four_warps = (32 if spec.dtype.itemsize == 1 else 64) * 128  # outputs; widening FP8 takes registers too

    def launch(listed: torch.Tensor, workers: int, queries: int, *meeting: torch.Tensor | None) -> None:
        converted = tile_bytes * operands.itemsize * (operands != spec.dtype or spec.rope_dim > 0)
        other_bytes = queries * (block_dim + rope_width + keys) * operands.itemsize + converted + 4096
        gpu.launch(
            attention_code.attention,
            (spec.heads, workers),
            *(listed, metadata.block_table, metadata.places, batch.branch_depths, batch.ancestors),
            *(qkv, _stored(cache), cache.scales, out, *meeting, metadata.block_table.shape[1]),
            **constants,
            IS_CAUSAL=spec.is_causal,
            SEGMENT=attention_jobs.SEGMENT,
            QUERIES=queries,
            MAX_DEPTH=batch.state.capacity.max_depth if listed is jobs.narrow and spec.is_causal else 0,
            num_warps=8 if queries * block_dim > most_for_four_warps or block_dim > 128 else 4,
            num_stages=gpu.stages(3, tile_bytes * spec.dtype.itemsize, other_bytes),
        )

    places = MAX_PARTIALS * spec.heads
    partials = gpu.scratch("attention", places * NARROW_QUERIES * (block_dim + 2), torch.float32)
    counters = gpu.scratch("counters", places, torch.int32)
    launch(jobs.narrow, max(jobs.workers_to_fill, min(max_num_tokens // 4, 256)), NARROW_QUERIES, partials, counters)
    if max_num_tokens > MOST_TOKENS_ALL_NARROW:
        launch(
            jobs.wide,
            triton.cdiv(max_num_tokens * constants["HEADS"], spec.heads * wide_queries),
            wide_queries,
            None,
            None,
        )
