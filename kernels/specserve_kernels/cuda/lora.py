"""Launches the LoRA kernels. The host never learns which rows have which adapter."""

from collections.abc import Callable, Sequence

import torch
import triton

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.cuda import experts
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import lora as lora_code
from specserve_kernels.cuda.device_code import rows as rows_code
from specserve_kernels.cuda.experts import DeviceRoutes
from specserve_kernels.cuda.linear import row_block
from specserve_kernels.lora_ops import PANEL, LoraOps, LoraWeight
from specserve_kernels.operands import expect_lora
from specserve_kernels.ops import Norm, Routes

_BLOCK_K, _BLOCK_N = 128, 256
# Without splits, one request's first product would occupy three multiprocessors.
_MOST_SPLITS, _LEAST_SPLIT_K = 8, 512
_MOST_ROW_PROGRAMS = 16  # each slot gets so many, and most slots have few rows


class CudaLoraOps(LoraOps):
    def __init__(self, gpu: CudaDevice, size_of: Callable[[Index], int]) -> None:
        """`size_of` tells how many rows to launch for."""
        self._gpu, self._size_of = gpu, size_of

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return self._gpu.zeros(*shape, dtype=dtype)

    def assign(self, batch: Batch, tokens: Routes, outputs: Routes) -> None:
        self._gpu.launch(
            lora_code.assign_lora,
            (min(self._gpu.processors, batch.state.capacity.num_requests),),
            *(batch.header.data, batch.spans.data, batch.state.lora_slots, tokens.choices, outputs.choices),
            BLOCK=256,
        )
        for routes in (tokens, outputs):
            assert isinstance(routes, DeviceRoutes)
            experts.list_pairs(self._gpu, routes.index.data, routes)

    def add(
        self, x: Activations, weight: LoraWeight, routes: Routes, out: Activations, norm: Norm | None = None
    ) -> None:
        assert isinstance(routes, DeviceRoutes)
        expect_lora(x, weight, routes, out, norm)
        gpu, (slots, parts) = self._gpu, weight.ranks.shape
        programs = min(triton.cdiv(self._size_of(x.index), lora_code.ROWS.value), _MOST_ROW_PROGRAMS)
        splits = min(triton.cdiv(weight.inputs, _LEAST_SPLIT_K), _MOST_SPLITS)
        low = gpu.scratch("low rank", len(x.data) * splits * parts * weight.max_rank, torch.float32)
        shared = {"LIST": routes.lists.shape[1], "PARTS": parts, "MAX_RANK": weight.max_rank, "SPLITS": splits}
        gpu.launch(
            lora_code.lora_down,
            (programs, parts * weight.max_rank // PANEL * splits, slots),
            *(routes.lists, self._inputs(x, norm, weight.down.dtype), weight.down, weight.ranks, low),
            K=weight.inputs,
            SPLIT_K=triton.cdiv(weight.inputs, splits * _BLOCK_K) * _BLOCK_K,
            BLOCK_K=_BLOCK_K,
            **shared,
        )
        gpu.launch(
            lora_code.lora_up,
            (programs, parts * triton.cdiv(max(weight.widths), _BLOCK_N), slots),
            *(routes.lists, low, weight.up, weight.ranks, weight.starts, out.data),
            WIDTH=out.width,
            PANELS=weight.up.shape[1],
            BLOCK_N=_BLOCK_N,
            num_stages=1,
            **shared,
        )

    def _inputs(self, x: Activations, norm: Norm | None, dtype: torch.dtype) -> torch.Tensor:
        """The base weight's own inputs may have been shuffled, or narrowed to FP8."""
        if norm is None and x.data.dtype == dtype:
            return x.data
        inputs = self._gpu.scratch("inputs", x.data.numel(), dtype)
        self._gpu.launch(
            rows_code.prepare_inputs,
            (self._size_of(x.index),),
            *(x.index.data, x.data, norm and norm.weight, None, None, inputs, None),
            EPS=norm.eps if norm else 0.0,
            TOP_K=1,
            INPUTS=1,
            **row_block(x.width),
        )
        return inputs
