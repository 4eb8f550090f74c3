"""Joins the target's auxiliary hidden states into the one row that a drafter reads for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.ops import Norm, Weight


@dataclass(frozen=True)
class AuxHiddenFusion:
    layers: Sequence[int]  # whose inputs are joined, in this order; the number of layers stands for the last's output
    layer_norms: Sequence[Norm | None]
    joint_norm: Norm | None
    weight: Weight | None  # without it, the hidden states are kept side by side
    width: int
    dtype: torch.dtype

    @classmethod
    def unchanged(cls, layers: Sequence[int], hidden_size: int) -> Self:
        """For training. BF16 has the range for the residual stream's few huge values."""
        return cls(layers, [None] * len(layers), None, None, len(layers) * hidden_size, torch.bfloat16)

    def take(self, space: Workspace, layer: int, stream: Activations, out: Activations, rows: Index | None) -> None:
        """To be called with the input of each of `layers`, in rising order. `out` then has the result in `rows`."""
        if layer not in self.layers:
            return
        joined = space.activations("aux", self.weight.inputs, torch.float32) if self.weight else out
        for number, (wanted, norm) in enumerate(zip(self.layers, self.layer_norms, strict=True)):
            if wanted == layer:
                space.ops.place(stream, joined, number * stream.width, None if self.weight else rows, norm)
        if self.weight and layer == max(self.layers):
            space.ops.place(space.linear("fused", joined, self.weight, self.joint_norm, torch.float32), out, rows=rows)
