"""One layer's weights: as the checkpoint stores them, and as FP32 copies that the quantizer overwrites."""

from collections.abc import Mapping, Sequence

import torch

from specserve.checkpoint.tensors import TensorReader
from specserve.models.config import ModelConfig
from specserve.models.layer_shape import ROUTER, LayerShape, MatrixShape, MlpNames
from specserve.models.layers.mlp import DenseMLP
from specserve.models.loader import Projection, WeightLoader
from specserve.models.naming import Naming
from specserve.models.precision import Precision
from specserve_kernels.ops import Backend, Norm


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}"


def read_layer(tensors: TensorReader, model: ModelConfig, naming: Naming, index: int) -> dict[str, torch.Tensor]:
    """Checks the layer's tensors, and returns them by their names within it. They are views of the files."""
    shape, prefix = model.layers[index], layer_prefix(index)
    router = {ROUTER: MatrixShape(shape.hidden_size, shape.experts.count, False)} if shape.experts else {}
    stored = {}
    for name, matrix in {**shape.matrices, **router}.items():
        holder, outputs, own = (name, matrix.outputs, slice(None)) if name == ROUTER else naming.holder(shape, name)
        holder = naming(f"{prefix}.{holder}")
        stored[f"{name}.weight"] = tensors.read(f"{holder}.weight", outputs, matrix.inputs)[own]
        if matrix.has_bias:
            stored[f"{name}.bias"] = tensors.read(f"{holder}.bias", outputs)[own]
    for name, norm in shape.norms.items():
        stored[f"{name}.weight"] = tensors.read(f"{naming(f'{prefix}.{name}')}.weight", norm.width)
    return stored


class WorkingCopyLoader(WeightLoader):
    """Builds a layer as the server does, but around `copies`, so that it computes with whatever they hold."""

    def __init__(self, tensors: TensorReader, model: ModelConfig, naming: Naming, index: int, backend: Backend) -> None:
        super().__init__(tensors, None, model, backend, Precision(torch.float32), naming)
        self.prefix, self.stored = layer_prefix(index), read_layer(tensors, model, naming, index)
        self.copies = {name: one.to(backend.device, torch.float32, copy=True) for name, one in self.stored.items()}
        for name in model.layers[index].norms:
            self.copies[f"{name}.weight"].add_(model.norm_offset)
        self.mlps: dict[MlpNames, DenseMLP] = {}  # each expert too, which a `MoE` holds only as part of a stack

    def _weight(self, full_name: str) -> torch.Tensor:
        return self.copies[f"{full_name.removeprefix(f'{self.prefix}.')}.weight"]

    def _norm(self, name: str, width: int, eps: float | None = None) -> Norm:
        return Norm(self._weight(name), self._model_config.norm_eps if eps is None else eps)

    def _matrix(self, name: str, outputs: int, inputs: int) -> torch.Tensor:
        return self._weight(name)

    def _projection(self, prefix: str, shape: LayerShape, name: str) -> Projection:
        return Projection(self.copies[f"{name}.weight"], self.copies.get(f"{name}.bias"))

    def _mlps(
        self, prefix: str, shape: LayerShape, mlps: Sequence[MlpNames], norms: Mapping[str, Norm]
    ) -> list[DenseMLP]:
        loaded = super()._mlps(prefix, shape, mlps, norms)
        self.mlps.update(zip(mlps, loaded, strict=True))
        return loaded
