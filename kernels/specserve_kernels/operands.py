"""Checks of an op's operands. A kernel takes addresses, and would read past a buffer of the wrong shape."""

import torch

from specserve_kernels.buffers import Activations, Index
from specserve_kernels.lora_ops import LoraWeight
from specserve_kernels.ops import CacheSpec, ExpertWeights, Norm, Rope, Routes, Routing


def expect(what: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(f"{what} is {actual}, expected {expected}")


def expect_rows(rows: Activations, width: int, index: Index) -> None:
    expect("the width of a buffer", rows.width, width)
    if rows.index is not index:
        raise ValueError("the buffers of one op must follow the same index")


def expect_floats(what: str, tensor: torch.Tensor, width: int, device: torch.device) -> None:
    expect(
        f"the width, type, density and device of {what}",
        (tensor.shape[-1], tensor.dtype, tensor.is_contiguous(), tensor.device),
        (width, torch.float32, True, device),
    )


def expect_routing(routing: Routing, routes: Routes, device: torch.device) -> None:
    size, rest = divmod(routes.experts, routing.groups)
    fits = routing.top_groups <= routing.groups and routes.top_k <= size * routing.top_groups
    if rest or not fits or routing.summed_per_group not in (1, min(2, size)):
        raise ValueError(f"cannot take {routes.top_k} of {routes.experts} experts by {routing}")
    if routing.rank_bias is not None:
        expect("whether biased experts are ranked by a sigmoid", routing.is_sigmoid, True)
        expect_floats("the experts' bias", routing.rank_bias, routes.experts, device)
    if routing.expert_scales is not None:
        expect_floats("the experts' scales", routing.expert_scales, routes.experts, device)


def expect_stretches(norm: Norm, x: Activations) -> int:
    """Returns the width of the stretches of `x` that the norm takes."""
    width = len(norm.weight)
    expect_floats("a norm", norm.weight, x.width if x.width % width else width, x.data.device)
    return width


def expect_place(
    x: Activations, out: Activations, columns: int | torch.Tensor, rows: Index | None, accumulate: bool
) -> None:
    if rows is None:
        expect_rows(out, out.width, x.index)
    if isinstance(columns, torch.Tensor):
        expect("the shape and type of the columns", (columns.shape, columns.dtype), ((x.width,), torch.int32))
        expect("accumulating into listed columns", accumulate, False)
    elif not 0 <= columns <= out.width - x.width:
        raise ValueError(f"{x.width} columns from column {columns} on do not fit in {out.width}")


def expect_pairs(
    x: Activations, weights: ExpertWeights, routes: Routes | None, out: Activations, norm: Norm | None
) -> int:
    """Returns the pairs of a row."""
    top_k = routes.top_k if routes else weights.count
    expect("the number of experts", routes.experts if routes else top_k, weights.count)
    expect_rows(x, weights.inputs * (1 if x.width == weights.inputs else top_k), routes.index if routes else x.index)
    expect_rows(out, weights.outputs * top_k, x.index)
    if norm:
        expect_floats("a norm", norm.weight, weights.inputs, x.data.device)
    return top_k


def expect_lora(x: Activations, weight: LoraWeight, routes: Routes, out: Activations, norm: Norm | None) -> None:
    expect("the choices of a row, and their range", (routes.top_k, routes.experts), (1, 1 + len(weight.ranks)))
    expect_rows(x, weight.inputs, routes.index)
    expect_rows(out, sum(weight.widths), routes.index)
    if norm:
        expect_floats("a norm", norm.weight, weight.inputs, x.data.device)


def expect_scatter(x: Activations, routes: Routes, columns: torch.Tensor, out: Activations) -> None:
    expect(
        "the experts, type and density of the columns",
        (len(columns), columns.dtype, columns.is_contiguous()),
        (routes.experts, torch.int32, True),
    )
    expect_rows(x, routes.top_k * columns.shape[1], routes.index)
    expect_rows(out, out.width, routes.index)


def expect_activate(
    x: Activations, out: Activations, factors: Activations | None, first_factor: int, pairs: int
) -> None:
    run = out.width // pairs
    needs = [(out, run), *([] if x.width == 1 else [(x, run)]), *([(factors, first_factor + run)] if factors else [])]
    expect_rows(x, x.width, out.index)
    for operand, columns in needs:
        expect_rows(operand, operand.width, out.index)
        if operand.width % pairs or not 0 < run <= columns <= operand.width // pairs:
            raise ValueError(f"a row of {operand.width} does not hold {pairs} runs of {columns} columns")


def expect_rope(rope: Rope, spec: CacheSpec, device: torch.device) -> None:
    expect_floats("the rope table", rope.table, 2 * rope.angles, device)
    if rope.query_scales is not None:
        expect_floats("the queries' scales", rope.query_scales, len(rope.query_scales), device)
        if len(rope.query_scales) * rope.scale_period < len(rope.table):
            raise ValueError("the queries' scales end before the rope table")
    if not rope.angles <= rope.distance <= spec.key_dim // 2:
        raise ValueError(
            f"the rope table's {rope.angles} angles, {rope.distance} apart, exceed a key of {spec.key_dim}"
        )


def expect_gather(x: Activations, out: Activations, pairs: int, ranks: int) -> None:
    expect_rows(out, out.width, x.index)
    if x.width % pairs or out.width % pairs or out.width > ranks * x.width:
        raise ValueError(f"{ranks} shards of {x.width} columns in {pairs} pairs do not fill {out.width} columns")


def expect_totals(totals: torch.Tensor, spec: CacheSpec) -> None:
    expect(
        "the heads, type and density of the totals",
        (len(totals), totals.dtype, totals.is_contiguous()),
        (spec.heads, torch.int64, True),
    )


def expect_logits(logits: Activations, vocab: int) -> None:
    if logits.width < vocab or logits.data.dtype != torch.float32:
        raise ValueError(f"logits must be FP32 and have at least {vocab} columns, got {logits.width}")
