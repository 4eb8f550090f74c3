"""A quantized matrix as it passes from a checkpoint or a quantizer to a backend: unpacked, whatever its format."""

import math
from dataclasses import dataclass, replace

import torch

FLOAT8 = torch.float8_e4m3fn
GROUP_MULTIPLE = 16  # of a group that is narrower than its matrix
_WIDEST_KERNEL_GROUP = 256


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

    def __getitem__(self, outputs: slice) -> "QuantizedMatrix":
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], zeros=self.zeros[outputs])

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


Matrix = torch.Tensor | QuantizedMatrix
