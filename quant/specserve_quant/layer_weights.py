"""One layer's weights: as the checkpoint stores them, and as FP32 copies that the quantizer overwrites."""

from collections.abc import Mapping
from typing import cast

import torch

from specserve.checkpoint.formats.base import Format
from specserve.checkpoint.tensors import TensorReader
from specserve.models.config import ModelConfig
from specserve.models.layer_loader import LayerLoader
from specserve.models.matrix_loader import MatrixLoader
from specserve.models.naming import Naming
from specserve.models.precision import Precision
from specserve.models.projection import Projection
from specserve_kernels.ops import Backend, Norm
from specserve_kernels.quantized import Matrix
from specserve_kernels.reference.backend import ReferenceBackend


def layer_prefix(index: int) -> str:
    return f"model.layers.{index}"


def _model_loader(
    tensors: TensorReader, model: ModelConfig, naming: Naming, backend: Backend, layout: Format | None = None
) -> MatrixLoader:
    return MatrixLoader(tensors, layout, model, backend, Precision(torch.float32), naming)


def read_stored_layer(
    tensors: TensorReader, layout: Format | None, model: ModelConfig, naming: Naming, index: int
) -> dict[str, Matrix]:
    """Checks the layer's tensors, and returns them by their names within it. Plain ones are views of the files."""
    shape, prefix = model.layers[index], layer_prefix(index)
    loader = LayerLoader(_model_loader(tensors, model, naming, ReferenceBackend(), layout), prefix, shape)
    stored: dict[str, Matrix] = {}
    for name in (*shape.matrices, *shape.routers):
        stored[f"{name}.weight"], bias, _ = loader.projection(name)
        if bias is not None:
            stored[f"{name}.bias"] = bias
    for name, norm in shape.norms.items():
        stored[f"{name}.weight"] = tensors.read(f"{naming(f'{prefix}.{name}')}.weight", norm.width)
    for name, sizes in shape.tensors.items():
        stored[name] = tensors.read(naming(f"{prefix}.{name}"), *sizes)
    return stored


def read_layer(tensors: TensorReader, model: ModelConfig, naming: Naming, index: int) -> dict[str, torch.Tensor]:
    """Of a checkpoint that is not quantized."""
    return cast(dict[str, torch.Tensor], read_stored_layer(tensors, None, model, naming, index))


class GivenWeightsLoader(LayerLoader):
    """Builds a layer as the server does, but around `copies`, so that it computes with whatever they hold.

    They are on the device, and those of norms include the offset.
    """

    def __init__(
        self,
        tensors: TensorReader,
        model: ModelConfig,
        naming: Naming,
        index: int,
        backend: Backend,
        copies: Mapping[str, torch.Tensor],
    ) -> None:
        super().__init__(_model_loader(tensors, model, naming, backend), layer_prefix(index), model.layers[index])
        self.copies = copies

    def _norm(self, name: str, width: int, eps: float | None = None) -> Norm:
        weight = self.copies[f"{name.removeprefix(f'{self.prefix}.')}.weight"]
        return Norm(weight, self._model_config.norm_eps if eps is None else eps)

    def tensor(self, name: str) -> torch.Tensor:
        return self.copies[name]

    def projection(self, name: str) -> Projection:
        return Projection(self.copies[f"{name}.weight"], self.copies.get(f"{name}.bias"))


class WorkingCopyLoader(GivenWeightsLoader):
    def __init__(self, tensors: TensorReader, model: ModelConfig, naming: Naming, index: int, backend: Backend) -> None:
        self.stored = read_layer(tensors, model, naming, index)
        copies = {
            name: one.to(backend.device, torch.float32, copy=True, memory_format=torch.contiguous_format)
            for name, one in self.stored.items()
        }
        for name in model.layers[index].norms:
            copies[f"{name}.weight"].add_(model.norm_offset)
        super().__init__(tensors, model, naming, index, backend, copies)
