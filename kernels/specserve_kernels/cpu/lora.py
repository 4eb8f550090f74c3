"""Turns each LoRA op into a native call."""

import math
from collections.abc import Callable, Sequence

import torch

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations
from specserve_kernels.cpu import abi, memory
from specserve_kernels.cpu.library import Op
from specserve_kernels.cpu.step_ops import native_batch
from specserve_kernels.lora_ops import LoraOps, LoraWeight
from specserve_kernels.operands import expect_lora
from specserve_kernels.ops import Norm, Routes


class CpuLoraOps(LoraOps):
    def __init__(self, submit: Callable[[Op], None]) -> None:
        self._submit, self._arena = submit, memory.Arena()

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._arena.take(math.prod(shape) * dtype.itemsize).view(dtype).view(*shape)

    def assign(self, batch: Batch, tokens: Routes, outputs: Routes) -> None:
        tables = batch.state.lora_slots, tokens.choices, outputs.choices
        arguments = abi.AssignLoraOp(native_batch(batch), *(table.data_ptr() for table in tables))
        self._submit(Op("assign_lora", arguments, (batch, tokens, outputs)))

    def add(
        self, x: Activations, weight: LoraWeight, routes: Routes, out: Activations, norm: Norm | None = None
    ) -> None:
        expect_lora(x, weight, routes, out, norm)
        arguments = abi.AddLoraOp(
            *(abi.Activations(rows.data.data_ptr(), rows.index.data.data_ptr(), rows.width) for rows in (x, out)),
            abi.Norm(norm.weight.data_ptr(), norm.eps) if norm else abi.Norm(),
            *(table.data_ptr() for table in (routes.choices, weight.down, weight.up, weight.ranks, weight.starts)),
            *(abi.ELEMENT_TYPES[weight.down.dtype], len(weight.widths), weight.max_rank),
        )
        self._submit(Op("add_lora", arguments, (x, weight, routes, out, norm)))
