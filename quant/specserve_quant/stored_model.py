"""A quantized model in the workspace: an entry for each layer and for the head, in the form that is published."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch

from specserve.checkpoint.formats import read_format
from specserve.checkpoint.formats.base import Format
from specserve.checkpoint.tensors import TensorsInMemory
from specserve.checkpoint.workspace import Workspace
from specserve.models.naming import HEAD
from specserve_kernels.quantized import Matrix, QuantizedMatrix
from specserve_quant import stored_form
from specserve_quant.job import Job
from specserve_quant.layer_weights import layer_prefix, read_stored_layer
from specserve_quant.ledger import LayerResult


class StoredModel:
    def __init__(self, job: Job, workspace: Workspace, prefix: str = "") -> None:
        """`prefix` sets its entries apart from those of other models in the workspace."""
        self.job, self.source, self.workspace, self.prefix = job, job.source, workspace, prefix

    def __contains__(self, entry: str) -> bool:
        return self.prefix + entry in self.workspace

    def save(self, entry: str, tensors: Mapping[str, torch.Tensor], notes: Any = None) -> None:
        self.workspace.save(self.prefix + entry, tensors, notes)

    def load(self, entry: str) -> tuple[dict[str, torch.Tensor], Any]:
        return self.workspace.load(self.prefix + entry)

    def load_one(self, entry: str, name: str) -> torch.Tensor:
        return self.workspace.load_one(self.prefix + entry, name)

    def delete(self, entry: str) -> None:
        self.workspace.delete(self.prefix + entry)

    def discard(self) -> None:
        """Frees the space of its weights. Its notes stay, so that a resumed run need not make it again."""
        for entry in ("streams", "head", *(f"layer-{index}" for index in range(len(self.source.config.layers)))):
            self.delete(entry)

    def save_layer(self, index: int, result: LayerResult) -> None:
        job, naming = self.job, self.source.naming
        new = dict(stored_form.kv_scales(result) if job.calibrates_kv else ())
        if job.scheme:
            new |= stored_form.layer_tensors(result, naming, job.writer, job.layer_schemes(index))
        kept = {} if job.scheme else self.source.layer_tensors(index)
        named = {naming(f"{layer_prefix(index)}.{name}"): tensor for name, tensor in new.items()}
        self.save(f"layer-{index}", kept | named)

    def save_head(self, head: QuantizedMatrix) -> None:
        name, job = self.source.naming(HEAD), self.job
        self.save("head", stored_form.matrix_tensors(name, head, job.writer, job.scheme_of(HEAD)))

    def layer_weights(self, index: int) -> dict[str, Matrix]:
        """As the server reads them, by their names within the layer."""
        source = self.source
        return read_stored_layer(self._reader(f"layer-{index}"), self._format, source.config, source.naming, index)

    def head(self) -> Matrix:
        if not self.job.quantizes_head:
            return self.source.head
        return self._format.matrix(self._reader("head"), self.source.naming(HEAD), *self.source.head.shape)

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The whole checkpoint."""
        yield from self.source.tensors_before_layers()
        for index in range(len(self.source.config.layers)):
            yield from self.load(f"layer-{index}")[0].items()
        yield from self.source.tensors_after_layers()
        yield from (self.load("head")[0] if self.job.quantizes_head else self.source.head_tensors()).items()

    @cached_property
    def _format(self) -> Format:
        return read_format(self.job.config())

    def _reader(self, entry: str) -> TensorsInMemory:
        return TensorsInMemory(self.workspace.out, self.load(entry)[0])
