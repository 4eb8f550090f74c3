"""Reads single experts from a checkpoint that stores all of a layer's experts in two tensors."""

from collections.abc import Sequence
from functools import cached_property

from specserve.checkpoint.formats.base import Format
from specserve.checkpoint.tensors import TensorReader
from specserve.models.layer_shape import EXPERTS, LayerShape, MoEConfig
from specserve.models.projection import Projection
from specserve_kernels.quantized import Matrix


class StackedExperts:
    """Each tensor is read once, since a reader that checks digests copies and hashes it every time."""

    def __init__(self, tensors: TensorReader, layout: Format | None, module: str, shape: LayerShape) -> None:
        self._tensors, self._layout, self._module, self._shape = tensors, layout, module, shape

    def __contains__(self, name: str) -> bool:
        """Whether that matrix is stacked. A quantizer may have stored the experts of any family one by one."""
        if not name.startswith(f"{EXPERTS}."):
            return False
        if self._experts.is_interleaved:
            return f"{self._module}.0.down_proj.bias" not in self._tensors
        return any(f"{self._module}.gate_up_proj{suffix}" in self._tensors for suffix in ("", "_packed"))

    def projection(self, name: str) -> Projection:
        expert, kind = name.removeprefix(f"{EXPERTS}.").split(".")
        if kind == "down_proj":
            return self._downs[int(expert)]
        part, size = ("gate_proj", "up_proj").index(kind), self._experts.size
        rows = slice(part, None, 2) if self._experts.is_interleaved else slice(part * size, (part + 1) * size)
        return self._gate_ups[int(expert)].rows(rows)

    @property
    def _experts(self) -> MoEConfig:
        assert self._shape.experts
        return self._shape.experts

    @cached_property
    def _gate_ups(self) -> list[Projection]:
        return self._read("gate_up_proj", 2 * self._experts.size, self._shape.hidden_size)

    @cached_property
    def _downs(self) -> list[Projection]:
        return self._read("down_proj", self._shape.hidden_size, self._experts.size)

    def _read(self, kind: str, outputs: int, inputs: int) -> list[Projection]:
        name, count = f"{self._module}.{kind}", self._experts.count
        biases = self._tensors.read(f"{name}_bias", count, outputs) if self._experts.has_bias else [None] * count
        return [Projection(one, bias) for one, bias in zip(self._matrices(name, outputs, inputs), biases, strict=True)]

    def _matrices(self, name: str, outputs: int, inputs: int) -> Sequence[Matrix]:
        tensors, count = self._tensors, self._experts.count
        if self._layout and (quantized := self._layout.stacked_matrices(tensors, name, count, outputs, inputs)):
            return quantized
        if self._experts.is_interleaved:
            return tensors.read(name, count, inputs, outputs).mT.unbind()
        return tensors.read(name, count, outputs, inputs).unbind()
