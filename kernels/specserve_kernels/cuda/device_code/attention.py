"""Paged flash attention over the jobs that `layout.list_attention_jobs` lists.

Keys are taken in tiles of KEYS and in segments, both counted from position 0. Each segment is a softmax of
its own, and the segments are folded in order. A key that a row cannot see adds an exact 0, so a row gets the same bits
in any tile of queries, and whether one program or several take its segments.

The queries of a draft tree share the tiles before its first branch. From there on each token takes the tiles by
itself, and gathers its ancestors into their logical places. A mask in place of that would reorder the sum.
"""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.layout import JOB_WORDS, segment_of, segment_start
from specserve_kernels.cuda.device_code.numbers import arrives_last, widen_fp8
from specserve_kernels.cuda.device_code.overlap import let_next_start, prefetch, wait_for_inputs
from specserve_kernels.cuda.device_code.records import SPAN

# Stands for the best of no scores. Minus infinity would make NaN of the difference between two of them.
NO_SCORE = tl.constexpr(-1e30)
# Weights are summed by a dot with ones, of the least width, because the order of `tl.sum` follows the tile.
ONES = tl.constexpr(16)
PARTIALS_AT_ONCE = tl.constexpr(4)
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _tile(
    pages, stored, is_loaded, like,
    PAGE: tl.constexpr, DIM: tl.constexpr, MANTISSA: tl.constexpr, NATIVE_FP8: tl.constexpr,
):  # fmt: skip
    """Keys or values, as wide as the queries `like` and of their type."""
    columns = tl.arange(0, like.shape[1])[None, :]
    inside = is_loaded[:, None] & (columns < DIM)
    entries = tl.load((pages + stored % PAGE * DIM)[:, None] + columns, mask=inside, other=0.0)
    if MANTISSA:
        entries = widen_fp8(entries, MANTISSA, NATIVE_FP8, like.dtype)
        if like.dtype != tl.float32:
            # Operands that the compiler can trace to bytes are summed in another order, and only in small tiles.
            # It does not trace them through a sum, and a sum of one term costs nothing.
            bits = tl.sum(entries.to(tl.int16, bitcast=True)[:, :, None], axis=2, dtype=tl.int16)
            entries = bits.to(like.dtype, bitcast=True)
    return entries.to(like.dtype)


@triton.jit
def _queries(
    qkv, rows, heads, is_live,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROPE_DIM: tl.constexpr, OPERANDS: tl.constexpr,
    BLOCK_DIM: tl.constexpr, BLOCK_ROPE: tl.constexpr,
):  # fmt: skip
    """The part that is as wide as a value, and the part that meets the keys. Only a latent cache has two."""
    WIDTH: tl.constexpr = HEADS * (ROPE_DIM + DIM) + KV_HEADS * (DIM + (ROPE_DIM if ROPE_DIM else DIM))
    own, columns = qkv + rows * WIDTH + heads * (ROPE_DIM + DIM), tl.arange(0, BLOCK_DIM)[None, :]
    wide = tl.load(own + ROPE_DIM + columns, mask=is_live & (columns < DIM), other=0.0).to(OPERANDS)
    if ROPE_DIM:
        dims = tl.arange(0, BLOCK_ROPE)[None, :]
        rotated = tl.load(own + dims, mask=is_live & (dims < ROPE_DIM), other=0.0).to(OPERANDS)
    else:
        rotated = wide
    return wide, rotated


