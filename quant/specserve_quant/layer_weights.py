"""One layer's weights: as the checkpoint stores them, and as FP32 copies that the quantizer overwrites."""

import torch

from specserve.checkpoint.tensors import TensorReader
from specserve.models.config import ModelConfig
from specserve.models.layer_loader import LayerLoader
from specserve.models.matrix_loader import MatrixLoader
from specserve.models.naming import Naming
from specserve.models.precision import Precision
from specserve.models.projection import Projection
from specserve_kernels.ops import Backend, Norm
from specserve_kernels.reference.backend import ReferenceBackend


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}"


def _model_loader(tensors: TensorReader, model: ModelConfig, naming: Naming, backend: Backend) -> MatrixLoader:
    return MatrixLoader(tensors, None, model, backend, Precision(torch.float32), naming)


def read_layer(tensors: TensorReader, model: ModelConfig, naming: Naming, index: int) -> dict[str, torch.Tensor]:
    """Checks the layer's tensors, and returns them by their names within it. They are views of the files."""
    shape, prefix = model.layers[index], layer_prefix(index)
    loader = LayerLoader(_model_loader(tensors, model, naming, ReferenceBackend()), prefix, shape)
    stored = {}
    for name in (*shape.matrices, *shape.routers):
        matrix, bias = loader.projection(name)
        assert isinstance(matrix, torch.Tensor)
        stored[f"{name}.weight"] = matrix
        if bias is not None:
            stored[f"{name}.bias"] = bias
    for name, norm in shape.norms.items():
        stored[f"{name}.weight"] = tensors.read(f"{naming(f'{prefix}.{name}')}.weight", norm.width)
    for name, sizes in shape.tensors.items():
        stored[name] = tensors.read(naming(f"{prefix}.{name}"), *sizes)
    return stored


class WorkingCopyLoader(LayerLoader):
    """Builds a layer as the server does, but around `copies`, so that it computes with whatever they hold."""

    def __init__(self, tensors: TensorReader, model: ModelConfig, naming: Naming, index: int, backend: Backend) -> None:
        super().__init__(_model_loader(tensors, model, naming, backend), layer_prefix(index), model.layers[index])
        self.stored = read_layer(tensors, model, naming, index)
        self.copies = {
            name: one.to(backend.device, torch.float32, copy=True, memory_format=torch.contiguous_format)
            for name, one in self.stored.items()
        }
        for name in self.shape.norms:
            self.copies[f"{name}.weight"].add_(model.norm_offset)

    def _norm(self, name: str, width: int, eps: float | None = None) -> Norm:
        weight = self.copies[f"{name.removeprefix(f'{self.prefix}.')}.weight"]
        return Norm(weight, self._model_config.norm_eps if eps is None else eps)

    def tensor(self, name: str) -> torch.Tensor:
        return self.copies[name]

    def projection(self, name: str) -> Projection:
        return Projection(self.copies[f"{name}.weight"], self.copies.get(f"{name}.bias"))
