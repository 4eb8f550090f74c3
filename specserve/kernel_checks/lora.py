"""The check of the products with LoRA adapters."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from specserve.kernel_checks.harness import Check, Harness, seeded
from specserve.kernel_checks.rows import Launch, RowOp, check_rows, random_rows
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.checking import type_name
from specserve_kernels.lora_ops import LowRank
from specserve_kernels.ops import Backend, Norm

_SLOTS = 3


class LoraShape(NamedTuple):
    inputs: int
    widths: tuple[int, ...]
    max_rank: int
    dtype: torch.dtype


def lora_check(shape: LoraShape) -> Check:
    name = f"LoRA: {shape.inputs} to {list(shape.widths)}, rank {shape.max_rank}, {type_name(shape.dtype)}"
    return Check(name, partial(_check, shape))


def _random_adapter(shape: LoraShape, slot: int) -> list[LowRank | None]:
    """The first has the highest rank. The others have odd ones, and the last leaves out a part."""
    generator, rank = seeded(slot), shape.max_rank if slot == 1 else shape.max_rank // slot | 1
    parts: list[LowRank | None] = [
        LowRank(
            torch.randn(rank, shape.inputs, generator=generator) * shape.inputs**-0.5,
            torch.randn(width, rank, generator=generator) * rank**-0.5,
        )
        for width in shape.widths
    ]
    return [None, *parts[1:]] if slot == _SLOTS else parts


def _check(shape: LoraShape, harness: Harness) -> float:
    def prepare(backend: Backend, index: Index) -> Launch:
        routes = backend.routes(index, 1 + _SLOTS, 1)
        norm = Norm(torch.rand(shape.inputs, generator=seeded()).to(backend.device) + 0.5, 1e-6)
        weight = backend.lora_ops.weight(shape.inputs, shape.widths, _SLOTS, shape.max_rank, shape.dtype)
        for slot in range(1, 1 + _SLOTS):
            weight.store(slot, _random_adapter(shape, slot))

        def launch(ops: Backend, inputs: Sequence[Activations], out: Activations) -> None:
            ops.route(inputs[1], routes, True, 1.0)  # which gives each token a slot at random
            ops.lora_ops.add(inputs[0], weight, routes, out, norm)

        return launch

    inputs = [random_rows(shape.inputs, torch.float32), random_rows(1 + _SLOTS, torch.float32, seed=3)]
    op = RowOp(prepare, inputs, sum(shape.widths), torch.float32, harness.tolerance(shape.dtype))
    return check_rows(harness, op, harness.max_num_tokens)