@triton.jit
def _scores(
    queries, rotated, positions, cache, blocks, seen, stored, end_key, sharpness, value_sharpness,
    STRIDE: tl.constexpr, DIM: tl.constexpr, ROPE_DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    IS_CAUSAL: tl.constexpr, MANTISSA: tl.constexpr, NATIVE_FP8: tl.constexpr,
):  # fmt: skip
    """For the keys at `seen`, which lie at `stored`: the scores, in powers of two, and the values."""
    KEY_DIM: tl.constexpr = ROPE_DIM if ROPE_DIM else DIM
    block = tl.load(blocks + stored // PAGE, mask=seen < end_key, other=0).to(tl.int64)
    pages = cache + block * STRIDE + tl.program_id(0) * (PAGE * (KEY_DIM + DIM))
    keys = _tile(pages, stored, seen < end_key, rotated, PAGE, KEY_DIM, MANTISSA, NATIVE_FP8)
    values = _tile(pages + PAGE * KEY_DIM, stored, seen < end_key, queries, PAGE, DIM, MANTISSA, NATIVE_FP8)
    scores = tl.dot(rotated, tl.trans(keys), input_precision="ieee") * sharpness
    if ROPE_DIM:
        scores += tl.dot(queries, tl.trans(values), input_precision="ieee") * value_sharpness
    visible = seen[None, :] <= (positions[:, None] if IS_CAUSAL else end_key - 1)
    if WINDOW:
        visible = visible & (seen[None, :] > positions[:, None] - WINDOW)
    return tl.where(visible, scores, -float("inf")), values


@triton.jit
def _take_tile(best, mass, mixed, scores, values):
    better = tl.maximum(best, tl.max(scores, axis=1))
    weights, fade = tl.exp2(scores - better[:, None]).to(values.dtype), tl.exp2(best - better)[:, None]
    ones = tl.full((values.shape[0], ONES), 1.0, tl.float32).to(values.dtype)
    mass = tl.dot(weights, ones, mass * fade, input_precision="ieee")
    return better, mass, tl.dot(weights, values, mixed * fade, input_precision="ieee")


@triton.jit
def _no_keys(queries):
    """A softmax over nothing: the best score, the sum of the weights, and the weighted values."""
    best = tl.full((queries.shape[0],), NO_SCORE, tl.float32)
    return best, tl.zeros(best.shape, tl.float32), tl.zeros(queries.shape, tl.float32)


@triton.jit
def _fold(best, mass, mixed, next_best, next_mass, next_mixed):
    better = tl.maximum(best, next_best)
    fade, next_fade = tl.exp2(best - better), tl.exp2(next_best - better)
    return better, mass * fade + next_mass * next_fade, mixed * fade[:, None] + next_mixed * next_fade[:, None]


@triton.jit
def _begin_tile(first, first_key, best, mass, mixed, own_best, own_mass, own_mixed, SEGMENT: tl.constexpr):
    """If the tile at `first` starts a segment, the one before is folded in.

    Forgetting that one's best score is enough to empty it, because the rest is then faded by an exact 0.
    """
    if (first == segment_start(segment_of(first, SEGMENT), SEGMENT)) & (first > first_key):
        best, mass, mixed = _fold(best, mass, mixed, own_best, tl.max(own_mass, axis=1), own_mixed)
        own_best = tl.full(best.shape, NO_SCORE, tl.float32)
    return best, mass, mixed, own_best


@triton.jit
def _attend(
    queries, rotated, positions, cache, blocks, first_key, end_key, sharpness, value_sharpness,
    rows, first_row, end_row, end_shared, places, branch_depths, ancestors,
    STRIDE: tl.constexpr, DIM: tl.constexpr, ROPE_DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    IS_CAUSAL: tl.constexpr, MANTISSA: tl.constexpr, NATIVE_FP8: tl.constexpr, KEYS: tl.constexpr,
    SEGMENT: tl.constexpr, MAX_DEPTH: tl.constexpr,
):  # fmt: skip
    """One loop runs through all segments, so that it keeps loading tiles ahead."""
    best, mass, mixed = _no_keys(queries)
    own_best, own_mass, own_mixed = best, tl.zeros((queries.shape[0], ONES), tl.float32), mixed
    for first in range(first_key, tl.minimum(end_key, end_shared), KEYS):
        seen = first + tl.arange(0, KEYS)
        scores, values = _scores(
            queries, rotated, positions, cache, blocks, seen, seen, end_key, sharpness, value_sharpness,
            STRIDE, DIM, ROPE_DIM, PAGE, WINDOW, IS_CAUSAL, MANTISSA, NATIVE_FP8,
        )  # fmt: skip
        # Here no dot is in flight. A branch beside one would make Hopper wait after each of its instructions.
        best, mass, mixed, own_best = _begin_tile(
            first, first_key, best, mass, mixed, own_best, own_mass, own_mixed, SEGMENT
        )
        own_best, own_mass, own_mixed = _take_tile(own_best, own_mass, own_mixed, scores, values)
    if MAX_DEPTH:
        for first in range(tl.maximum(first_key, end_shared), end_key, KEYS):
            seen = first + tl.arange(0, KEYS)
            best, mass, mixed, own_best = _begin_tile(
                first, first_key, best, mass, mixed, own_best, own_mass, own_mixed, SEGMENT
            )
            for row in tl.range(first_row, end_row, num_stages=1):
                place = tl.load(places + row)
                root, own_end = place - tl.load(branch_depths + row), tl.minimum(end_key, place + 1)
                is_gathered = (seen > root) & (seen < own_end)
                stored = root + tl.load(ancestors + row * MAX_DEPTH + seen - root - 1, is_gathered, seen - root)
                scores, values = _scores(
                    queries, rotated, positions, cache, blocks, seen, stored, own_end, sharpness, value_sharpness,
                    STRIDE, DIM, ROPE_DIM, PAGE, WINDOW, IS_CAUSAL, MANTISSA, NATIVE_FP8,
                )  # fmt: skip
                scores = tl.where(rows == row, scores, -float("inf"))
                own_best, own_mass, own_mixed = _take_tile(own_best, own_mass, own_mixed, scores, values)
    return _fold(best, mass, mixed, own_best, tl.max(own_mass, axis=1), own_mixed)


@triton.jit
def _fold_partials(meeting, parts, inside, queries, STRIDE: tl.constexpr):
    """It loads several before it folds them, to wait for the memory less often."""
    QUERIES: tl.constexpr = queries.shape[0]
    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, queries.shape[1])[None, :]
    best, mass, mixed = _no_keys(queries)
    for first in tl.range(0, parts, PARTIALS_AT_ONCE, num_stages=1):
        loaded = ()  # type: tuple[tl.tensor, ...]
        for step in tl.static_range(PARTIALS_AT_ONCE):
            theirs, exists = meeting + (first + step) * STRIDE, first + step < parts
            vectors = theirs + 2 * QUERIES + lanes[:, None] * queries.shape[1] + columns
            loaded += (
                tl.load(theirs + lanes, mask=exists, other=NO_SCORE, cache_modifier=".cg"),
                tl.load(theirs + QUERIES + lanes, mask=exists, other=0.0, cache_modifier=".cg"),
                tl.load(vectors, mask=inside & exists, other=0.0, cache_modifier=".cg"),
            )
        for step in tl.static_range(PARTIALS_AT_ONCE):
            best, mass, mixed = _fold(best, mass, mixed, loaded[3 * step], loaded[3 * step + 1], loaded[3 * step + 2])
    return best, mass, mixed


