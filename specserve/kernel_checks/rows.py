"""How an op that takes each token by itself is checked.

A step of any size repeats a few distinct tokens. So one small run of the reference tells what each must give, and
every repeat must have the same bits.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from specserve.kernel_checks.harness import Harness, Run, require_close, require_same_bits, seeded
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.checking import DISTINCT_TOKENS, token_sources
from specserve_kernels.ops import Backend
from specserve_kernels.reference.backend import ReferenceBackend

Launch = Callable[[Backend, Sequence[Activations], Activations], None]


@dataclass(frozen=True)
class RowOp:
    prepare: Callable[[Backend, Index], Launch]  # packs what else the op needs
    inputs: Sequence[torch.Tensor]  # each [DISTINCT_TOKENS, width], in the type of its buffer
    out_width: int  # on the reference
    out_dtype: torch.dtype
    tolerance: float
    columns: torch.Tensor | None = None  # for each output, the reference's that it repeats
    # The index's values for each place in a step, if the op reads them; and the reference's, if they are others.
    listed: torch.Tensor | None = None
    reference_listed: torch.Tensor | None = None


def random_rows(width: int, dtype: torch.dtype, seed: int = 1) -> torch.Tensor:
    return torch.randn(DISTINCT_TOKENS, width, generator=seeded(seed)).to(dtype)


def check_rows(harness: Harness, op: RowOp, capacity: int) -> float:
    backend, index = harness.backend, harness.backend.index(capacity)
    sources = token_sources(capacity).to(backend.device)
    columns = torch.arange(op.out_width) if op.columns is None else op.columns
    listed = [0] * capacity if op.listed is None else op.listed.tolist()
    inputs = [backend.activations(index, values.shape[1], values.dtype) for values in op.inputs]
    for buffer, values in zip(inputs, op.inputs, strict=True):
        buffer.data.copy_(values.to(backend.device)[sources])
    out = backend.activations(index, len(columns), op.out_dtype)
    before = random_rows(op.out_width, op.out_dtype, seed=2)
    own_before = before[:, columns].to(out.data)
    launch = op.prepare(backend, index)

    def result(count: int, run: Run, where: str) -> torch.Tensor:
        watched = sources[: count + DISTINCT_TOKENS]
        out.data[: len(watched)] = own_before[watched]
        index.set(listed[:count])
        run()
        spare = out.data[count : len(watched)]
        require_same_bits(spare, own_before[watched[count:]], f"it writes past the last token {where}")
        return out.data[:count]

    launchers = harness.capture(lambda ops: launch(ops, inputs, out), index)
    distinct = result(DISTINCT_TOKENS, launchers.recorded, f"in a step of {DISTINCT_TOKENS} tokens").clone()
    error = require_close(distinct, _by_reference(op, before, capacity)[:, columns], op.tolerance)
    for count, run, where in harness.runs(launchers, capacity):
        require_same_bits(result(count, run, where), distinct[sources[:count]], f"a token's bits change {where}")
    return error


def _by_reference(op: RowOp, before: torch.Tensor, capacity: int) -> torch.Tensor:
    reference = ReferenceBackend()
    index, listed = reference.index(capacity), op.listed if op.reference_listed is None else op.reference_listed
    index.set([0] * DISTINCT_TOKENS if listed is None else listed[:DISTINCT_TOKENS].tolist())
    out = Activations(before.to(torch.float32, copy=True), index)
    op.prepare(reference, index)(reference, [Activations(values.float(), index) for values in op.inputs], out)
    return out.data
