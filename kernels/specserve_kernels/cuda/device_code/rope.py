"""Per-head norms, the rotary embedding and the write to the KV cache."""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.numbers import narrow_fp8, widen_fp8
from specserve_kernels.cuda.device_code.overlap import let_next_start, wait_for_inputs


@triton.jit
def _cache_entry(x, scale, LIMIT: tl.constexpr, MANTISSA: tl.constexpr):
    """Always finite: attention multiplies a later row's value by a weight of 0, and must get 0."""
    x = tl.minimum(tl.maximum(tl.where(x == x, tl.div_rn(x, scale), 0.0), -LIMIT), LIMIT)
    if MANTISSA:
        x = narrow_fp8(x, MANTISSA)
    return x


@triton.jit
def _rotate(heads, inside, cos, sin, norm, columns, lows, highs, EPS: tl.constexpr, HALF: tl.constexpr):
    low = tl.load(heads + lows, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(heads + highs, mask=inside, other=0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, axis=1, keep_dims=True) * (0.5 / HALF) + EPS)
        low *= factor * tl.load(norm + lows, mask=columns < HALF, other=0.0)
        high *= factor * tl.load(norm + highs, mask=columns < HALF, other=0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def _pairs(table, position, columns, ANGLES: tl.constexpr, DISTANCE: tl.constexpr, HALF: tl.constexpr):
    """A head is HALF pairs of dimensions. Those that are not rotated are paired too, and turn by 0."""
    lows, highs = columns, HALF + columns
    if DISTANCE < HALF:
        lows = tl.where(columns < DISTANCE, columns, DISTANCE + columns)
        highs = tl.where(columns < DISTANCE, DISTANCE + columns, highs)
    angles = table + position.to(tl.int64) * (2 * ANGLES) + columns
    return lows, highs, tl.load(angles, columns < ANGLES, 1.0), tl.load(angles + ANGLES, columns < ANGLES, 0.0)


@triton.jit
def _rotate_queries(
    queries, inside, cos, sin, norm, scales, position, columns, lows, highs,
    EPS: tl.constexpr, HALF: tl.constexpr, SCALE_PERIOD: tl.constexpr,
):  # fmt: skip
    """In place. Returns them in FP32."""
    low, high = _rotate(queries, inside, cos, sin, norm, columns, lows, highs, EPS, HALF)
    if scales is not None:
        factor = tl.load(scales + position // SCALE_PERIOD)
        low, high = low * factor, high * factor
    tl.debug_barrier()  # in a small tile several warps read an element that one of them writes
    tl.store(queries + lows, low, mask=inside)
    tl.store(queries + highs, high, mask=inside)
    return low, high


@triton.jit
def _load_values(heads, inside, norm, dims, EPS: tl.constexpr, DIM: tl.constexpr):
    values = tl.load(heads + dims, inside, 0.0).to(tl.float32)
    if norm is not None:
        values *= tl.rsqrt(tl.sum(values * values, axis=1, keep_dims=True) * (1.0 / DIM) + EPS)
        values *= tl.load(norm + dims, mask=dims < DIM, other=0.0)
    return values


@triton.jit
def rope_and_cache(
    index, positions, slots, qkv, table, query_scales, query_norm, key_norm, value_norm, cache, scales,
    EPS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ROPE_DIM: tl.constexpr,
    ANGLES: tl.constexpr, DISTANCE: tl.constexpr, PAGE: tl.constexpr, LIMIT: tl.constexpr, MANTISSA: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KV_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, BLOCK_DIM: tl.constexpr,
    ROW_KV_HEADS: tl.constexpr, STRIDE: tl.constexpr, SCALE_PERIOD: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """For each block and KV head, the cache has PAGE keys, then PAGE values. Blocks lie STRIDE apart."""
    KEY_DIM: tl.constexpr = ROPE_DIM if ROPE_DIM else DIM
    HALF: tl.constexpr = KEY_DIM // 2
    QUERIES: tl.constexpr = HEADS * (ROPE_DIM + DIM)
    let_next_start(OVERLAPS)
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        columns, position = tl.arange(0, BLOCK_HALF)[None, :], tl.load(positions + row)
        lows, highs, cos, sin = _pairs(table, position, columns, ANGLES, DISTANCE, HALF)
        own = qkv + row * (QUERIES + ROW_KV_HEADS * (KEY_DIM + DIM))
        heads, slot = tl.arange(0, BLOCK_KV_HEADS)[:, None], tl.load(slots + row).to(tl.int64)
        key_scale = tl.load(scales + heads, mask=heads < KV_HEADS, other=1.0)
        value_scale = tl.load(scales + KV_HEADS + heads, mask=heads < KV_HEADS, other=1.0)
        wait_for_inputs(OVERLAPS)
        if tl.program_id(1) == 0:
            query_heads = tl.arange(0, BLOCK_HEADS)[:, None]
            queries, is_query = own + query_heads * (ROPE_DIM + DIM), (query_heads < HEADS) & (columns < HALF)
            _rotate_queries(
                queries, is_query, cos, sin, query_norm, query_scales, position, columns, lows, highs,
                EPS, HALF, SCALE_PERIOD,
            )  # fmt: skip
        else:
            inside, dims = (heads < KV_HEADS) & (columns < HALF), tl.arange(0, BLOCK_DIM)[None, :]
            is_value = (heads < KV_HEADS) & (dims < DIM)
            values = _load_values(
                own + QUERIES + KV_HEADS * KEY_DIM + heads * DIM, is_value, value_norm, dims, EPS, DIM
            )
            pages = cache + slot // PAGE * STRIDE + heads * (PAGE * (KEY_DIM + DIM))
            keys, stored_keys = own + QUERIES + heads * KEY_DIM, pages + slot % PAGE * KEY_DIM
            low, high = _rotate(keys, inside, cos, sin, key_norm, columns, lows, highs, EPS, HALF)
            tl.store(stored_keys + lows, _cache_entry(low, key_scale, LIMIT, MANTISSA), mask=inside)
            tl.store(stored_keys + highs, _cache_entry(high, key_scale, LIMIT, MANTISSA), mask=inside)
            entries = _cache_entry(values, value_scale, LIMIT, MANTISSA)
            tl.store(pages + PAGE * KEY_DIM + slot % PAGE * DIM + dims, entries, mask=is_value)
    elif row == 0:
        wait_for_inputs(OVERLAPS)


@triton.jit
def _neighbours(x, MANTISSA: tl.constexpr):
    """The error of the nearest FP8 value, that value, and the step from it to the one on the other side of `x`."""
    codes = narrow_fp8(x, MANTISSA)
    nearest = widen_fp8(codes, MANTISSA, False, tl.float32)
    away = (tl.abs(x) > tl.abs(nearest)).to(tl.int32) - (tl.abs(x) < tl.abs(nearest)).to(tl.int32)
    farther = widen_fp8((codes.to(tl.int32) + away).to(tl.uint8), MANTISSA, False, tl.float32)
    return nearest - x, nearest, farther - nearest


@triton.jit
def _round_key(key, queries, DIM: tl.constexpr, MANTISSA: tl.constexpr, MOVES: tl.constexpr):
    """`reference.key_rounding` states the rule. `key` is [1, width] and `queries` [group, width], padded with zeros."""
    errors, rounded, steps = _neighbours(key, MANTISSA)
    squares = tl.sum(queries * queries, axis=0, keep_dims=True)
    own_costs = steps * (steps * squares + tl.sum(squares) * (1.0 / DIM) * (2 * errors + steps))
    places = tl.arange(0, key.shape[1])[None, :]
    for _ in tl.static_range(MOVES):
        scores = tl.sum(queries * (rounded - key), axis=1, keep_dims=True)
        costs = 2 * steps * tl.sum(queries * scores, axis=0, keep_dims=True) + own_costs
        costs = tl.where(costs < 0, costs, 0.0)  # also for NaN
        moves = (places == tl.argmin(costs, axis=1, keep_dims=True)) & (costs < 0)
        rounded = tl.where(moves, rounded + steps, rounded)
        steps, own_costs = tl.where(moves, 0.0, steps), tl.where(moves, 0.0, own_costs)
    return narrow_fp8(rounded, MANTISSA)


@triton.jit
def rope_and_cache_fp8(
    index, positions, slots, qkv, table, query_scales, query_norm, key_norm, value_norm, cache, scales,
    EPS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, ANGLES: tl.constexpr,
    DISTANCE: tl.constexpr, PAGE: tl.constexpr, LIMIT: tl.constexpr, MANTISSA: tl.constexpr, MOVES: tl.constexpr,
    BLOCK_GROUP: tl.constexpr, BLOCK_HALF: tl.constexpr, BLOCK_DIM: tl.constexpr, STRIDE: tl.constexpr,
    SCALE_PERIOD: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """Like `rope_and_cache`, with a program for each KV head of a row, since a key's rounding needs its queries."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HALF: tl.constexpr = DIM // 2
    let_next_start(OVERLAPS)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row < tl.load(index):
        columns, dims = tl.arange(0, BLOCK_HALF)[None, :], tl.arange(0, BLOCK_DIM)[None, :]
        position, slot = tl.load(positions + row), tl.load(slots + row).to(tl.int64)
        lows, highs, cos, sin = _pairs(table, position, columns, ANGLES, DISTANCE, HALF)
        own = qkv + row * ((HEADS + 2 * KV_HEADS) * DIM)
        key_scale, value_scale = tl.load(scales + head), tl.load(scales + KV_HEADS + head)
        wait_for_inputs(OVERLAPS)

        members = tl.arange(0, BLOCK_GROUP)[:, None]
        queries, is_query = own + (head * GROUP + members) * DIM, (members < GROUP) & (columns < HALF)
        query_low, query_high = _rotate_queries(
            queries, is_query, cos, sin, query_norm, query_scales, position, columns, lows, highs,
            EPS, HALF, SCALE_PERIOD,
        )  # fmt: skip
        low, high = _rotate(
            own + (HEADS + head) * DIM, columns < HALF, cos, sin, key_norm, columns, lows, highs, EPS, HALF
        )
        key = _cache_entry(tl.interleave(low, high), key_scale, LIMIT, 0)
        codes = _round_key(key, tl.interleave(query_low, query_high), DIM, MANTISSA, MOVES)
        entry = cache + slot // PAGE * STRIDE + head * (2 * PAGE * DIM) + slot % PAGE * DIM
        tl.store(entry + tl.interleave(lows, highs), codes, mask=tl.interleave(columns, columns) < HALF)

        values = _load_values(own + (HEADS + KV_HEADS + head) * DIM, dims < DIM, value_norm, dims, EPS, DIM)
        tl.store(entry + PAGE * DIM + dims, _cache_entry(values, value_scale, LIMIT, MANTISSA), mask=dims < DIM)
    elif row == 0:
        wait_for_inputs(OVERLAPS)
