"""Launches the kernels of a mixture of experts. The host never learns which experts were chosen."""

from dataclasses import dataclass

import torch
import triton

from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import matmul as matmul_code
from specserve_kernels.cuda.device_code import routing as routing_code
from specserve_kernels.cuda.linear import prepare_inputs
from specserve_kernels.cuda.packing import LOW_NIBBLES, DeviceExperts
from specserve_kernels.cuda.tiles import default_tile
from specserve_kernels.ops import Norm, Routes, Routing

_PAIRS_AT_ONCE = 1024
_COLUMNS_AT_ONCE = 512
_COLUMNS_FILLED_AT_ONCE = 8192


@dataclass(frozen=True)
class DeviceRoutes(Routes):
    lists: torch.Tensor  # [experts, 1 + capacity]: a count, then the expert's pairs


def route(
    gpu: CudaDevice,
    index: torch.Tensor,
    max_num_tokens: int,
    logits: torch.Tensor,
    routes: DeviceRoutes,
    normalizes: bool,
    scale: float,
    routing: Routing,
) -> None:
    gpu.launch(
        routing_code.route,
        (max_num_tokens,),
        *(index, logits, routing.rank_bias, routing.expert_scales, routes.choices, routes.shares),
        EXPERTS=routes.experts,
        TOP_K=routes.top_k,
        NORMALIZES=normalizes,
        SCALE=scale,
        IS_SIGMOID=routing.is_sigmoid,
        GROUPS=routing.groups,
        TOP_GROUPS=routing.top_groups,
        SUMMED=routing.summed_per_group,
        BLOCK=triton.next_power_of_2(routes.experts),
        BLOCK_K=triton.next_power_of_2(routes.top_k),
        num_warps=1,
    )
    list_pairs(gpu, index, routes)


def list_pairs(gpu: CudaDevice, index: torch.Tensor, routes: DeviceRoutes) -> None:
    gpu.launch(
        routing_code.list_pairs,
        (routes.experts,),
        *(index, routes.choices, routes.lists),
        TOP_K=routes.top_k,
        LIST=routes.lists.shape[1],
        BLOCK=_PAIRS_AT_ONCE,
    )


def linear(
    gpu: CudaDevice,
    index: torch.Tensor,
    max_num_tokens: int,
    x: torch.Tensor,
    weights: DeviceExperts,
    routes: DeviceRoutes | None,
    out: torch.Tensor,
    norm: Norm | None,
) -> None:
    piece, top_k = weights.piece, out.shape[1] // weights.outputs
    choices = routes.choices if routes else None
    inputs, row_scales = prepare_inputs(gpu, index, max_num_tokens, x, norm, piece, weights, top_k, choices)
    usual_rows = max(16, triton.next_power_of_2(triton.cdiv(max_num_tokens * top_k, weights.count)))
    tile = default_tile(gpu, piece, weights.dtype, min(usual_rows, 128), top_k)
    (outputs, stored_inputs) = piece.padded_shape
    gpu.launch(
        matmul_code.expert_matmul,
        (triton.cdiv(usual_rows, tile.rows), outputs // tile.outputs, weights.count),
        *(index, routes.lists if routes else None, inputs, row_scales),
        *(piece.codes, piece.groups, piece.output_scales, piece.bias, out, LOW_NIBBLES),
        FORMAT=piece.format,
        N=outputs,
        K=weights.inputs,
        STORED_K=stored_inputs,
        GROUP=piece.group,
        NATIVE_FP8=gpu.has_fp8,
        GATED=piece.gated,
        WIDTH=weights.outputs,
        TOP_K=top_k,
        LIST=routes.lists.shape[1] if routes else 0,
        BLOCK_M=tile.rows,
        BLOCK_N=tile.outputs,
        BLOCK_K=tile.inputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def mix(
    gpu: CudaDevice,
    index: torch.Tensor,
    max_num_tokens: int,
    x: torch.Tensor,
    routes: Routes,
    out: torch.Tensor,
    accumulate: bool,
) -> None:
    gpu.launch(
        routing_code.mix,
        (max_num_tokens, triton.cdiv(out.shape[1], _COLUMNS_AT_ONCE)),
        *(index, x, routes.shares, out),
        TOP_K=routes.top_k,
        ADDS=accumulate,
        WIDTH=out.shape[1],
        BLOCK=_COLUMNS_AT_ONCE,
    )


def scatter_pairs(
    gpu: CudaDevice,
    index: torch.Tensor,
    max_num_tokens: int,
    x: torch.Tensor,
    routes: Routes,
    columns: torch.Tensor,
    out: torch.Tensor,
    filler: float,
) -> None:
    block = min(_COLUMNS_FILLED_AT_ONCE, triton.next_power_of_2(out.shape[1]))
    gpu.launch(
        routing_code.scatter_pairs,
        (max_num_tokens, triton.cdiv(out.shape[1], block)),
        *(index, x, routes.choices, columns, out),
        FILLER=filler,
        TOP_K=routes.top_k,
        PAIR_WIDTH=columns.shape[1],
        OUT_WIDTH=out.shape[1],
        BLOCK=block,
        BLOCK_X=min(_PAIRS_AT_ONCE, triton.next_power_of_2(x.shape[1])),
    )
