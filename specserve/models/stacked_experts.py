"""Reads single experts from a checkpoint that stores all of a layer's experts in two tensors."""

from functools import cached_property

import torch

from specserve.checkpoint.tensors import TensorReader
from specserve.models.layer_shape import EXPERTS, LayerShape
from specserve.models.projection import Projection


class StackedExperts:
    """Each tensor is read once, since a reader that checks digests copies and hashes it every time."""

    def __init__(self, tensors: TensorReader, module: str, shape: LayerShape) -> None:
        self._tensors, self._module, self._shape = tensors, module, shape

    def __contains__(self, name: str) -> bool:
        return name.startswith(f"{EXPERTS}.") and f"{self._module}.gate_up_proj" in self._tensors

    def projection(self, name: str) -> Projection:
        expert, kind = name.removeprefix(f"{EXPERTS}.").split(".")
        return Projection(self._by_kind[kind][int(expert)], None)

    @cached_property
    def _by_kind(self) -> dict[str, torch.Tensor]:
        """Each as [experts, outputs, inputs]."""
        experts, hidden = self._shape.experts, self._shape.hidden_size
        assert experts
        gate_up = self._tensors.read(f"{self._module}.gate_up_proj", experts.count, 2 * experts.size, hidden)
        down = self._tensors.read(f"{self._module}.down_proj", experts.count, hidden, experts.size)
        gate, up = gate_up.chunk(2, dim=1)
        return {"gate_proj": gate, "up_proj": up, "down_proj": down}