@triton.jit
def _store_result(out, inside, best, mass, mixed, sinks, value_scale):
    if sinks is not None:
        mass += tl.exp2(tl.load(sinks) * LOG2_E - best)
    tl.store(out, mixed * (value_scale / tl.maximum(mass, 1e-30))[:, None], mask=inside)


@triton.jit
def _prefetch_keys(cache, blocks, first_key, end_key, STRIDE: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr):
    """The first pages of a job. Those that the kernel before still writes to stay coherent, being in the L2 cache."""
    numbers = first_key // PAGE + tl.arange(0, 256)
    is_wanted = numbers * PAGE < tl.minimum(end_key, first_key + 128)
    block = tl.load(blocks + numbers, mask=is_wanted, other=0).to(tl.int64)
    BYTES: tl.constexpr = PAGE * WIDTH * cache.dtype.element_ty.primitive_bitwidth // 8
    if BYTES % 16 == 0:
        prefetch(cache + block * STRIDE + tl.program_id(0) * (PAGE * WIDTH), is_wanted, BYTES)


@triton.jit(do_not_specialize=["max_blocks"])
def attention(
    jobs, block_table, places, branch_depths, ancestors, qkv, cache, scales, sinks, out, partials, counters,
    max_blocks,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr,
    IS_CAUSAL: tl.constexpr, MANTISSA: tl.constexpr, NATIVE_FP8: tl.constexpr, OPERANDS: tl.constexpr,
    KEYS: tl.constexpr, SEGMENT: tl.constexpr, QUERIES: tl.constexpr, BLOCK_DIM: tl.constexpr,
    SCALE: tl.constexpr, ROPE_DIM: tl.constexpr, BLOCK_ROPE: tl.constexpr, MAX_DEPTH: tl.constexpr,
    ROW_KV_HEADS: tl.constexpr, STRIDE: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """The grid is (KV heads, workers). A query is one of the heads of a row that share this KV head.

    With a MAX_DEPTH of 0, no job has a tree.
    """
    let_next_start(OVERLAPS)
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(0)
    lanes, columns = tl.arange(0, QUERIES), tl.arange(0, BLOCK_DIM)[None, :]
    sharpness, value_scale = tl.load(scales + kv_head) * (LOG2_E * SCALE), tl.load(scales + KV_HEADS + kv_head)
    for number in range(tl.program_id(1), tl.load(jobs), tl.num_programs(1)):
        job = jobs + 1 + JOB_WORDS * number
        first_row, blocks = tl.load(job), block_table + tl.load(job + 1).to(tl.int64) * max_blocks
        first_query, end_query, end_key = tl.load(job + 2), tl.load(job + 3), tl.load(job + 4)
        part, parts, first_partial = tl.load(job + 5), tl.load(job + 6), tl.load(job + 7)

        own = first_query + lanes
        rows, heads = (first_row + own // GROUP).to(tl.int64)[:, None], (kv_head * GROUP + own % GROUP)[:, None]
        inside = (own[:, None] < end_query) & (columns < DIM)
        live_rows = first_row + tl.minimum(own, end_query - 1) // GROUP
        positions = tl.load(places + live_rows)
        first_key = segment_start(part, SEGMENT)
        if WINDOW:
            first_key = tl.maximum(tl.maximum(tl.min(positions) - WINDOW + 1, 0) // KEYS * KEYS, first_key)
        if IS_CAUSAL:
            end_key = tl.max(positions) + 1
        if parts > 1:
            end_key = tl.minimum(end_key, segment_start(part + 1, SEGMENT))
        end_shared = end_key
        if MAX_DEPTH:
            depths = tl.load(branch_depths + live_rows)
            end_shared = tl.min(tl.where(depths > 0, (positions + 1 - depths) // KEYS * KEYS, end_key))
        if OVERLAPS and partials is not None and number == tl.program_id(1):
            _prefetch_keys(cache, blocks, first_key, end_key, STRIDE, PAGE, DIM + (ROPE_DIM if ROPE_DIM else DIM))
        wait_for_inputs(OVERLAPS)

        is_live = own[:, None] < end_query
        queries, rotated = _queries(
            qkv, rows, heads, is_live, HEADS, ROW_KV_HEADS, DIM, ROPE_DIM, OPERANDS, BLOCK_DIM, BLOCK_ROPE
        )
        best, mass, mixed = _attend(
            queries, rotated, positions, cache, blocks, first_key, end_key, sharpness, value_scale * (LOG2_E * SCALE),
            rows, first_row + first_query // GROUP, first_row + tl.cdiv(end_query, GROUP), end_shared,
            places, branch_depths, ancestors,
            STRIDE, DIM, ROPE_DIM, PAGE, WINDOW, IS_CAUSAL, MANTISSA, NATIVE_FP8, KEYS, SEGMENT, MAX_DEPTH,
        )  # fmt: skip

        # Each branch stores its own result. Triton 3.6 fails to compile some shapes if the branches yield it.
        own_sinks = None if sinks is None else sinks + kv_head * GROUP + own % GROUP
        own_out = out + (rows * HEADS + heads) * DIM + columns
        if parts == 1:
            _store_result(own_out, inside, best, mass, mixed, own_sinks, value_scale)
        elif partials is not None:
            SIZE: tl.constexpr = QUERIES * (BLOCK_DIM + 2)
            meeting = partials + (first_partial * KV_HEADS + kv_head) * SIZE
            mine = meeting + part * (KV_HEADS * SIZE)
            tl.store(mine + lanes, best)
            tl.store(mine + QUERIES + lanes, mass)
            tl.store(mine + 2 * QUERIES + lanes[:, None] * BLOCK_DIM + columns, mixed, mask=inside)
            if arrives_last(counters + first_partial * KV_HEADS + kv_head, parts):
                all_best, all_mass, all_mixed = _fold_partials(meeting, parts, inside, queries, KV_HEADS * SIZE)
                _store_result(own_out, inside, all_best, all_mass, all_mixed, own_sinks, value_scale)
    if tl.program_id(1) == 0:
        wait_for_inputs(OVERLAPS)


@triton.jit(do_not_specialize=["max_blocks"])
def weigh_keys(
    index, start, spans, block_table, qkv, cache, scales, totals, max_blocks,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROPE_DIM: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, MANTISSA: tl.constexpr, NATIVE_FP8: tl.constexpr, OPERANDS: tl.constexpr,
    SCALE: tl.constexpr, KEYS: tl.constexpr, QUERIES: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_ROPE: tl.constexpr,
    ROW_KV_HEADS: tl.constexpr, STRIDE: tl.constexpr, CAPACITY: tl.constexpr, WHOLE: tl.constexpr,
):  # fmt: skip
    """The grid is (KV heads, tiles of queries), for one span. The first sweep finds each query's total."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    kv_head, first_query, count = tl.program_id(0), tl.program_id(1) * QUERIES, tl.load(index) * GROUP
    if first_query < count:
        own = first_query + tl.arange(0, QUERIES)
        blocks = block_table + tl.load(spans + SPAN.request).to(tl.int64) * max_blocks
        is_live, positions = own[:, None] < count, tl.load(start) + own // GROUP
        end_key = tl.load(start) + (tl.minimum(first_query + QUERIES, count) - 1) // GROUP + 1
        rows, heads = (own // GROUP).to(tl.int64)[:, None], (kv_head * GROUP + own % GROUP)[:, None]
        queries, rotated = _queries(
            qkv, rows, heads, is_live, HEADS, ROW_KV_HEADS, DIM, ROPE_DIM, OPERANDS, BLOCK_DIM, BLOCK_ROPE
        )
        sharpness = tl.load(scales + kv_head) * (LOG2_E * SCALE)
        value_sharpness = tl.load(scales + KV_HEADS + kv_head) * (LOG2_E * SCALE)
        best, mass = tl.full((QUERIES,), NO_SCORE, tl.float32), tl.zeros((QUERIES,), tl.float32)
        for sweep in tl.static_range(2):
            for first in range(0, end_key, KEYS):
                seen = first + tl.arange(0, KEYS)
                scores, _ = _scores(
                    queries, rotated, positions, cache, blocks, seen, seen, end_key, sharpness, value_sharpness,
                    STRIDE, DIM, ROPE_DIM, PAGE, WINDOW, True, MANTISSA, NATIVE_FP8,
                )  # fmt: skip
                if sweep == 0:
                    better = tl.maximum(best, tl.max(scores, axis=1))
                    mass = mass * tl.exp2(best - better) + tl.sum(tl.exp2(scores - better[:, None]), axis=1)
                    best = better
                else:
                    weights = tl.where(is_live, tl.exp2(scores - best[:, None]) * (WHOLE / mass)[:, None], 0.0)
                    sums = tl.sum(weights.to(tl.int64), axis=0)
                    tl.atomic_add(totals + kv_head * CAPACITY + seen, sums, mask=seen < end_key, sem="relaxed")
