"""A quantized matrix as it passes from a checkpoint or a quantizer to a backend, whatever its format."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch

FLOAT8 = torch.float8_e4m3fn
GROUP_MULTIPLE = 16  # of a group that is narrower than its matrix
NVFP4_GROUP, MXFP4_GROUP = 16, 32
_WIDEST_KERNEL_GROUP = 256
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E2M1_MAX = _E2M1_MAGNITUDES[-1]
_E8M0_BIAS = 127


@dataclass(frozen=True)
class QuantizedMatrix:
    """matrix[n, k] = (codes[n, k] - zeros[n, g]) * scales[n, g], where g is the group of input k."""

    codes: torch.Tensor  # [outputs, inputs]: uint8, or FLOAT8
    scales: torch.Tensor  # [outputs, groups], FP32
    zeros: torch.Tensor  # [outputs, groups], uint8; 0 for FLOAT8
    bits: int
    group_size: int  # the last group may be short
    order: torch.Tensor | None = None  # [inputs], if groups are not runs of inputs: the inputs, group after group

    @property
    def shape(self) -> torch.Size:
        return self.codes.shape

    def __getitem__(self, outputs: slice | torch.Tensor) -> Self:
        return self.map_rows(lambda rows: rows[outputs])

    def map_rows(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """Applies `change` to each tensor that has a row for every output. Rows of zeros make outputs of zeros."""
        codes = change(self.codes.view(torch.uint8)).view(self.codes.dtype)  # few of torch's ops take FP8
        return replace(self, codes=codes, scales=change(self.scales), zeros=change(self.zeros))

    @staticmethod
    def stacked(parts: Sequence["QuantizedMatrix"]) -> "QuantizedMatrix":
        """Their outputs in turn. They are alike in all but those."""
        codes, scales, zeros = map(torch.cat, zip(*((one.codes, one.scales, one.zeros) for one in parts), strict=True))
        return replace(parts[0], codes=codes, scales=scales, zeros=zeros)

    def with_inputs(self, inputs: slice) -> Self:
        """The cut must fall between groups, unless there is only one."""
        groups = slice(inputs.start // self.group_size, -(-inputs.stop // self.group_size))
        return replace(self, codes=self.codes[:, inputs], scales=self.scales[:, groups], zeros=self.zeros[:, groups])

    @property
    def is_float(self) -> bool:
        return self.codes.dtype == FLOAT8

    @property
    def kernel_group(self) -> int:
        """The power of two that kernels cut the groups into."""
        is_one_group = self.group_size >= self.shape[1]
        return _WIDEST_KERNEL_GROUP if is_one_group else math.gcd(self.group_size, _WIDEST_KERNEL_GROUP)

    @property
    def activation_rounding(self) -> tuple[int, int] | None:
        """How activations are rounded by default: inputs that share a scale, and the largest integer."""
        if self.is_float:
            return None
        return (min(self.kernel_group, 128), 127) if self.bits == 4 else (self.kernel_group, 32767)

    def dequantize(self) -> torch.Tensor:
        groups = torch.arange(self.shape[1], device=self.codes.device) // self.group_size
        if self.order is not None:
            groups = groups[self.order.argsort()]
        return (self.codes.float() - self.zeros[:, groups]) * self.scales[:, groups]


@dataclass(frozen=True)
class Fp4Matrix(QuantizedMatrix):
    """matrix[n, k] = e2m1(code of n, k) * scale of n, g * global_scale. It stays packed as checkpoints hold it.

    A byte of `codes` holds two inputs, the first in its low nibble. A byte of `scales` is a non-negative E4M3 for
    NVFP4, and an E8M0 for MXFP4. The inputs are a whole number of groups, and `zeros` is empty.
    """

    global_scale: float = 1.0

    @classmethod
    def of(cls, codes: torch.Tensor, scales: torch.Tensor, global_scale: float = 1.0) -> Self:
        """The number of scales tells NVFP4 from MXFP4."""
        group_size, rest = divmod(2 * codes.shape[1], scales.shape[1])
        if rest or group_size not in (NVFP4_GROUP, MXFP4_GROUP):
            raise ValueError(f"{scales.shape[1]} scales do not fit {2 * codes.shape[1]} inputs in FP4")
        return cls(codes, scales.view(torch.uint8), codes[:, :0], 4, group_size, None, global_scale)

    @classmethod
    def of_values(cls, values: torch.Tensor, scales: torch.Tensor, global_scale: float = 1.0) -> Self:
        """`values` are E2M1's. `scales` include the global one, and must be such as the format can store."""
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=values.device)
        codes = (torch.bucketize(values.abs().contiguous(), magnitudes) + 8 * (values < 0)).to(torch.uint8)
        if values.shape[1] == NVFP4_GROUP * scales.shape[1]:
            stored = (scales / global_scale).to(FLOAT8)
        else:
            stored = (scales.log2().round() + _E8M0_BIAS).to(torch.uint8)
        return cls.of((codes[:, 0::2] | codes[:, 1::2] << 4).contiguous(), stored.contiguous(), global_scale)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self.codes), 2 * self.codes.shape[1]))

    @property
    def kernel_group(self) -> int:
        return self.group_size

    def with_inputs(self, inputs: slice) -> Self:
        if inputs.start % self.group_size or inputs.stop % self.group_size:
            raise ValueError(f"inputs {inputs.start} to {inputs.stop} are no whole groups of {self.group_size}")
        groups = slice(inputs.start // self.group_size, inputs.stop // self.group_size)
        return replace(self, codes=self.codes[:, inputs.start // 2 : inputs.stop // 2], scales=self.scales[:, groups])

    def unpacked_codes(self) -> torch.Tensor:
        """[outputs, inputs], uint8"""
        return torch.stack([self.codes & 15, self.codes >> 4], dim=2).flatten(1)

    def group_scales(self) -> torch.Tensor:
        """[outputs, groups], FP32, without the global scale."""
        if self.group_size == NVFP4_GROUP:
            return self.scales.view(FLOAT8).float()
        return (self.scales.float() - _E8M0_BIAS).exp2()

    def dequantize(self) -> torch.Tensor:
        # In FP64, so that a global scale that was stored as a divisor gives the bits of a division.
        scales = (self.group_scales().double() * self.global_scale).float()
        return e2m1_values(self.unpacked_codes()) * scales.repeat_interleave(self.group_size, dim=1)


def e2m1_values(codes: torch.Tensor) -> torch.Tensor:
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, device=codes.device)
    return torch.cat([magnitudes, -magnitudes])[codes.int()]


def nearest_e2m1(values: torch.Tensor) -> torch.Tensor:
    magnitudes = values.abs()
    steps = 0.5 + 0.5 * (magnitudes >= 2) + (magnitudes >= 4)
    return (values / steps).round_().mul_(steps).clamp_(-E2M1_MAX, E2M1_MAX)


Matrix = torch.Tensor | QuantizedMatrix


def outlier_ratio(width: int) -> float:
    """An activation above so many times its token's mean magnitude is not rounded to 8 bits."""
    return 10 * math.sqrt(max(1, width / 2048))
