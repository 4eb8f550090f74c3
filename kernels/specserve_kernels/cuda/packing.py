"""Repacks matrices for the matmul kernel.

Outputs and inputs are padded with zeros, so the kernel reads weights without a mask. Plain and 8-bit matrices are
[outputs, inputs]. 4-bit ones are [chunks, outputs, 16] of 32-bit words. Input 32r + 8n + 2t + h of a chunk lies in
word 4t + r, half h and nibble n. So thread t of the four that share an output loads 16 neighbouring bytes, and a shift
and a mask leave two weights as the tensor cores take them.

A weight is (code - offset) * scale * output_scale. The scales of an output's groups are stored relative to a power of
two, which keeps them within the range of FP16.

FP4 codes lie as 4-bit integers do. Their scales are [chunks, outputs, groups of a chunk] of bytes, each the upper
eight bits of a positive FP16 after its sign. That holds an E4M3 exactly, and an E8M0 down to 2^-29 of an output's
largest. Smaller groups are stored as zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.ops import ExpertWeights, Weight
from specserve_kernels.quantized import FLOAT8, Fp4Matrix, Matrix, QuantizedMatrix, e2m1_values

WIDEST_TILE = 128
FP8_BLOCK = 128
INT4_CHUNK = 128
LOW_NIBBLES = 0x000F000F
_INPUT_MULTIPLE = 64
# What the kernel's unpacking adds to a 4-bit code.
_NIBBLE_BASES = {torch.bfloat16: 128, torch.float16: 1024, torch.float32: 0}
# The kernel moves an FP4 code's bits into an FP16 without correcting the exponent, which gives this much of its value.
_FP4_CODE_GAIN = 2.0**-14
_FP4_SCALE_SHIFT = 7


class _Storage(NamedTuple):
    format: str
    group: int | None = None  # None is one scale for each output
    order: tuple[int, ...] | None = None


@dataclass(frozen=True)
class DeviceMatrix:
    """Consecutive parts of a weight that are stored alike, and so take one launch."""

    format: str  # "plain", "int4", "int8", "fp4", "fp8", or "fp8 x fp8", whose activations are FP8 too
    rows: int  # without the padding
    gated: bool
    padded_shape: tuple[int, int]
    codes: torch.Tensor
    group: int  # inputs that share a scale and an offset
    bias: torch.Tensor | None = None  # [outputs], FP32
    output_scales: torch.Tensor | None = None  # [outputs], FP32
    groups: torch.Tensor | None = None  # [groups, outputs, 2]: the offset and the scale; for FP4, its scales
    order: torch.Tensor | None = None  # [inputs]

    @property
    def has_nibbles(self) -> bool:
        return self.format in ("int4", "fp4")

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
    if isinstance(part, Fp4Matrix):
        return _Storage("fp4", part.group_size)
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
    rows = sum(map(len, parts))
    if len(parts) == 1 and not gated:  # a table may be a third of the model, so the GPU holds no second copy of it
        codes = torch.zeros(_round_up(rows, WIDEST_TILE), inputs, dtype=dtype, device=device)
        codes[:rows, : parts[0].shape[1]] = parts[0]
    else:
        codes = _stack([part.to(device, dtype) for part in parts], gated, inputs)
    return DeviceMatrix("plain", rows, gated, (len(codes), inputs), codes, inputs)


def _pack_nibbles(codes: torch.Tensor) -> torch.Tensor:
    low, second, third, high = codes.view(len(codes), -1, 4, 4, 4, 2).permute(3, 1, 0, 4, 2, 5)
    return torch.stack([low | second << 4, third | high << 4], dim=-1).flatten(2).contiguous().view(torch.int32)


def _unpack_nibbles(words: torch.Tensor) -> torch.Tensor:
    halves = words.contiguous().view(torch.int16).unflatten(2, (4, 4, 2))
    return torch.stack([halves >> shift & 15 for shift in (0, 4, 8, 12)]).permute(2, 1, 4, 0, 3, 5).flatten(1)


def _fp4(given: Sequence[Fp4Matrix], gated: bool, device: torch.device) -> DeviceMatrix:
    parts = [part.map_rows(lambda rows: rows.to(device)) for part in given]
    inputs, group = _round_up(parts[0].shape[1], INT4_CHUNK), parts[0].group_size
    codes = _stack([part.unpacked_codes() for part in parts], gated, inputs)
    scales = _stack([part.group_scales() for part in parts], gated, inputs // group)
    global_scales = [scales.new_full((part.shape[0], 1), part.global_scale) for part in parts]
    # A power of two that brings each output's largest scale into FP16's highest binade.
    largest = scales.amax(dim=1, keepdim=True).clamp(min=1e-30)
    units = largest / torch.frexp(largest).mantissa * 2.0**-16
    relative = scales / units
    # The kernel's BF16 form of a scale is never 0, so such a group is given codes of 0.
    codes.unflatten(1, (-1, group)).mul_((relative >= torch.finfo(torch.float16).smallest_normal)[..., None])
    scale_bytes = (relative.half().view(torch.int16) >> _FP4_SCALE_SHIFT).byte()
    groups = scale_bytes.unflatten(1, (-1, INT4_CHUNK // group)).transpose(0, 1).contiguous()
    output_scales = (_stack(global_scales, gated, 1) * (units / _FP4_CODE_GAIN)).flatten()
    rows, shape = sum(part.shape[0] for part in parts), (len(codes), inputs)
    return DeviceMatrix("fp4", rows, gated, shape, _pack_nibbles(codes), group, None, output_scales, groups)


def _quantized(
    parts: Sequence[QuantizedMatrix], storage: _Storage, dtype: torch.dtype, gated: bool, device: torch.device
) -> DeviceMatrix:
    multiple = {"int4": INT4_CHUNK, "fp8 x fp8": FP8_BLOCK}.get(storage.format, _INPUT_MULTIPLE)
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
    shape, offsets = (len(codes), inputs), torch.zeros_like(scales)
    if storage.format == "int4":
        codes, offsets = _pack_nibbles(codes), zeros + _NIBBLE_BASES[dtype]
    elif storage.format == "int8":
        codes, offsets = (codes ^ 128).view(torch.int8), zeros - 128
    has_offsets = storage.format == "int4" or (
        storage.format == "int8" and any(bool((part.zeros != 128).any()) for part in parts)
    )
    relative = scales / output_scales if storage.group else torch.ones_like(scales)
    groups = torch.stack([offsets, relative], dim=-1).to(dtype) if storage.group or has_offsets else None
    rows = sum(part.shape[0] for part in parts)
    return DeviceMatrix(storage.format, rows, gated, shape, codes, group, None, output_scales, groups, order)


def unpack(piece: DeviceMatrix, dtype: torch.dtype, outputs: slice) -> torch.Tensor:
    """For the self-test: some outputs' weights in FP32, with their padding, and rounded where the kernel rounds."""
    if piece.format == "fp4":
        assert piece.groups is not None and piece.output_scales is not None
        scales = (piece.groups[:, outputs].transpose(0, 1).flatten(1).short() << _FP4_SCALE_SHIFT).view(torch.float16)
        weights = e2m1_values(_unpack_nibbles(piece.codes[:, outputs])) * scales.repeat_interleave(piece.group, dim=1)
        return weights * _FP4_CODE_GAIN * piece.output_scales[outputs, None]
    if piece.format == "int4":
        weights = (_unpack_nibbles(piece.codes[:, outputs]) + _NIBBLE_BASES[dtype]).to(dtype)
    elif piece.format.startswith("fp8"):
        weights = piece.codes[outputs].view(FLOAT8).to(dtype)
    else:
        weights = piece.codes[outputs].to(dtype)
    if piece.groups is not None:
        pairs = piece.groups[:, outputs].repeat_interleave(piece.group, dim=0)[: weights.shape[1]]
        weights = (weights - pairs[..., 0].T) * pairs[..., 1].T
    return weights.float() * (1 if piece.output_scales is None else piece.output_scales[outputs, None])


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
        if fp4 := [part for part in run if isinstance(part, Fp4Matrix)]:
            piece = _fp4(fp4, is_gated, gpu.device)
        elif quantized := [part for part in run if isinstance(part, QuantizedMatrix)]:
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
        if all(tensor is not None for tensor in tensors):
            return torch.cat(tensors)
        neutral = torch.arange(len(like)).to(like) if name == "order" else torch.zeros_like(like)
        if name == "groups":
            neutral[..., 1] = 1
        return torch.cat([neutral if tensor is None else tensor for tensor in tensors])

    tensors: dict[str, Any] = {name: joined(name) for name in ("codes", "bias", "output_scales", "groups", "order")}
    piece = replace(pieces[0], **tensors)
    return DeviceExperts(one.inputs, one.outputs, one.gated, piece.nbytes, len(weights), one.dtype, piece)
