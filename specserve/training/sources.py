"""A drafter that exists as files, as the trainer needs it: plain tensors, and the server's own loader for them."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import torch

from specserve.checkpoint.folder import read_json
from specserve.checkpoint.tensors import FLOAT_TYPES, TensorReader, TensorsInMemory
from specserve.checkpoint.writing import copy_companions, write_json
from specserve.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.config import ModelConfig
from specserve.models.heads.config import ADAPTED_MTP, HeadConfig
from specserve.models.heads.mtp import MtpLoader, MtpNames, mtp_config
from specserve.models.heads.weights import HeadLoader
from specserve.models.loaded import LoadedModel
from specserve.models.loader import WeightLoader
from specserve.models.precision import Precision
from specserve.startup.drafter_plans import DrafterPlan, DraftModelPlan
from specserve.startup.head_plans import HeadPlan, MtpPlan
from specserve.training.unrolling import Drafter
from specserve_kernels.ops import Weight
from specserve_kernels.reference.autograd import AutogradBackend
from specserve_kernels.reference.backend import DenseWeight

Tensors = Mapping[str, torch.Tensor]

CHAIN_DEPTH = 3  # of the drafts that are trained and measured; a head then also guesses well beyond
_CODES = ("weight", "weight_packed", "qweight")  # what the formats call a matrix
_AS_STORED = Precision(torch.float32)  # `AutogradBackend` converts nothing


class Source(ABC):
    kind: str
    model_config: ModelConfig
    hidden_layers: list[int]  # of the target, in rising order
    depth = CHAIN_DEPTH
    rows_per_root = 1.6  # that its layers compute in training, since only right guesses are followed
    epochs = 3.0  # over the replies, that make the best use of the time

    @abstractmethod
    def read(self) -> dict[str, torch.Tensor]:
        """All that is saved again, unquantized."""

    @abstractmethod
    def loader(self, tensors: Tensors, backend: AutogradBackend) -> Callable[[], Drafter]:
        """A loader may compute on the tensors, so the function is called for each pass that needs gradients."""

    @abstractmethod
    def write_settings(self, folder: Path) -> None: ...

    def trainable(self, tensors: Tensors) -> list[str]:
        """The last are dropped if memory is short. Tables and routed experts see too few tokens each to learn."""
        fixed = ("embed_tokens", "lm_head", ".experts.", "verifier_", "_scale", "layer_scalar", "inv_freq")
        names = [name for name, tensor in tensors.items() if tensor.dtype in FLOAT_TYPES]
        return [name for name in names if not any(part in name for part in fixed)]


def source_of(plan: DrafterPlan, target: Checkpoint) -> Source:
    match plan:
        case HeadPlan():
            return HeadSource(plan.folder, plan.head, target)
        case MtpPlan():
            return MtpSource(plan.names, plan.adapted, target)
        case DraftModelPlan():
            return DraftModelSource(plan.checkpoint)
    raise ConfigError(f"{plan.label} attends to the model's own KV cache, and cannot be trained; use --from none")


def target_ends(target: Checkpoint, backend: AutogradBackend) -> LoadedModel:
    """Its embedding, its final norm and its head."""
    return LoadedModel(target.model_config, target.loader(backend, _AS_STORED).load_ends(), backend, torch.float32)


def dense_matrix(weight: Weight) -> torch.Tensor:
    assert isinstance(weight, DenseWeight)
    return weight.parts[0].matrix


def _all_of(reader: TensorReader) -> dict[str, torch.Tensor]:
    return {name: reader.view(name) for name in reader}


class HeadSource(Source):
    def __init__(self, folder: Path, config: HeadConfig, target: Checkpoint) -> None:
        self._folder, self._config, self._target = folder, config, target
        self._stated = read_json(folder / "config.json")
        self.kind, self.model_config, self.hidden_layers = (
            config.kind,
            config.model_config,
            sorted({*config.aux_layers}),
        )
        if config.block_size:
            self.depth, self.rows_per_root = config.block_size - (not config.sample_from_anchor), 2.0

    def read(self) -> dict[str, torch.Tensor]:
        tensors = _all_of(TensorReader(self._folder))
        if self._config.shares_embedding:
            # speculators 0.9 runs with uninitialized memory unless the file has a copy, and a fine-tune has its own.
            ends = target_ends(self._target, AutogradBackend(torch.device("cpu")))
            tensors["embed_tokens.weight"] = dense_matrix(ends.decoder.embedding)
        return tensors

    def loader(self, tensors: Tensors, backend: AutogradBackend) -> Callable[[], Drafter]:
        ends = target_ends(self._target, backend)
        return lambda: HeadLoader(TensorsInMemory(self._folder, tensors), self._config, ends, _AS_STORED).load_head()

    def write_settings(self, folder: Path) -> None:
        stated = json.loads(json.dumps(self._stated))
        if verifier := (stated.get("speculators_config") or {}).get("verifier"):
            verifier["name_or_path"] = self._target.portable_name
        write_json(folder / "config.json", stated)
        copy_companions(self._folder, self._folder, folder, further=("*.py",))  # its config may name its own code


class MtpSource(Source):
    kind = "mtp"

    def __init__(self, names: MtpNames, adapted: TensorReader | None, target: Checkpoint) -> None:
        self._names, self._adapted, self._target = names, adapted, target
        self.model_config, self.hidden_layers = mtp_config(target), [len(target.model_config.layers)]

    def read(self) -> dict[str, torch.Tensor]:
        if self._adapted:
            return _all_of(self._adapted)
        target, modules = self._target, tuple(f"{self._target.naming(name)}." for name in self._names)
        tensors = {name: target.tensors.view(name) for name in target.tensors if name.startswith(modules)}
        tensors |= self._dequantized()
        # What the loader leaves unread are the scales, and DeepSeek's copies of the embedding and the head.
        reader, backend = TensorsInMemory(target.folder, tensors), AutogradBackend(torch.device("cpu"))
        MtpLoader(target, backend, _AS_STORED, reader).load_mtp(self._names, target_ends(target, backend))
        return {name: tensor for name, tensor in tensors.items() if name not in reader.unread}

    def loader(self, tensors: Tensors, backend: AutogradBackend) -> Callable[[], Drafter]:
        target, ends = self._target, target_ends(self._target, backend)
        loader = MtpLoader(target, backend, _AS_STORED, TensorsInMemory(target.folder, tensors))
        return lambda: loader.load_mtp(self._names, ends)

    def write_settings(self, folder: Path) -> None:
        write_json(folder / "config.json", {"model_type": ADAPTED_MTP})

    def _dequantized(self) -> dict[str, torch.Tensor]:
        target, (layer,), hidden = self._target, self.model_config.layers, self.model_config.hidden_size
        shapes = {f"{self._names.layer}.{name}": (one.outputs, one.inputs) for name, one in layer.matrices.items()}
        plain = {}
        for name, shape in (shapes | {self._names.input_projection: (hidden, 2 * hidden)}).items():
            module = target.naming(name)
            if target.format and any(f"{module}.{part}" in target.tensors for part in _CODES):
                matrix = target.format.matrix(target.tensors, module, *shape)
                plain[f"{module}.weight"] = (
                    matrix if isinstance(matrix, torch.Tensor) else matrix.dequantize().bfloat16()
                )
        return plain


class DraftModelSource(Source):
    # It computes the prompts in full, but takes gradients through only half of its layers.
    kind, rows_per_root, epochs = "draft_model", 1.0, 1.3

    def __init__(self, checkpoint: Checkpoint) -> None:
        if checkpoint.format:
            raise ConfigError(
                f"{checkpoint.name} is quantized; train its original, which the server quantizes as it loads it"
            )
        self._checkpoint, self.model_config, self.hidden_layers = checkpoint, checkpoint.model_config, []

    def read(self) -> dict[str, torch.Tensor]:
        return _all_of(self._checkpoint.tensors)

    def trainable(self, tensors: Tensors) -> list[str]:
        """The later half of its layers, which learn about as much from a token as all do, in two thirds of the time."""
        names, naming, count = super().trainable(tensors), self._checkpoint.naming, len(self.model_config.layers)
        prefixes = (naming(f"model.layers.{layer}.") for layer in reversed(range(count // 2, count)))
        return [name for prefix in prefixes for name in names if name.startswith(prefix)]

    def loader(self, tensors: Tensors, backend: AutogradBackend) -> Callable[[], Drafter]:
        checkpoint, config = self._checkpoint, self.model_config
        reader = TensorsInMemory(checkpoint.folder, tensors)
        loader = WeightLoader(reader, None, config, backend, _AS_STORED, checkpoint.naming)
        ends = loader.load_ends()

        def load() -> LoadedModel:
            layers = [loader.load_layer(f"model.layers.{number}", shape) for number, shape in enumerate(config.layers)]
            return LoadedModel(config, replace(ends, layers=layers), backend, torch.float32, is_drafter=True)

        return load

    def write_settings(self, folder: Path) -> None:
        copy_companions(
            self._checkpoint.config_folder, self._checkpoint.tokenizer.source.folder, folder, further=("config.json",)
        )
