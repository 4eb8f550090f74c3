"""A few layers in a model's shapes and number formats, with random weights. It needs only the model's config."""

from collections.abc import Collection
from dataclasses import replace

import torch

from specserve.checkpoint.dummy import RandomTensors
from specserve.checkpoint.folder import is_adapter, locate
from specserve.checkpoint.formats.base import Format
from specserve.checkpoint.peft_config import base_model
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.sources import Overrides
from specserve.checkpoint.tensors import FLOAT_TYPES, TensorReader
from specserve.config.engine import EngineConfig
from specserve.kernel_checks.harness import seeded
from specserve.kernel_checks.suites import ModelShapes
from specserve.kernel_checks.weights import DISTINCT_OUTPUTS, WeightFormat, random_sources, repeat_rows
from specserve.models import layer_shape as parts
from specserve.models.checkpoint import Checkpoint, read_model_config
from specserve.models.config import ModelConfig
from specserve.models.layers.gated_delta import BETAS, STEPS
from specserve.models.loaded import LoadedModel
from specserve.models.loader import WeightLoader
from specserve.models.naming import Naming
from specserve_kernels.ops import Backend
from specserve_kernels.quantized import Matrix


class ConfigOnly(Checkpoint):
    """It has neither weights nor a tokenizer."""

    def __init__(self, config: EngineConfig) -> None:
        self.name, self.is_dummy = config.model, True
        self.folder = locate(config.model, config.revision, weights=False, download_dir=config.download_dir)
        if is_adapter(self.folder):
            self.folder = locate(*base_model(self.folder), weights=False, download_dir=config.download_dir)
        self.config, self.model_config, self.format = read_model_config(self.folder, Overrides(config.hf_overrides))
        self.tensors, self.naming = RandomTensors(self.folder, torch.device("cpu")), Naming()


def some_layers(config: ModelConfig, most_parameters: int) -> ModelConfig:
    """One layer of each kind, and then as many more as stay within the parameters. The head is tied, to save memory."""
    kinds = [(layer.mixer, layer.feed_forward) for layer in config.layers]
    chosen = {kinds.index(kind) for kind in kinds}
    count = most_parameters * len(kinds) // config.layer_parameters
    others = [number for number in range(len(kinds)) if number not in chosen]
    numbers = sorted([*chosen, *others[: max(0, count - len(chosen))]])
    return replace(config, layers=tuple(config.layers[number] for number in numbers), tied_head=True)


class _RepeatedMatrices(Format):
    """Drawing and quantizing billions of numbers would take minutes, so each matrix repeats a few rows."""

    names = ("random",)

    def __init__(self, shapes: ModelShapes, device: torch.device) -> None:
        self._shapes, self._device, self._generator = shapes, device, seeded()
        self._distinct: dict[tuple[WeightFormat, int], Matrix] = {}

    def stated_scheme(self, layer: str) -> Scheme | None:
        return self._format_of(layer).scheme

    def stacked_matrices(self, tensors: TensorReader, name: str, count: int, outputs: int, inputs: int) -> list[Matrix]:
        return [self._quantized(tensors, name, outputs, inputs)] * count

    def _format_of(self, layer: str) -> WeightFormat:
        is_plain = ".layers." not in layer or layer.endswith((parts.ROUTER, parts.SHARED_GATE, BETAS, STEPS))
        return self._shapes.plain_format if is_plain else self._shapes.format_of(layer)

    def _quantized(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> Matrix:
        form = self._format_of(layer)
        if (form, inputs) not in self._distinct:
            self._distinct[form, inputs] = form.random_matrix(2 * DISTINCT_OUTPUTS, inputs, self._generator)
        sources = random_sources(max(outputs, 2 * DISTINCT_OUTPUTS), 2 * DISTINCT_OUTPUTS, self._generator)
        return repeat_rows(self._distinct[form, inputs], sources[:outputs], self._device)


class _RepeatedTensors(RandomTensors):
    def __init__(self, checkpoint: Checkpoint, matrices: _RepeatedMatrices, device: torch.device) -> None:
        super().__init__(checkpoint.folder, device)
        self._matrices = matrices

    def read(self, name: str, *shape: int, types: Collection[torch.dtype] = FLOAT_TYPES) -> torch.Tensor:
        if len(shape) != 2 or name.endswith("_bias"):  # the biases of stacked experts
            return super().read(name, *shape, types=types)
        embedding = self._matrices.matrix(self, name, *shape)
        assert isinstance(embedding, torch.Tensor)
        return embedding


def load_random(checkpoint: Checkpoint, shapes: ModelShapes, layers: ModelConfig, backend: Backend) -> LoadedModel:
    matrices = _RepeatedMatrices(shapes, backend.device)
    tensors = _RepeatedTensors(checkpoint, matrices, backend.device)
    loader = WeightLoader(tensors, matrices, layers, backend, replace(shapes.precision, layers=None))
    return LoadedModel(layers, loader.load(f"{len(layers.layers)} random layers"), backend, shapes.kv_dtype)


def with_two_layers(model: LoadedModel) -> LoadedModel:
    """The last layer skips most of its work for tokens without logits, so a single one would test little."""
    config, decoder = model.model_config, model.decoder
    if len(config.layers) > 1:
        return model
    doubled = replace(config, layers=2 * config.layers)
    return replace(model, model_config=doubled, decoder=replace(decoder, layers=2 * decoder.layers))
