"""A checkpoint that has been found and checked, before its weights are loaded."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from specserve.checkpoint.digests import ChangedFileError, unchanged_files
from specserve.checkpoint.dummy import RandomMatrices, RandomTensors
from specserve.checkpoint.folder import ADAPTER_CONFIG, has_tokenizer, is_adapter, locate, read_config_json
from specserve.checkpoint.formats import MODELOPT_FILE, SIDE_FILES, detect_format
from specserve.checkpoint.formats.base import Format
from specserve.checkpoint.generation_defaults import read_eos_tokens, read_generation_config
from specserve.checkpoint.merged import MergedTensors, base_digests
from specserve.checkpoint.peft import read_adapter
from specserve.checkpoint.peft_config import base_model, saved_template
from specserve.checkpoint.read_ahead import reading_ahead
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.sources import Overrides, TokenizerSource
from specserve.checkpoint.tensors import FLOAT_TYPES, TensorReader
from specserve.distributed.tp_group import TPGroup
from specserve.errors import CheckpointError
from specserve.models.config import ModelConfig
from specserve.models.decoder import Decoder
from specserve.models.families import parse_model_config
from specserve.models.loader import WeightLoader
from specserve.models.lora import LoraBank, LoraLimits
from specserve.models.naming import EMBEDDING, FINAL_NORM, HEAD, Naming
from specserve.models.precision import Precision
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_kernels.ops import Backend

CONFIG_FILES = ("config.json", "generation_config.json", *SIDE_FILES, MODELOPT_FILE)


def _bytes_each(scheme: Scheme | None, dtype: torch.dtype) -> float:
    if scheme is None:
        return dtype.itemsize
    return scheme.bits / 8 + (1 if scheme.is_fp4 else 4) / (scheme.group_size or 256)


def read_model_config(
    folder: Path, overrides: Overrides | None = None
) -> tuple[dict[str, Any], ModelConfig, Format | None]:
    """Raises for a model that is not supported. It needs no weights, so it runs before they are downloaded."""
    config = (overrides or Overrides()).applied_to(read_config_json(folder))
    return config, parse_model_config(config, folder / "config.json"), detect_format(folder)


class Checkpoint:
    def __init__(
        self,
        name: str,
        revision: str | None = None,
        is_dummy: bool = False,
        vet: Callable[["Checkpoint"], None] = lambda checkpoint: None,
        overrides: Overrides | None = None,
    ) -> None:
        """`vet` sees all but the tensors, before any weights are downloaded.

        A PEFT adapter stands for its base model with the adapter merged in. `config_folder` and `base_name` are then
        the base model's.
        """
        self.name, self.is_dummy, self._overrides = name, is_dummy, overrides or Overrides()
        cache = self._overrides.download_dir
        self.folder = locate(name, revision, lambda folder: self._find_model(folder, vet), not is_dummy, cache)
        pinned = self._overrides.pinned_files
        expected = pinned.weights if pinned else None
        adapter = read_adapter(self.folder) if self.is_adapter and not is_dummy else None
        if adapter and expected:
            expected = base_digests(expected, adapter)
        self.tensors = (
            RandomTensors(self.config_folder, torch.device("cpu"))
            if is_dummy
            else TensorReader(self.config_folder, expected)
        )
        found = (naming for naming in self.model_config.namings if f"{naming(FINAL_NORM)}.weight" in self.tensors)
        # A quantization config lists modules by the family's own names, so random weights need those too.
        self.naming = Naming() if is_dummy and not self.format else next(found, self.model_config.namings[0])
        if adapter:
            ends = f"{self.naming(EMBEDDING)}.weight", f"{self.naming(HEAD)}.weight"
            tied = ends if self.model_config.tied_head else None
            self.tensors = MergedTensors(self.tensors, adapter, tied, self.naming.foreign)

    def _find_model(self, folder: Path, vet: Callable[["Checkpoint"], None]) -> None:
        self.is_adapter, self.base_name = is_adapter(folder), self.name
        if not self.is_adapter:
            self._describe(folder, folder)
            vet(self)
            return
        self.base_name, revision = base_model(folder)
        if self._overrides.chat_template is None and not (self._overrides.tokenizer or has_tokenizer(folder)):
            self._overrides = replace(self._overrides, chat_template=saved_template(folder))

        def describe(base_folder: Path) -> None:
            self._describe(base_folder, folder if has_tokenizer(folder) else base_folder)
            if self.format:
                raise CheckpointError("it is quantized, so nothing can be merged into it")
            vet(self)

        try:
            locate(self.base_name, revision, describe, not self.is_dummy, self._overrides.download_dir)
        except ChangedFileError:
            raise
        except CheckpointError as error:
            raise CheckpointError(
                f"{self.name} is a PEFT adapter for {self.base_name}, which cannot be used: {error}. Name a 16-bit "
                f"model as base_model_name_or_path in {ADAPTER_CONFIG}, or serve a base model with this in "
                "--lora-modules"
            ) from error

    def _describe(self, folder: Path, tokenizer_folder: Path) -> None:
        name, is_dummy, overrides = self.name, self.is_dummy, self._overrides
        pinned, self.config_folder = overrides.pinned_files, folder
        with unchanged_files(folder, CONFIG_FILES, pinned.config_files if pinned else None) as self.config_digests:
            self.config, self.model_config, self.format = read_model_config(folder, overrides)
            self.generation_config = read_generation_config(folder)
        eos_sources = (overrides.config, self.generation_config, self.config, self.config.get("text_config") or {})
        if overrides.tokenizer not in (None, name):
            tokenizer_folder = locate(str(overrides.tokenizer), weights=False, download_dir=overrides.download_dir)
        stand_in_size = self.model_config.vocab_size if is_dummy else None
        digests = pinned.tokenizer_files if pinned else None
        source = TokenizerSource(tokenizer_folder, self.config, overrides.chat_template, stand_in_size, digests)
        self.tokenizer = Tokenizer(source)
        self._eos_tokens = read_eos_tokens(name, eos_sources, self.tokenizer.eos_token_id)
        # Embeddings are often padded past the tokenizer's last id. Those rows are no tokens.
        self.num_tokens = min(self.tokenizer.size, self.model_config.vocab_size)

    @property
    def is_local(self) -> bool:
        return Path(self.name).expanduser().is_dir()

    @property
    def portable_name(self) -> str:
        """Its hub id, or a path that holds in any working directory."""
        return str(self.folder.absolute()) if self.is_local else self.name

    def eos_tokens(self) -> frozenset[int]:
        return self._eos_tokens

    def dtype(self, requested: str = "auto") -> torch.dtype:
        if requested != "auto":
            dtype: torch.dtype = getattr(torch, requested)
            return dtype
        if self.model_config.dtype in FLOAT_TYPES:
            return self.model_config.dtype
        return self.tensors.read(f"{self.naming(FINAL_NORM)}.weight", self.model_config.hidden_size).dtype

    def weight_bytes(self, precision: Precision) -> int:
        """An estimate of what `load_weights` takes."""
        if self.format and self.is_dummy:
            return self._stated_bytes(self.format, precision.dtype)
        if self.format:
            not_loaded = sum(map(self.tensors.nbytes, self.naming.foreign_in(self.tensors)))
            return sum(path.stat().st_size for path in self.tensors.files) - not_loaded
        layers = self.model_config.layer_parameters * _bytes_each(precision.layers, precision.dtype)
        further_rows = len(precision.short_vocab)
        if isinstance(self.tensors, MergedTensors) and self.tensors.unties_head:
            further_rows += self.model_config.vocab_size
        tables = self.model_config.vocab_parameters + further_rows * self.model_config.hidden_size
        return int(layers + tables * _bytes_each(precision.vocab, precision.dtype))

    def _stated_bytes(self, layout: Format, dtype: torch.dtype) -> int:
        config = self.model_config
        table = config.vocab_size * config.hidden_size
        sizes = {} if config.tied_head else {HEAD: table}
        for number, layer in enumerate(config.layers):
            sizes |= {f"model.layers.{number}.{name}": one.inputs * one.outputs for name, one in layer.matrices.items()}
        schemes = {name: layout.expected_scheme(self.naming(name)) for name in sizes}
        matrices = sum(size * _bytes_each(schemes[name], dtype) for name, size in sizes.items())
        return int(matrices + (table + config.per_layer_parameters) * dtype.itemsize)

    def load_weights(
        self,
        backend: Backend,
        precision: Precision,
        workers: int = 1,
        tp_group: TPGroup | None = None,
        lora: LoraLimits | None = None,
    ) -> Decoder:
        """`workers` bounds the files that are read at once."""
        bank = LoraBank(backend.lora_ops, lora, precision.dtype) if lora else None
        with reading_ahead([] if self.is_dummy else self.tensors.files[1:], workers - 1):
            return self.loader(backend, precision, tp_group).load(self.name, bank)

    def loader(self, backend: Backend, precision: Precision, tp_group: TPGroup | None = None) -> WeightLoader:
        tensors = RandomTensors(self.folder, backend.device) if self.is_dummy else self.tensors
        layout = RandomMatrices(self.format, backend.device) if self.is_dummy and self.format else self.format
        return WeightLoader(tensors, layout, self.model_config, backend, precision, self.naming, tp_group)

    def check_can_draft_for(self, target: "Checkpoint") -> None:
        """Added tokens may differ, as they do between Llama 3 and 3.2: that costs a rare guess at worst."""
        own = self.tokenizer.vocab()
        for piece, token in target.tokenizer.vocab().items():
            if own.get(piece) != token and token not in target.tokenizer.added_tokens:
                raise CheckpointError(
                    f"{self.name} cannot draft for {target.name}: their tokenizers differ "
                    f"({piece!r} is {token} in the target and {own.get(piece, 'missing')} in the drafter)"
                )
        if self.model_config.vocab_size < target.num_tokens:
            raise CheckpointError(
                f"{self.name} cannot draft for {target.name}: it embeds {self.model_config.vocab_size} tokens, "
                f"and the target has {target.num_tokens}"
            )
