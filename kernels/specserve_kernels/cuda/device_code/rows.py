"""Kernels that give a program to each row. An `index` holds its live count, then its entries."""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.numbers import kept, narrow_fp8


@triton.jit
def embed(
    index, choices, table, scales, offsets, output_scales, out,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TABLE_ROWS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        token = kept(tl.load(index + 1 + row), choices).to(tl.int64)
        columns = tl.arange(0, BLOCK)
        inside = columns < WIDTH
        values = tl.load(table + token * STRIDE + columns, mask=inside).to(tl.float32)
        if offsets is not None:
            values -= tl.load(offsets + columns // GROUP * TABLE_ROWS + token, mask=inside).to(tl.float32)
        if scales is not None:
            values *= tl.load(scales + columns // GROUP * TABLE_ROWS + token, mask=inside).to(tl.float32)
        if output_scales is not None:
            values *= tl.load(output_scales + token)
        tl.store(out + row * WIDTH + columns, values, mask=inside)


@triton.jit
def select(index, x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        columns = tl.arange(0, BLOCK)
        source = tl.load(index + 1 + row).to(tl.int64)
        values = tl.load(x + source * WIDTH + columns, mask=columns < WIDTH)
        tl.store(out + row * WIDTH + columns, values, mask=columns < WIDTH)


@triton.jit
def place(
    index, x, norm, rows, columns, out,
    EPS: tl.constexpr, WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr, FIRST_COLUMN: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid is (rows, blocks of columns). With a norm, one block holds the row."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        own = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        inside = own < WIDTH
        values = tl.load(x + row * WIDTH + own, mask=inside, other=0.0).to(tl.float32)
        if norm is not None:
            values *= tl.rsqrt(tl.sum(values * values) * (1.0 / WIDTH) + EPS)
            values *= tl.load(norm + own, mask=inside, other=0.0)
        target = row if rows is None else tl.load(rows + 1 + row).to(tl.int64)
        targets = FIRST_COLUMN + own if columns is None else tl.load(columns + own, mask=inside, other=0)
        tl.store(out + target * OUT_WIDTH + targets, values, mask=inside)


@triton.jit
def copy_slots(
    sources, targets, cache,
    PAGES: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, BLOCK_PAGES: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    """A block has PAGES pages: the keys and the values of each head."""
    pages, columns = tl.arange(0, BLOCK_PAGES)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    inside, entries = (pages < PAGES) & (columns < DIM), cache + pages * (PAGE * DIM) + columns
    for pair in range(tl.program_id(0), tl.load(sources), tl.num_programs(0)):
        source, target = tl.load(sources + 1 + pair).to(tl.int64), tl.load(targets + 1 + pair).to(tl.int64)
        values = tl.load(entries + (source // PAGE * (PAGES * PAGE) + source % PAGE) * DIM, mask=inside)
        tl.store(entries + (target // PAGE * (PAGES * PAGE) + target % PAGE) * DIM, values, mask=inside)


@triton.jit
def prepare_inputs(index, x, norm, order, out, row_scales, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """What a matmul multiplies: normed, in the weights' order, and narrowed; to FP8 if there are `row_scales`."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        columns = tl.arange(0, BLOCK)
        inside = columns < WIDTH
        sources = columns if order is None else tl.load(order + columns, mask=inside, other=0)
        values = tl.load(x + row * WIDTH + sources, mask=inside, other=0.0).to(tl.float32)
        if norm is not None:
            values *= tl.rsqrt(tl.sum(values * values) * (1.0 / WIDTH) + EPS)
            values *= tl.load(norm + sources, mask=inside, other=0.0)
        if row_scales is not None:
            scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) * (1.0 / 448)
            tl.store(row_scales + row, scale)
            values = narrow_fp8(values * tl.div_rn(1.0, scale), 3)
        tl.store(out + row * WIDTH + columns, values, mask=inside)


@triton.jit
def _cache_entry(x, scale, LIMIT: tl.constexpr, MANTISSA: tl.constexpr):
    """Always finite: attention multiplies a later row's value by a weight of 0, and must get 0."""
    x = tl.minimum(tl.maximum(tl.where(x == x, tl.div_rn(x, scale), 0.0), -LIMIT), LIMIT)
    if MANTISSA:
        x = narrow_fp8(x, MANTISSA)
    return x


@triton.jit
def _rotate(heads, inside, cos, sin, norm, columns, EPS: tl.constexpr, HALF: tl.constexpr):
    low = tl.load(heads + columns, mask=inside, other=0.0).to(tl.float32)
    high = tl.load(heads + HALF + columns, mask=inside, other=0.0).to(tl.float32)
    if norm is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, axis=1, keep_dims=True) * (0.5 / HALF) + EPS)
        low *= factor * tl.load(norm + columns, mask=columns < HALF, other=0.0)
        high *= factor * tl.load(norm + HALF + columns, mask=columns < HALF, other=0.0)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit
def rope_and_cache(
    index, places, qkv, table, query_norm, key_norm, cache, scales,
    EPS: tl.constexpr, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr, PAGE: tl.constexpr,
    LIMIT: tl.constexpr, MANTISSA: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KV_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    """`places` is [rows, (position, slot)]. The cache is [blocks, KV heads, (keys, values), PAGE, head_dim]."""
    DIM: tl.constexpr = 2 * HALF
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        columns = tl.arange(0, BLOCK_HALF)[None, :]
        angles = table + tl.load(places + 2 * row).to(tl.int64) * DIM + columns
        cos, sin = tl.load(angles, mask=columns < HALF), tl.load(angles + HALF, mask=columns < HALF)
        own = qkv + row * (HEADS + 2 * KV_HEADS) * DIM
        if tl.program_id(1) == 0:
            query_heads = tl.arange(0, BLOCK_HEADS)[:, None]
            queries, is_query = own + query_heads * DIM, (query_heads < HEADS) & (columns < HALF)
            query_low, query_high = _rotate(queries, is_query, cos, sin, query_norm, columns, EPS, HALF)
            tl.debug_barrier()  # in a small tile several warps read an element that one of them writes
            tl.store(queries + columns, query_low, mask=is_query)
            tl.store(queries + HALF + columns, query_high, mask=is_query)
        else:
            heads = tl.arange(0, BLOCK_KV_HEADS)[:, None]
            inside = (heads < KV_HEADS) & (columns < HALF)
            slot = tl.load(places + 2 * row + 1).to(tl.int64)
            entries = cache + ((slot // PAGE * KV_HEADS + heads) * 2 * PAGE + slot % PAGE) * DIM + columns
            low, high = _rotate(own + (HEADS + heads) * DIM, inside, cos, sin, key_norm, columns, EPS, HALF)
            scale = tl.load(scales + heads, mask=heads < KV_HEADS, other=1.0)
            tl.store(entries, _cache_entry(low, scale, LIMIT, MANTISSA), mask=inside)
            tl.store(entries + HALF, _cache_entry(high, scale, LIMIT, MANTISSA), mask=inside)
            scale = tl.load(scales + KV_HEADS + heads, mask=heads < KV_HEADS, other=1.0)
            for half in tl.static_range(2):
                values = tl.load(own + (HEADS + KV_HEADS + heads) * DIM + half * HALF + columns, mask=inside)
                values = _cache_entry(values.to(tl.float32), scale, LIMIT, MANTISSA)
                tl.store(entries + PAGE * DIM + half * HALF, values, mask=inside)
