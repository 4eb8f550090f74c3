"""What kind of number a matrix is quantized to, and plain rounding to it."""

import math
from dataclasses import dataclass, field, replace
from typing import Self

import torch

from specserve_kernels.quantized import (
    E2M1_MAX,
    FLOAT8,
    MXFP4_GROUP,
    NVFP4_GROUP,
    Fp4Matrix,
    QuantizedMatrix,
    nearest_e2m1,
)

# Rounding works on this many weights at a time, so that its temporaries stay in the cache.
_CHUNK = 1 << 18
_GROUP_SIZES = (128, 64, 32, 16)
_FP4_HEADROOM = 1.5  # a search may put a group's largest weight on 4, in place of 6


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None = None  # None is one scale for each output
    symmetric: bool = True
    is_float: bool = False
    scale_dtype: torch.dtype = torch.float32  # scales are rounded to it before any code is chosen
    lowest_zero: int = 0
    global_scale: float = field(default=1.0, compare=False)  # of one matrix in NVFP4; see `fitted_to`

    @property
    def is_fp4(self) -> bool:
        return self.is_float and self.bits == 4

    @property
    def is_fp8(self) -> bool:
        return self.is_float and self.bits == 8

    @property
    def number_type(self) -> str:
        if self.is_fp4:
            return "nvfp4" if self.group_size == NVFP4_GROUP else "mxfp4"
        return f"{'fp' if self.is_float else 'int'}{self.bits}"

    @property
    def largest_code(self) -> int:
        return (1 << self.bits) - 1

    def grouped(self, matrix: torch.Tensor) -> torch.Tensor:
        """[..., inputs] as [..., groups, group size], a short last group padded with zeros."""
        size = min(self.group_size or matrix.shape[-1], matrix.shape[-1])
        padding = -matrix.shape[-1] % size
        return torch.unflatten(torch.nn.functional.pad(matrix, (0, padding)) if padding else matrix, -1, (-1, size))

    def fitted_to(self, matrix: torch.Tensor) -> Self:
        """NVFP4's scales are FP8 times a global scale. That is a power of two here, so its inverse is exact."""
        if self.number_type != "nvfp4":
            return self
        largest_scale = max(float(matrix.abs().max()), 1e-20) / E2M1_MAX * _FP4_HEADROOM
        return replace(self, global_scale=2.0 ** math.ceil(math.log2(largest_scale / torch.finfo(FLOAT8).max)))

    def storable(self, scales: torch.Tensor) -> torch.Tensor:
        if self.number_type == "mxfp4":
            return scales.clamp(1e-30, 1e30).log2().round().exp2()
        if self.number_type == "nvfp4":
            limits = torch.finfo(FLOAT8)
            relative = (scales / self.global_scale).clamp(limits.smallest_normal * limits.eps, limits.max)
            return relative.to(FLOAT8).float() * self.global_scale
        limits = torch.finfo(self.scale_dtype)
        smallest = max(limits.smallest_normal * limits.eps, 1e-30)
        return scales.clamp(smallest, limits.max).to(self.scale_dtype).float()

    def grid(self, low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The scales and zero points, both FP32, that span low <= 0 <= high."""
        if self.is_float:
            largest = E2M1_MAX if self.is_fp4 else torch.finfo(FLOAT8).max
            return self.storable(torch.maximum(-low, high) / largest), torch.zeros_like(low)
        if self.symmetric:
            middle = 1 << (self.bits - 1)
            return self.storable(torch.maximum(-low / middle, high / (middle - 1))), torch.full_like(low, middle)
        steps = self.largest_code
        scales = self.storable(torch.maximum((high - low) / steps, high / (steps - self.lowest_zero)))
        return scales, (-low / scales).round().clamp(self.lowest_zero, steps)

    def nearest_levels(self, scaled: torch.Tensor, lowest: torch.Tensor, highest: torch.Tensor) -> torch.Tensor:
        """A level times its scale is a weight. It may overwrite `scaled`. FP4 ignores the bounds. Not for FP8."""
        return nearest_e2m1(scaled) if self.is_fp4 else scaled.round_().clamp_(lowest, highest)

    def matrix_of_levels(self, levels: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> QuantizedMatrix:
        if self.is_fp4:
            return Fp4Matrix.of_values(levels, scales, self.global_scale)
        codes = (self.grouped(levels) + zeros[..., None]).flatten(1)[:, : levels.shape[1]]
        return self.matrix(codes.to(torch.uint8).contiguous(), scales, zeros)

    def codes(self, groups: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
        assert not self.is_fp4
        scaled = groups / scales[..., None]
        if self.is_float:
            return scaled.clamp_(-torch.finfo(FLOAT8).max, torch.finfo(FLOAT8).max).to(FLOAT8)
        return scaled.round_().add_(zeros[..., None]).clamp_(0, self.largest_code).to(torch.uint8)

    def matrix(self, codes: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> QuantizedMatrix:
        return QuantizedMatrix(codes, scales, zeros.to(torch.uint8), self.bits, self.group_size or codes.shape[1])


NVFP4, MXFP4 = Scheme(4, NVFP4_GROUP, is_float=True), Scheme(4, MXFP4_GROUP, is_float=True)


def extremes(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return groups.amin(dim=-1).clamp(max=0), groups.amax(dim=-1).clamp(min=0)


def row_chunks(matrix: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return tuple(matrix.split(max(16, _CHUNK // matrix.shape[1]))) if matrix.is_cpu else (matrix,)


def round_to_nearest(matrix: torch.Tensor, scheme: Scheme) -> QuantizedMatrix:
    chunks = []
    for rows in row_chunks(matrix):
        groups = scheme.grouped(rows.float())
        scales, zeros = scheme.grid(*extremes(groups))
        chunks.append((scheme.codes(groups, scales, zeros).flatten(1)[:, : matrix.shape[1]], scales, zeros))
    return scheme.matrix(*map(torch.cat, zip(*chunks, strict=True)))


def fitting_group_size(widths: list[int]) -> int | None:
    """The largest usual group size that divides all the widths. Other runtimes cannot read a short group."""
    return next((size for size in _GROUP_SIZES if not any(width % size for width in widths)), None)
