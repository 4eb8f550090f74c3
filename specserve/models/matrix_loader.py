"""Reads matrices and norms from a checkpoint, and packs them for a backend."""

from collections.abc import Collection

import torch

from specserve.checkpoint.formats.base import Format
from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve.checkpoint.tensors import TensorReader
from specserve.distributed.tp_group import TPGroup
from specserve.errors import CheckpointError
from specserve.models.config import ModelConfig
from specserve.models.naming import Naming
from specserve.models.precision import Precision
from specserve_kernels.ops import Backend, Norm, Weight
from specserve_kernels.quantized import Matrix


class MatrixLoader:
    """The base of the loaders of a model, of a draft head and of one layer."""

    def __init__(
        self,
        tensors: TensorReader,
        layout: Format | None,
        model_config: ModelConfig,
        backend: Backend,
        precision: Precision,
        naming: Naming | None = None,
        tp_group: TPGroup | None = None,
    ) -> None:
        self._tensors, self._layout, self._model_config = tensors, layout, model_config
        self._backend, self._precision = backend, precision
        self._naming, self._tp_group = naming or Naming(), tp_group or TPGroup()

    @property
    def sources(self) -> tuple[TensorReader, Format | None, ModelConfig, Backend, Precision, Naming, TPGroup]:
        """The arguments for another loader of the same model."""
        return (
            self._tensors,
            self._layout,
            self._model_config,
            self._backend,
            self._precision,
            self._naming,
            self._tp_group,
        )

    def _norm(self, name: str, width: int, eps: float | None = None) -> Norm:
        weight = self._tensors.read(f"{self._naming(name)}.weight", width).to(self._backend.device, torch.float32)
        return Norm(weight + self._model_config.norm_offset, self._model_config.norm_eps if eps is None else eps)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        if self._layout is None:
            return self._tensors.read(f"{self._naming(name)}.weight", outputs, inputs)
        return self._layout.matrix(self._tensors, self._naming(name), outputs, inputs)

    def _pack(
        self,
        matrices: dict[str, Matrix],
        scheme: Scheme | None,
        bias: torch.Tensor | None = None,
        gated: bool = False,
        unrounded: Collection[str] = (),
    ) -> Weight:
        dtype = self._precision.dtype
        for name, part in matrices.items():
            if not isinstance(part, torch.Tensor):
                continue
            if scheme and name not in unrounded:
                matrices[name] = round_to_nearest(part.to(self._backend.device), scheme)
            elif dtype == torch.float16 != part.dtype and part.abs().max() > torch.finfo(dtype).max:
                raise CheckpointError(f"{name} has values beyond the range of float16; use the dtype bfloat16")
        return self._backend.pack([*matrices.values()], dtype, bias, gated, self._precision.round_activations)
