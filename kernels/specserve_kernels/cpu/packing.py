"""Turns matrices into the panels that csrc/weight_formats.h describes."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from specserve_kernels.cpu import abi, memory
from specserve_kernels.cpu.library import Library, Op
from specserve_kernels.ops import ExpertWeights, Weight
from specserve_kernels.quantized import GROUP_MULTIPLE, NVFP4_GROUP, Fp4Matrix, Matrix, QuantizedMatrix

Scalar = TypeVar("Scalar", bound=np.generic)


class PanelMatrix(NamedTuple):
    """Neighbouring parts of a weight that are stored alike, and so take one matmul."""

    native: ctypes.Structure
    rows: int
    data: torch.Tensor
    owners: tuple[object, ...]  # of the other memory that `native` points to


@dataclass(frozen=True)
class PanelWeight(Weight):
    pieces: list[PanelMatrix]


@dataclass(frozen=True)
class PanelExperts(ExpertWeights):
    natives: "ctypes.Array[ctypes.Structure]"
    owners: Sequence[Weight]


def stack(weights: Sequence[Weight]) -> PanelExperts:
    one, natives = weights[0], []
    for weight in weights:
        assert isinstance(weight, PanelWeight)
        if len(weight.pieces) > 1 or (weight.inputs, weight.outputs) != (one.inputs, one.outputs):
            raise ValueError("experts must have one shape, and each must store its gate and up alike")
        natives.append(weight.pieces[0].native)
    nbytes, count = sum(weight.nbytes for weight in weights), len(weights)
    return PanelExperts(one.inputs, one.outputs, one.gated, nbytes, count, (abi.Weight * count)(*natives), weights)


class _Storage(NamedTuple):
    element: int
    group: int = 0
    order: tuple[int, ...] | None = None


def _storage(part: Matrix, dtype: torch.dtype) -> _Storage:
    if not isinstance(part, QuantizedMatrix):
        return _Storage(abi.ELEMENT_TYPES[dtype])
    if isinstance(part, Fp4Matrix):
        return _Storage(abi.NVFP4 if part.group_size == NVFP4_GROUP else abi.MXFP4, part.group_size)
    if part.kernel_group < GROUP_MULTIPLE:
        raise ValueError(f"the group size must be a multiple of {GROUP_MULTIPLE}, got {part.group_size}")
    element = abi.ELEMENT_TYPES[part.codes.dtype] if part.is_float else abi.INTEGER_TYPES[part.bits]
    return _Storage(element, part.kernel_group, None if part.order is None else tuple(part.order.tolist()))


def _sources(part: Matrix, dtype: torch.dtype) -> list[torch.Tensor]:
    """The weights, and for a quantized part its scales and zero points, each with a row for every output."""
    if not isinstance(part, QuantizedMatrix):
        return [part.to(dtype).contiguous()]
    if isinstance(part, Fp4Matrix):
        output_scales = torch.full((len(part.codes), 1), part.global_scale, dtype=torch.float32)
        return [part.codes.contiguous(), output_scales, part.scales.contiguous()]
    groups = torch.arange(0, part.shape[1], part.kernel_group) // part.group_size
    codes = part.codes if part.order is None else part.codes[:, part.order]
    return [tensor.contiguous() for tensor in (codes, part.scales[:, groups].float(), part.zeros[:, groups].byte())]


def _row_addresses(tensors: Sequence[torch.Tensor]) -> NDArray[np.int64]:
    return np.concatenate([rows.data_ptr() + np.arange(len(rows)) * rows[0].nbytes for rows in tensors])


class Packer:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._arena = memory.Arena()

    def pack(
        self,
        parts: Sequence[Matrix],
        dtype: torch.dtype,
        bias: torch.Tensor | None,
        gated: bool,
        round_activations: bool,
    ) -> PanelWeight:
        inputs, rows = parts[0].shape[1], sum(part.shape[0] for part in parts)
        if any(part.shape[1] != inputs for part in parts) or (bias is not None and len(bias) != rows):
            raise ValueError(f"stacked matrices must all have {inputs} inputs, and their bias {rows} entries")
        runs = [(storage, list(run)) for storage, run in groupby(parts, lambda part: _storage(part, dtype))]
        pieces: list[PanelMatrix] = []
        for storage, run in runs:
            own_bias = None if bias is None else bias[sum(piece.rows for piece in pieces) :]
            sources = list(zip(*(_sources(part, dtype) for part in run), strict=True))
            is_gated = gated and len(runs) == 1
            pieces.append(self._piece(storage, sources, inputs, own_bias, is_gated, round_activations))
        return PanelWeight(inputs, rows // (1 + gated), gated, sum(len(piece.data) for piece in pieces), pieces)

    def _piece(
        self,
        storage: _Storage,
        sources: Sequence[Sequence[torch.Tensor]],
        inputs: int,
        bias: torch.Tensor | None,
        gated: bool,
        round_activations: bool,
    ) -> PanelMatrix:
        rows = sum(len(matrix) for matrix in sources[0])
        addresses = [self._by_panel(_row_addresses(tensors), gated) for tensors in sources]
        packed_bias = None if bias is None else self._by_panel(bias[:rows].float().numpy(), gated)
        order = None if storage.order is None else np.array(storage.order, dtype=np.int32)
        native = abi.Weight(
            bias=None if packed_bias is None else packed_bias.ctypes.data,
            type=storage.element,
            panels=len(addresses[0]),
            inputs=inputs,
            gated=gated,
            group=storage.group,
            round_activations=round_activations,
            order=None if order is None else order.ctypes.data,
        )
        data = self._arena.take(native.panels * self._library.native.specserve_panel_bytes(ctypes.byref(native)))
        native.data = data.data_ptr()
        self._library.run(Op("pack", abi.PackOp(native, *(table.ctypes.data for table in addresses))))
        return PanelMatrix(native, rows, data, (packed_bias, order))

    def _by_panel(self, per_output: NDArray[Scalar], gated: bool) -> NDArray[Scalar]:
        """Arranges one value per matrix row as [panels, panel width], padded with zeros."""
        halves = 2 if gated else 1
        width = self._library.panel_width // halves
        stacked = per_output.reshape(halves, -1)
        padded = np.pad(stacked, ((0, 0), (0, -stacked.shape[1] % width)))
        return np.ascontiguousarray(padded.reshape(halves, -1, width).swapaxes(0, 1).reshape(-1, halves * width))
