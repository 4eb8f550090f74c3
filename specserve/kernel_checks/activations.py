"""Checks of `activate`, in each form that a model uses."""

from functools import partial
from typing import NamedTuple

import torch

from specserve.kernel_checks.harness import Check, Harness
from specserve.kernel_checks.rows import Launch, RowOp, check_rows, random_rows
from specserve_kernels.buffers import Index
from specserve_kernels.checking import type_name
from specserve_kernels.ops import Activation, Backend

_WIDTH = 1100  # more than one block of a GPU's, and no whole number of vectors


class _Form(NamedTuple):
    activation: Activation
    x_width: int = _WIDTH
    factors_width: int = _WIDTH  # or 0 for none
    first_factor: int = 0
    pairs: int = 1


_FORMS = {
    "sigmoid gates": _Form(Activation("sigmoid")),
    "one sigmoid gate": _Form(Activation("sigmoid"), x_width=1),
    "clamped experts": _Form(Activation("silu", 0.6, 1.7, 1.5, 1.0), 2 * _WIDTH, 2 * _WIDTH, _WIDTH // 2, pairs=2),
    "GELU of some factors": _Form(Activation("gelu"), factors_width=3 * _WIDTH, first_factor=_WIDTH),
    "soft cap": _Form(Activation("tanh", 2.0, 0.5), factors_width=0),
    "scalar": _Form(Activation("identity", 0.7), factors_width=0),
}


def activation_checks(dtype: torch.dtype) -> list[Check]:
    return [
        Check(f"activate: {name}, {type_name(dtype)}", partial(_check, form, dtype)) for name, form in _FORMS.items()
    ]


def _check(form: _Form, dtype: torch.dtype, harness: Harness) -> float:
    def prepare(backend: Backend, index: Index) -> Launch:
        return lambda ops, inputs, out: ops.activate(
            inputs[0], form.activation, out, inputs[1] if form.factors_width else None, form.first_factor, form.pairs
        )

    inputs = [random_rows(width, dtype, seed) for seed, width in enumerate((form.x_width, form.factors_width)) if width]
    return check_rows(harness, RowOp(prepare, inputs, _WIDTH, dtype, harness.tolerance(dtype)), harness.max_num_tokens)
