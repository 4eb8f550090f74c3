"""Repacks matrices for the matmul kernel.

Outputs and inputs are padded with zeros, so the kernel reads weights without a mask. Plain and 8-bit matrices are
[outputs, inputs]. 4-bit ones are [chunks, outputs, run] of 16-bit words, where a chunk is four runs of inputs and a
word holds one code of each: a shift and a mask then leave a whole tile in the order that the tensor cores take.

A weight is (code - offset) * scale * output_scale. The scales of an output's groups are stored relative to a power of
two, which keeps them within the range of FP16.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.ops import ExpertWeights, Weight
from specserve_kernels.quantized import Matrix, QuantizedMatrix

WIDEST_TILE = 128
FP8_BLOCK = 128
_LONGEST_RUN = 32
_INPUT_MULTIPLE = 64
# What the kernel's unpacking adds to a 4-bit code.
_NIBBLE_BASES = {torch.bfloat16: 128, torch.float16: 1024, torch.float32: 0}


class _Storage(NamedTuple):
    format: str
    group: int | None = None  # None is one scale for each output
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class DeviceMatrix:
    """Consecutive parts of a weight that are stored alike, and so take one launch."""

    format: str  # "plain", "int4", "int8", "fp8", or "fp8 x fp8", whose activations are FP8 too
    rows: int  # without the padding
    gated: bool
    padded_shape: tuple[int, int]
    codes: torch.Tensor
    group: int  # inputs that share a scale and an offset
    bias: torch.Tensor | None = None  # [outputs], FP32
    output_scales: torch.Tensor | None = None  # [outputs], FP32
    scales: torch.Tensor | None = None  # [groups, outputs]
    offsets: torch.Tensor | None = None  # [groups, outputs]
    order: torch.Tensor | None = None  # [inputs]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values() if isinstance(tensor, torch.Tensor))


@dataclass(frozen=True)
class DeviceWeight(Weight):
    dtype: torch.dtype  # that it is multiplied in
    pieces: list[DeviceMatrix]


@dataclass(frozen=True)
class DeviceExperts(ExpertWeights):
    dtype: torch.dtype
    piece: DeviceMatrix  # its tensors are those of the experts, end to end


def _storage(part: Matrix, may_use_fp8: bool) -> _Storage:
    if not isinstance(part, QuantizedMatrix):
        return _Storage("plain")
    group = None if part.group_size >= part.shape[1] else part.kernel_group
    order = None if part.order is None else tuple(part.order.tolist())
    if part.is_float:
        return _Storage("fp8 x fp8" if may_use_fp8 and group is None else "fp8", group, order)
    return _Storage(f"int{part.bits}", group, order)


def _stack(tensors: Sequence[torch.Tensor], gated: bool, columns: int) -> torch.Tensor:
    """The rows of all parts as the kernel meets them, cut or padded to `columns`."""
    halves = 2 if gated else 1
    stacked = torch.cat([pad(tensor, (0, columns - tensor.shape[1])) for tensor in tensors]).view(halves, -1, columns)
    stacked = pad(stacked, (0, 0, 0, -stacked.shape[1] % (WIDEST_TILE // halves)))
    return stacked.view(halves, -1, 8, columns).transpose(0, 1).reshape(-1, columns)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def _plain(parts: Sequence[torch.Tensor], dtype: torch.dtype, gated: bool, device: torch.device) -> DeviceMatrix:
    inputs = _round_up(parts[0].shape[1], _INPUT_MULTIPLE)
    codes = _stack([part.to(device, dtype) for part in parts], gated, inputs)
    return DeviceMatrix("plain", sum(map(len, parts)), gated, (len(codes), inputs), codes, inputs)


def _quantized(
    parts: Sequence[QuantizedMatrix], storage: _Storage, dtype: torch.dtype, gated: bool, device: torch.device
) -> DeviceMatrix:
    run = min(storage.group or _LONGEST_RUN, _LONGEST_RUN)
    multiple = {"int4": 4 * run, "fp8 x fp8": FP8_BLOCK}.get(storage.format, _INPUT_MULTIPLE)
    inputs = _round_up(parts[0].shape[1], multiple)
    group = storage.group or inputs
    order = None if storage.order is None else torch.tensor(storage.order, dtype=torch.int32, device=device)

    def by_group(tables: list[torch.Tensor]) -> torch.Tensor:
        repeats = [part.group_size // group if storage.group else 1 for part in parts]
        tables = [table.to(device).repeat_interleave(n, dim=1) for table, n in zip(tables, repeats, strict=True)]
        return _stack(tables, gated, -(-inputs // group)).float().T.contiguous()

    stored = [part.codes.view(torch.uint8).to(device) for part in parts]
    codes = _stack([matrix if order is None else matrix[:, order] for matrix in stored], gated, inputs)
    scales, zeros = by_group([part.scales for part in parts]), by_group([part.zeros for part in parts])
    output_scales = scales.abs().amax(dim=0).clamp(min=1e-30).log2().ceil().exp2() if storage.group else scales[0]
    shape, offsets = (len(codes), inputs), None
    if storage.format == "int4":
        low, second, third, high = codes.view(len(codes), -1, 4, run).transpose(0, 1).unbind(dim=2)
        codes = torch.stack([low | second << 4, third | high << 4], dim=-1).flatten(2).contiguous().view(torch.int16)
        offsets = (zeros + _NIBBLE_BASES[dtype]).to(dtype)
    elif storage.format == "int8":
        codes = (codes ^ 128).view(torch.int8)
        offsets = (zeros - 128).to(dtype) if any(bool((part.zeros != 128).any()) for part in parts) else None
    relative = (scales / output_scales).to(dtype) if storage.group else None
    rows = sum(part.shape[0] for part in parts)
    return DeviceMatrix(storage.format, rows, gated, shape, codes, group, None, output_scales, relative, offsets, order)


def pack(
    gpu: CudaDevice,
    parts: Sequence[Matrix],
    dtype: torch.dtype,
    bias: torch.Tensor | None,
    gated: bool,
    may_round: bool,
) -> DeviceWeight:
    inputs, rows = parts[0].shape[1], sum(part.shape[0] for part in parts)
    if any(part.shape[1] != inputs for part in parts) or (bias is not None and len(bias) != rows):
        raise ValueError(f"stacked matrices must all have {inputs} inputs, and their bias {rows} entries")
    runs = [(key, list(run)) for key, run in groupby(parts, lambda part: _storage(part, may_round and gpu.has_fp8))]
    pieces: list[DeviceMatrix] = []
    for storage, run in runs:
        is_gated = gated and len(runs) == 1
        if quantized := [part for part in run if isinstance(part, QuantizedMatrix)]:
            piece = _quantized(quantized, storage, dtype, is_gated, gpu.device)
        else:
            piece = _plain([part for part in run if isinstance(part, torch.Tensor)], dtype, is_gated, gpu.device)
        if bias is not None:
            own = bias[sum(earlier.rows for earlier in pieces) :][: piece.rows, None].to(gpu.device, torch.float32)
            piece = replace(piece, bias=_stack([own], is_gated, 1).flatten())
        pieces.append(piece)
    return DeviceWeight(inputs, rows // (1 + gated), gated, sum(piece.nbytes for piece in pieces), dtype, pieces)


def stack(weights: Sequence[Weight]) -> DeviceExperts:
    one = weights[0]
    pieces = [piece for weight in weights if isinstance(weight, DeviceWeight) for piece in weight.pieces]
    assert isinstance(one, DeviceWeight)
    if len(pieces) != len(weights) or len({(piece.format, piece.padded_shape, piece.group) for piece in pieces}) > 1:
        raise ValueError("on a GPU, the experts of a layer must all be stored alike")

    def joined(name: str) -> torch.Tensor | None:
        tensors = [getattr(piece, name) for piece in pieces]
        if (like := next((tensor for tensor in tensors if tensor is not None), None)) is None:
            return None
        neutral = torch.arange(len(like)).to(like) if name == "order" else torch.zeros_like(like)
        return torch.cat([neutral if tensor is None else tensor for tensor in tensors])

    tensors: dict[str, Any] = {
        name: joined(name) for name in ("codes", "bias", "output_scales", "scales", "offsets", "order")
    }
    piece = replace(pieces[0], **tensors)
    return DeviceExperts(one.inputs, one.outputs, one.gated, piece.nbytes, len(weights), one.dtype, piece)
