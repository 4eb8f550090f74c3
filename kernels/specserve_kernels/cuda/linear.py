"""Launches a linear layer: for each piece of its weight, the preparation of the inputs and the matmul."""

import torch
import triton

from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import matmul as matmul_code
from specserve_kernels.cuda.device_code import rows as rows_code
from specserve_kernels.cuda.packing import DeviceExperts, DeviceMatrix, DeviceWeight
from specserve_kernels.cuda.tiles import MOST_ROWS_SPREAD, choose_tile, count_splits
from specserve_kernels.ops import Norm


def row_block(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"WIDTH": width, "BLOCK": block, "num_warps": min(max(block // 512, 4), 16)}


class Linear:
    def __init__(self, gpu: CudaDevice) -> None:
        self._gpu = gpu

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
            tile, splits = choose_tile(gpu, piece, weight.dtype, max_num_tokens), count_splits(piece)
            outputs, stored_inputs = piece.padded_shape
            partials = counters = None
            if tile.spread:
                partials = gpu.scratch("matmul", MOST_ROWS_SPREAD * splits * outputs, torch.float32)
                counters = gpu.scratch("counters", MOST_ROWS_SPREAD * outputs // 16**2, torch.int32)
            gpu.launch(
                matmul_code.matmul,
                (triton.cdiv(max_num_tokens, tile.rows), outputs // tile.outputs, splits if tile.spread else 1),
                *(index, inputs, row_scales, piece.codes, piece.scales, piece.offsets, piece.output_scales, piece.bias),
                *(out, partials, counters),
                FORMAT=piece.format,
                N=outputs,
                K=weight.inputs,
                STORED_K=stored_inputs,
                SPLITS=splits,
                GROUP=piece.group,
                NATIVE_FP8=gpu.has_fp8,
                GATED=piece.gated,
                FINISH=finish,
                FIRST_COLUMN=first_column,
                COLUMNS=piece.rows // (1 + piece.gated),
                WIDTH=out.shape[1],
                GELU=gelu,
                BLOCK_M=tile.rows,
                BLOCK_N=tile.outputs,
                BLOCK_K=tile.inputs,
                num_warps=tile.warps,
                num_stages=tile.stages,
            )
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
