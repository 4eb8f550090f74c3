"""Launches a linear layer: for each piece of its weight, the preparation of the inputs and the matmul."""

import torch
import triton

from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import rows as rows_code
from specserve_kernels.cuda.matmul import Matmul
from specserve_kernels.cuda.matmul_trial import MatmulTrial
from specserve_kernels.cuda.packing import DeviceExperts, DeviceMatrix, DeviceWeight
from specserve_kernels.cuda.tiles import default_tile
from specserve_kernels.cuda.tuner import Tuner
from specserve_kernels.ops import Norm


def row_block(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}


class Linear:
    def __init__(self, gpu: CudaDevice, tuner: Tuner | None) -> None:
        self._gpu, self._tuner = gpu, tuner

    def launch(
        self,
        index: torch.Tensor,
        max_num_tokens: int,
        x: torch.Tensor,
        weight: DeviceWeight,
        out: torch.Tensor,
        norm: Norm | None,
        accumulate: bool,
        gelu: bool,
    ) -> None:
        gpu, is_gated_apart = self._gpu, weight.gated and len(weight.pieces) > 1
        if is_gated_apart and accumulate:
            raise ValueError("a gated weight whose parts are stored differently cannot accumulate")
        first_column = 0
        for piece in weight.pieces:
            finish = "add" if accumulate else "gate" if is_gated_apart and piece is weight.pieces[1] else "store"
            inputs, row_scales = prepare_inputs(gpu, index, max_num_tokens, x, norm, piece, weight)
            matmul = Matmul(piece, weight.inputs, weight.dtype, out.shape[1], out.dtype, finish, first_column, gelu)
            if self._tuner:
                tile = self._tuner.choice(MatmulTrial(gpu, matmul), max_num_tokens)
            else:
                tile = default_tile(gpu, piece, weight.dtype, max_num_tokens)
            matmul.launch(gpu, tile, index, max_num_tokens, inputs, row_scales, out)
            first_column += 0 if weight.gated else piece.rows


def prepare_inputs(
    gpu: CudaDevice,
    index: torch.Tensor,
    max_num_tokens: int,
    x: torch.Tensor,
    norm: Norm | None,
    piece: DeviceMatrix,
    weight: DeviceWeight | DeviceExperts,
    top_k: int = 1,
    choices: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`top_k` inputs for each row, and for FP8 their scales."""
    is_fp8, given = piece.format == "fp8 x fp8", x.shape[1] // weight.inputs
    if x.dtype == weight.dtype and norm is None and piece.order is None and not is_fp8 and given == top_k:
        return x, None
    inputs = gpu.scratch("inputs", len(x) * top_k * weight.inputs, torch.uint8 if is_fp8 else weight.dtype)
    row_scales = gpu.scratch("row scales", len(x) * top_k, torch.float32) if is_fp8 else None
    gpu.launch(
        rows_code.prepare_inputs,
        (max_num_tokens * top_k,),
        *(index, x, norm and norm.weight, piece.order, choices, inputs, row_scales),
        EPS=norm.eps if norm else 0.0,
        TOP_K=top_k,
        INPUTS=given,
        **row_block(weight.inputs),
    )
    return inputs, row_scales
