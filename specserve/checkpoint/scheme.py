"""What kind of number a matrix is quantized to, and plain rounding to it."""

from dataclasses import dataclass

import torch

from specserve_kernels.quantized import FLOAT8, MXFP4_GROUP, NVFP4_GROUP, QuantizedMatrix

# Rounding works on this many weights at a time, so that its temporaries stay in the cache.
_CHUNK = 1 << 18
_GROUP_SIZES = (128, 64, 32, 16)


@dataclass(frozen=True)
class Scheme:
    bits: int
    group_size: int | None = None  # None is one scale for each output
    symmetric: bool = True
    is_float: bool = False
    scale_dtype: torch.dtype = torch.float32  # scales are rounded to it before any code is chosen
    lowest_zero: int = 0

    @property
    def is_fp4(self) -> bool:
        """Such matrices are read and served. The rounding here is for the other kinds."""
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

    def storable(self, scales: torch.Tensor) -> torch.Tensor:
        limits = torch.finfo(self.scale_dtype)
        smallest = max(limits.smallest_normal * limits.eps, 1e-30)
        return scales.clamp(smallest, limits.max).to(self.scale_dtype).float()

    def grid(self, low: torch.Tensor, high: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The scales and zero points, both FP32, that span low <= 0 <= high."""
        if self.is_float:
            return self.storable(torch.maximum(-low, high) / torch.finfo(FLOAT8).max), torch.zeros_like(low)
        if self.symmetric:
            middle = 1 << (self.bits - 1)
            return self.storable(torch.maximum(-low / middle, high / (middle - 1))), torch.full_like(low, middle)
        steps = self.largest_code
        scales = self.storable(torch.maximum((high - low) / steps, high / (steps - self.lowest_zero)))
        return scales, (-low / scales).round().clamp(self.lowest_zero, steps)

    def codes(self, groups: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor) -> torch.Tensor:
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
