"""LoRA: each row's slot, and the two products with its adapter.

`lists` has a count and then the rows for each slot, from that of no adapter on. Every tile has ROWS rows, whatever the
batch. The first product is split along its inputs, and the second adds the splits up in their order.
"""

import triton
import triton.language as tl

from specserve_kernels import lora_ops
from specserve_kernels.cuda.device_code.records import BATCH, SPAN

PANEL = tl.constexpr(lora_ops.PANEL)
ROWS = tl.constexpr(16)


@triton.jit
def _fill(slots, first, count, slot, BLOCK: tl.constexpr):
    for start in range(0, count, BLOCK):
        places = start + tl.arange(0, BLOCK)
        tl.store(slots + first + places, slot, mask=places < count)


@triton.jit
def assign_lora(header, spans, request_slots, token_slots, output_slots, BLOCK: tl.constexpr):
    for number in range(tl.program_id(0), tl.load(header + BATCH.num_spans), tl.num_programs(0)):
        span = spans + number * SPAN.words
        slot, nodes = tl.load(request_slots + tl.load(span + SPAN.request)), tl.load(span + SPAN.num_nodes)
        _fill(token_slots, tl.load(span + SPAN.first_token), tl.load(span + SPAN.num_known) + nodes, slot, BLOCK)
        _fill(output_slots, tl.load(span + SPAN.first_output), tl.load(span + SPAN.num_outputs) + nodes, slot, BLOCK)


@triton.jit
def _listed_rows(own, first):
    places = first + tl.arange(0, ROWS)
    is_live = places < tl.load(own)
    return tl.load(own + 1 + places, mask=is_live, other=0).to(tl.int64)[:, None], is_live[:, None]


@triton.jit
def lora_down(
    lists, x, down, ranks, low,
    LIST: tl.constexpr, K: tl.constexpr, PARTS: tl.constexpr, MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr, SPLIT_K: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The grid is (programs that share the rows, splits of all parts' panels, slots).

    `low` is [rows, SPLITS, PARTS * MAX_RANK].
    """
    slot, split, column = tl.program_id(2), tl.program_id(1) % SPLITS, tl.program_id(1) // SPLITS * PANEL
    own, lanes = lists + (1 + slot) * LIST, tl.arange(0, PANEL)[None, :]
    if column % MAX_RANK < tl.load(ranks + slot * PARTS + column // MAX_RANK):
        panel = down + (slot.to(tl.int64) * (PARTS * MAX_RANK) + column) * K
        for first in range(tl.program_id(0) * ROWS, tl.load(own), tl.num_programs(0) * ROWS):
            rows, is_live = _listed_rows(own, first)
            total = tl.zeros((ROWS, PANEL), tl.float32)
            for start in range(0, SPLIT_K, BLOCK_K):
                k = split * SPLIT_K + start + tl.arange(0, BLOCK_K)
                inputs = tl.load(x + rows * K + k[None, :], mask=is_live & (k[None, :] < K), other=0.0)
                weights = tl.load(panel + k[:, None] * PANEL + lanes, mask=k[:, None] < K, other=0.0)
                total = tl.dot(inputs, weights, total, input_precision="ieee")
            tl.store(low + (rows * SPLITS + split) * (PARTS * MAX_RANK) + column + lanes, total, mask=is_live)


@triton.jit
def lora_up(
    lists, low, up, ranks, starts, out,
    LIST: tl.constexpr, WIDTH: tl.constexpr, PARTS: tl.constexpr, PANELS: tl.constexpr, MAX_RANK: tl.constexpr,
    SPLITS: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """The grid is (programs that share the rows, blocks of the widest part for each part, slots)."""
    slot, part, first_column = tl.program_id(2), tl.program_id(1) % PARTS, tl.program_id(1) // PARTS * BLOCK_N
    own, start, rank = lists + (1 + slot) * LIST, tl.load(starts + part), tl.load(ranks + slot * PARTS + part)
    width = tl.load(starts + part + 1) - start
    if (rank > 0) & (first_column < width):
        columns, lanes = first_column + tl.arange(0, BLOCK_N)[None, :], tl.arange(0, PANEL)
        panels = slot.to(tl.int64) * PANELS + tl.load(starts + PARTS + 1 + part) + columns // PANEL
        own_up = up + panels * (MAX_RANK * PANEL) + columns % PANEL
        for first in range(tl.program_id(0) * ROWS, tl.load(own), tl.num_programs(0) * ROWS):
            rows, is_live = _listed_rows(own, first)
            total = tl.zeros((ROWS, BLOCK_N), tl.float32)
            for k in range(0, rank, PANEL):
                own_low = low + rows * (SPLITS * PARTS * MAX_RANK) + part * MAX_RANK + k + lanes[None, :]
                inputs = tl.zeros((ROWS, PANEL), tl.float32)
                for split in tl.static_range(SPLITS):
                    inputs += tl.load(own_low + split * (PARTS * MAX_RANK), mask=is_live, other=0.0)
                weights = tl.load(own_up + (k + lanes[:, None]) * PANEL, mask=columns < width, other=0.0)
                total = tl.dot(inputs.to(weights.dtype), weights, total, input_precision="ieee")
            targets, inside = out + rows * WIDTH + start + columns, is_live & (columns < width)
            total += tl.load(targets, mask=inside).to(tl.float32)
            tl.store(targets, total, mask=inside)
