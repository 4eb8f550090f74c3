"""A matrix and its bias, before a backend has packed them."""

from typing import NamedTuple

import torch

from specserve_kernels.quantized import Matrix


class Projection(NamedTuple):
    matrix: Matrix
    bias: torch.Tensor | None

    def rows(self, outputs: slice | torch.Tensor) -> "Projection":
        """Some of its outputs. A slice gives a view, and a list of them a copy."""
        return Projection(self.matrix[outputs], None if self.bias is None else self.bias[outputs])
