"""Kernels that give a program to each row. An `index` holds its live count, then its entries."""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.numbers import activate as gated_activation
from specserve_kernels.cuda.device_code.numbers import narrow_fp8
from specserve_kernels.cuda.device_code.overlap import let_next_start, wait_for_inputs


@triton.jit
def embed(
    index, table, groups, output_scales, out,
    WIDTH: tl.constexpr, STRIDE: tl.constexpr, TABLE_ROWS: tl.constexpr, GROUP: tl.constexpr, BLOCK: tl.constexpr,
    FIRST_TOKEN: tl.constexpr, TOKENS: tl.constexpr, SCALE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        asked = tl.load(index + 1 + row).to(tl.int64) - FIRST_TOKEN
        token = tl.minimum(tl.maximum(asked, 0), TOKENS - 1)
        columns = tl.arange(0, BLOCK)
        inside = columns < WIDTH
        values = tl.load(table + token * STRIDE + columns, mask=inside).to(tl.float32)
        if groups is not None:
            pairs = groups + 2 * (columns // GROUP * TABLE_ROWS + token)
            values -= tl.load(pairs, mask=inside).to(tl.float32)
            values *= tl.load(pairs + 1, mask=inside).to(tl.float32)
        if output_scales is not None:
            values *= tl.load(output_scales + token)
        tl.store(out + row * WIDTH + columns, tl.where(asked == token, values * SCALE, 0.0), mask=inside)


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
    STRETCH: tl.constexpr, ADDS: tl.constexpr,
):  # fmt: skip
    """The grid is (rows, stretches of columns). A norm takes one stretch."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        lanes = tl.arange(0, BLOCK)
        own = tl.program_id(1) * STRETCH + lanes
        inside = (lanes < STRETCH) & (own < WIDTH)
        values = tl.load(x + row * WIDTH + own, mask=inside, other=0.0).to(tl.float32)
        if norm is not None:
            values *= tl.rsqrt(tl.sum(values * values) * (1.0 / STRETCH) + EPS)
            values *= tl.load(norm + lanes, mask=inside, other=0.0)
        target = row if rows is None else tl.load(rows + 1 + row).to(tl.int64)
        targets = FIRST_COLUMN + own if columns is None else tl.load(columns + own, mask=inside, other=0)
        if ADDS:
            values += tl.load(out + target * OUT_WIDTH + targets, mask=inside)
        tl.store(out + target * OUT_WIDTH + targets, values, mask=inside)


@triton.jit
def activate(
    index, x, factors, out, scale, first_factor,
    X_WIDTH: tl.constexpr, FACTORS_WIDTH: tl.constexpr, PAIRS: tl.constexpr,
    FUNCTION: tl.constexpr, INPUT_SCALE: tl.constexpr, LIMIT: tl.constexpr,
    FACTOR_OFFSET: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid is (rows, pairs, blocks of columns). WIDTH is that of one pair's result.

    `scale` and `first_factor` differ from layer to layer, so they are no constants.
    """
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        pair, columns = row * PAIRS + tl.program_id(1), tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
        inside = columns < WIDTH
        sources = row + 0 * columns if X_WIDTH == 1 else pair * (X_WIDTH // PAIRS) + columns
        values = tl.load(x + sources, mask=inside, other=0.0).to(tl.float32)
        if LIMIT is not None:
            values = tl.where(values > LIMIT, LIMIT, values)
        values *= INPUT_SCALE
        if FUNCTION == "sigmoid":
            values = tl.sigmoid(values)
        elif FUNCTION == "tanh":
            values = 2 * tl.sigmoid(2 * values) - 1
        elif FUNCTION != "identity":
            values = gated_activation(values, FUNCTION == "gelu")
        values *= scale
        if factors is not None:
            own = factors + pair * (FACTORS_WIDTH // PAIRS) + first_factor
            factor = tl.load(own + columns, mask=inside, other=0.0).to(tl.float32)
            if LIMIT is not None:
                factor = tl.where(factor > LIMIT, LIMIT, tl.where(factor < -LIMIT, -LIMIT, factor))
            values *= factor + FACTOR_OFFSET
        tl.debug_barrier()  # in a small tile several warps read an element that one of them writes
        tl.store(out + pair * WIDTH + columns, values, mask=inside)


@triton.jit
def _copy_entries(
    pages, source, target,
    HEADS: tl.constexpr, STRIDE: tl.constexpr, HEAD_STRIDE: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    heads, columns = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    inside, entries = (heads < HEADS) & (columns < DIM), pages + heads * HEAD_STRIDE + columns
    values = tl.load(entries + source // PAGE * STRIDE + source % PAGE * DIM, mask=inside)
    tl.store(entries + target // PAGE * STRIDE + target % PAGE * DIM, values, mask=inside)


@triton.jit
def copy_slots(
    sources, targets, cache,
    HEADS: tl.constexpr, STRIDE: tl.constexpr, PAGE: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    HEAD: tl.constexpr = PAGE * (KEY_DIM + DIM)
    for pair in range(tl.program_id(0), tl.load(sources), tl.num_programs(0)):
        source, target = tl.load(sources + 1 + pair).to(tl.int64), tl.load(targets + 1 + pair).to(tl.int64)
        _copy_entries(cache, source, target, HEADS, STRIDE, HEAD, PAGE, KEY_DIM, BLOCK_HEADS, BLOCK_DIM)
        _copy_entries(cache + PAGE * KEY_DIM, source, target, HEADS, STRIDE, HEAD, PAGE, DIM, BLOCK_HEADS, BLOCK_DIM)


@triton.jit
def prepare_inputs(
    index, x, norm, order, choices, out, row_scales,
    EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TOP_K: tl.constexpr, INPUTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """What a matmul multiplies: normed, in the weights' order, and narrowed; to FP8 if there are `row_scales`.

    For experts, a row has INPUTS inputs and gives TOP_K, each in the order of the expert that `choices` names.
    """
    let_next_start(OVERLAPS)
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index) * TOP_K:
        columns = tl.arange(0, BLOCK)
        inside, sources = columns < WIDTH, columns
        if order is not None:
            expert = row % TOP_K if choices is None else tl.load(choices + row)
            sources = tl.load(order + expert * WIDTH + columns, mask=inside, other=0)
        if norm is not None:
            gains = tl.load(norm + sources, mask=inside, other=0.0)
        wait_for_inputs(OVERLAPS)
        values = tl.load(x + row // (TOP_K // INPUTS) * WIDTH + sources, mask=inside, other=0.0).to(tl.float32)
        if norm is not None:
            values *= tl.rsqrt(tl.sum(values * values) * (1.0 / WIDTH) + EPS)
            values *= gains
        if row_scales is not None:
            scale = tl.maximum(tl.max(tl.abs(values)), 1e-30) * (1.0 / 448)
            tl.store(row_scales + row, scale)
            values = narrow_fp8(values * tl.div_rn(1.0, scale), 3)
        tl.store(out + row * WIDTH + columns, values, mask=inside)
    elif row == 0:
        wait_for_inputs(OVERLAPS)
