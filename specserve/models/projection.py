"""A matrix and its bias, before a backend has packed them."""

from typing import NamedTuple

import torch

from specserve_kernels.quantized import Matrix


class Origin(NamedTuple):
    """Which part of a stored matrix it is, so that the same part can be cut from a LoRA adapter."""

    module: str  # as `checkpoint.peft.bare_name` gives it
    outputs: torch.Tensor
    inputs: slice = slice(None)


class Projection(NamedTuple):
    matrix: Matrix
    bias: torch.Tensor | None
    origin: Origin | None = None  # if adapters may change it

    def rows(self, outputs: slice | torch.Tensor) -> "Projection":
        """Some of its outputs. A slice gives a view, and a list of them a copy."""
        origin = self.origin and self.origin._replace(outputs=self.origin.outputs[outputs])
        return Projection(self.matrix[outputs], None if self.bias is None else self.bias[outputs], origin)
