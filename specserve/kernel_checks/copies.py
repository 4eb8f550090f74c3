"""Checks of the ops that move activations: `select`, and `place` in each of its forms."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from specserve.kernel_checks.harness import FP32_TOLERANCE, Check, Harness, seeded
from specserve.kernel_checks.rows import Launch, RowOp, check_rows, random_rows
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.checking import DISTINCT_TOKENS, token_sources
from specserve_kernels.ops import Backend, Norm

_SPARE_COLUMNS = 16


def copy_checks(width: int) -> list[Check]:
    return [
        Check(f"select: {width} wide", partial(_check_select, width)),
        Check(f"place: {width} wide", partial(_check_place, width)),
    ]


def _check_select(width: int, harness: Harness) -> float:
    def prepare(backend: Backend, index: Index) -> Launch:
        return lambda ops, inputs, out: ops.select(inputs[0], index, out)

    rows = torch.randperm(DISTINCT_TOKENS, generator=seeded())[token_sources(harness.max_num_tokens)]
    op = RowOp(prepare, [random_rows(width, torch.float32)], width, torch.float32, FP32_TOLERANCE, listed=rows)
    return check_rows(harness, op, harness.max_num_tokens)


def _check_place(width: int, harness: Harness) -> float:
    def prepare(backend: Backend, index: Index) -> Launch:
        norm = Norm((torch.rand(width, generator=seeded()) + 0.5).to(backend.device), 1e-6)
        narrow_norm = Norm(norm.weight[: width // math.gcd(width, 4)], norm.eps)
        columns = torch.randperm(width + _SPARE_COLUMNS, generator=seeded())[:width].int().to(backend.device)
        scattered, gathered = (backend.activations(index, width) for _ in range(2))

        def launch(ops: Backend, inputs: Sequence[Activations], out: Activations) -> None:
            ops.place(inputs[0], scattered, rows=index)
            ops.select(scattered, index, gathered)
            ops.place(gathered, out, columns)
            ops.place(gathered, out, _SPARE_COLUMNS, norm=norm, accumulate=True)
            ops.place(gathered, out, norm=narrow_norm, accumulate=True)

        return launch

    backwards, inputs = torch.arange(harness.max_num_tokens).flip(0), [random_rows(width, torch.float32)]
    op = RowOp(prepare, inputs, width + _SPARE_COLUMNS, torch.float32, FP32_TOLERANCE, listed=backwards)
    return check_rows(harness, op, harness.max_num_tokens)
