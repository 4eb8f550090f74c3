"""Paged flash attention over the jobs that `attention_jobs.py` lists.

Keys are taken in tiles of KEYS and in segments of SEGMENT, both counted from position 0. Each segment is a softmax of
its own, and the segments are folded in order. A key that a row cannot see adds an exact 0, so a row gets the same bits
in any tile of queries, and whether one program or several take its segments.
"""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.numbers import arrives_last, widen_fp8

# Stands for the best of no scores. Minus infinity would make NaN of the difference between two of them.
NO_SCORE = tl.constexpr(-1e30)
# Weights are summed by a dot with ones, of the least width, because the order of `tl.sum` follows the tile.
ONES = tl.constexpr(16)


@triton.jit
def _segment(
    queries, positions, cache, blocks, first_key, end_key, sharpness,
    BLOCK_STRIDE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    IS_CAUSAL: tl.constexpr, MANTISSA: tl.constexpr, NATIVE_FP8: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = queries.dtype
    columns = tl.arange(0, queries.shape[1])[None, :]
    best = tl.full((queries.shape[0],), NO_SCORE, tl.float32)
    mass, mixed = tl.zeros((queries.shape[0], ONES), tl.float32), tl.zeros(queries.shape, tl.float32)
    for first in range(first_key, end_key, KEYS):
        seen = first + tl.arange(0, KEYS)
        block = tl.load(blocks + seen // PAGE, mask=seen < end_key, other=0).to(tl.int64)
        entries = cache + (block * BLOCK_STRIDE + seen % PAGE * DIM)[:, None] + columns
        inside = (seen[:, None] < end_key) & (columns < DIM)
        keys, values = tl.load(entries, mask=inside, other=0.0), tl.load(entries + PAGE * DIM, mask=inside, other=0.0)
        if MANTISSA:
            keys, values = widen_fp8(keys, MANTISSA, NATIVE_FP8, dtype), widen_fp8(values, MANTISSA, NATIVE_FP8, dtype)
        keys, values = keys.to(dtype), values.to(dtype)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * sharpness
        visible = seen[None, :] <= (positions[:, None] if IS_CAUSAL else end_key - 1)
        if WINDOW:
            visible = visible & (seen[None, :] > positions[:, None] - WINDOW)
        scores = tl.where(visible, scores, -float("inf"))
        better = tl.maximum(best, tl.max(scores, axis=1))
        weights, fade = tl.exp2(scores - better[:, None]).to(dtype), tl.exp2(best - better)[:, None]
        mass = tl.dot(weights, tl.full((KEYS, ONES), 1.0, tl.float32).to(dtype), mass * fade, input_precision="ieee")
        mixed = tl.dot(weights, values, mixed * fade, input_precision="ieee")
        best = better
    return best, tl.max(mass, axis=1), mixed


@triton.jit
def _fold(best, mass, mixed, next_best, next_mass, next_mixed):
    better = tl.maximum(best, next_best)
    fade, next_fade = tl.exp2(best - better), tl.exp2(next_best - better)
    return better, mass * fade + next_mass * next_fade, mixed * fade[:, None] + next_mixed * next_fade[:, None]


@triton.jit
def attention(
    jobs, block_lists, qkv, cache, scales, out, partials, counters,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    IS_CAUSAL: tl.constexpr, MANTISSA: tl.constexpr, NATIVE_FP8: tl.constexpr, OPERANDS: tl.constexpr,
    KEYS: tl.constexpr, SEGMENT: tl.constexpr, QUERIES: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """The grid is (KV heads, workers). A query is one of the heads of a row that share this KV head."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0)
    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    sharpness = tl.load(scales + kv_head) * (1.4426950408889634 / DIM**0.5)
    for number in range(tl.program_id(1), tl.load(jobs), tl.num_programs(1)):
        job = jobs + 1 + 9 * number
        first_row, start, blocks = tl.load(job), tl.load(job + 1), block_lists + tl.load(job + 2)
        first_query, end_query, end_key = tl.load(job + 3), tl.load(job + 4), tl.load(job + 5)
        part, parts, first_partial = tl.load(job + 6), tl.load(job + 7), tl.load(job + 8)

        own = first_query + lanes
        rows, heads = (first_row + own // GROUP).to(tl.int64)[:, None], (kv_head * GROUP + own % GROUP)[:, None]
        inside = (own[:, None] < end_query) & (columns < DIM)
        queries = tl.load(qkv + (rows * (HEADS + 2 * KV_HEADS) + heads) * DIM + columns, mask=inside, other=0.0)
        queries = queries.to(OPERANDS)
        first_key = tl.maximum(start + first_query // GROUP - WINDOW + 1, 0) // KEYS * KEYS if WINDOW else 0

        best, mass = tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32)
        mixed = tl.zeros((QUERIES, BLOCK_DIM), tl.float32)
        end_segment = part + 1 if parts > 1 else tl.cdiv(end_key, SEGMENT)
        for segment in range(tl.maximum(part, first_key // SEGMENT), end_segment):
            next_best, next_mass, next_mixed = _segment(
                queries, start + own // GROUP, cache + kv_head * 2 * PAGE * DIM, blocks,
                tl.maximum(segment * SEGMENT, first_key), tl.minimum(segment * SEGMENT + SEGMENT, end_key), sharpness,
                KV_HEADS * 2 * PAGE * DIM, DIM, PAGE, WINDOW, IS_CAUSAL, MANTISSA, NATIVE_FP8, KEYS,
            )  # fmt: skip
            best, mass, mixed = _fold(best, mass, mixed, next_best, next_mass, next_mixed)

        is_whole = parts == 1
        if partials is not None:
            SIZE: tl.constexpr = QUERIES * (BLOCK_DIM + 2)
            if parts > 1:
                places = partials + (first_partial * KV_HEADS + kv_head) * SIZE
                mine = places + part * (KV_HEADS * SIZE)
                tl.store(mine + lanes, best)
                tl.store(mine + QUERIES + lanes, mass)
                tl.store(mine + 2 * QUERIES + lanes[:, None] * BLOCK_DIM + columns, mixed, mask=inside)
                is_whole = arrives_last(counters + first_partial * KV_HEADS + kv_head, parts)
                if is_whole:
                    best, mass = tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32)
                    mixed = tl.zeros((QUERIES, BLOCK_DIM), tl.float32)
                    for other in range(parts):
                        theirs = places + other * (KV_HEADS * SIZE)
                        vectors = theirs + 2 * QUERIES + lanes[:, None] * BLOCK_DIM + columns
                        best, mass, mixed = _fold(
                            best,
                            mass,
                            mixed,
                            tl.load(theirs + lanes, cache_modifier=".cg"),
                            tl.load(theirs + QUERIES + lanes, cache_modifier=".cg"),
                            tl.load(vectors, mask=inside, other=0.0, cache_modifier=".cg"),
                        )
        if is_whole:
            factor = tl.load(scales + KV_HEADS + kv_head) / tl.maximum(mass, 1e-30)
            tl.store(out + (rows * HEADS + heads) * DIM + columns, mixed * factor[:, None], mask=inside)
