"""Reads a LoRA adapter from a folder that PEFT has saved."""

import hashlib
import io
import json
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError

from specserve.checkpoint.digests import ChangedFileError
from specserve.checkpoint.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapters_below, locate
from specserve.checkpoint.peft_config import module_scale, read_adapter_config
from specserve.checkpoint.tensors import FLOAT_TYPES
from specserve.config.lora import AdapterSource, PinnedAdapter
from specserve.errors import CheckpointError

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<embedding>embedding_)?(?P<factor>[AB])(\.weight)?")
_WRAPPERS = re.compile(r"^(?:(?:base_model|model|language_model)\.)*")


class LoraUpdate(NamedTuple):
    """A module's weight gains `scale * up @ down`."""

    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank]
    scale: float

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]


@dataclass(frozen=True)
class PeftAdapter:
    """Its modules and tensors go by their `bare_name`."""

    folder: Path
    digest: str  # of the very bytes that were read
    updates: dict[str, LoraUpdate]
    replacements: dict[str, torch.Tensor]  # whole tensors, as of `modules_to_save`

    @property
    def files(self) -> list[Path]:
        return [self.folder / ADAPTER_CONFIG, _weights_file(self.folder)]

    @property
    def pinned(self) -> PinnedAdapter:
        return PinnedAdapter(self.folder.absolute(), self.digest)


def bare_name(name: str) -> str:
    """A name without its wrappers, which differ between a model's files, its classes and transformers' versions."""
    return _WRAPPERS.sub("", name)


def find_adapter(source: AdapterSource, download_dir: str | None = None) -> PeftAdapter:
    """From a folder or a hub id. One that is pinned must not have changed."""
    if isinstance(source, str):
        return read_adapter(locate(source, vet=_require_adapter, download_dir=download_dir))
    adapter = read_adapter(source.folder)
    if adapter.digest != source.digest:
        raise ChangedFileError(source.folder)
    return adapter


def _require_adapter(folder: Path) -> None:
    if not (folder / ADAPTER_CONFIG).exists():
        raise CheckpointError(f"{folder} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter{adapters_below(folder)}")
    read_adapter_config(folder)


def read_adapter(folder: Path) -> PeftAdapter:
    config, path = read_adapter_config(folder), _weights_file(folder)
    try:
        content = path.read_bytes()
        is_pickled = path.suffix != ".safetensors"
        tensors = (
            torch.load(io.BytesIO(content), "cpu", weights_only=True) if is_pickled else safetensors.torch.load(content)
        )
    except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"cannot read the weights in {path}: {error}") from error
    if not (isinstance(tensors, dict) and all(map(torch.is_tensor, tensors.values()))):
        raise CheckpointError(f"{path} must hold only tensors, by their names")
    updates, replacements = _sort_tensors(path, tensors, partial(module_scale, folder, config))
    # The scales stand for the config, so that editing the name of the base model voids no verdict.
    digest = hashlib.sha256(content)
    digest.update(json.dumps({module: update.scale for module, update in updates.items()}, sort_keys=True).encode())
    return PeftAdapter(folder, digest.hexdigest(), updates, replacements)


def _weights_file(folder: Path) -> Path:
    for name in ADAPTER_WEIGHTS:
        if (folder / name).exists():
            return folder / name
    raise CheckpointError(f"{folder} has no {' or '.join(ADAPTER_WEIGHTS)}")


def _sort_tensors(
    path: Path, tensors: Mapping[str, torch.Tensor], scale: Callable[[str, int], float]
) -> tuple[dict[str, LoraUpdate], dict[str, torch.Tensor]]:
    factors: dict[str, dict[str, torch.Tensor]] = {}
    replacements = {}
    for name, tensor in tensors.items():
        if tensor.dtype not in FLOAT_TYPES or not tensor.isfinite().all():
            raise CheckpointError(f"{name} in {path} has values that are not finite floating-point numbers")
        if match := _FACTOR.fullmatch(name):
            # An embedding is stored as the transpose of a linear layer.
            role = "down" if (match["factor"] == "A") != bool(match["embedding"]) else "up"
            factors.setdefault(match["module"], {})[role] = tensor.t() if match["embedding"] else tensor
        elif ".original_module." not in name:  # the base model's own, which is saved beside a trained embedding
            replacements[bare_name(name).replace(".base_layer.", ".").replace(".modules_to_save.", ".")] = tensor
    updates = {}
    for module, own in factors.items():
        down, up = own.get("down"), own.get("up")
        if down is None or up is None or not (down.ndim == up.ndim == 2 and 0 < len(down) == up.shape[1]):
            raise CheckpointError(f"{module} in {path} lacks a lora_A and a lora_B of the same rank")
        updates[bare_name(module)] = LoraUpdate(down, up, scale(module.removeprefix("base_model.model."), len(down)))
    if not (updates or replacements):
        raise CheckpointError(f"{path} holds no tensors; the adapter was not saved whole")
    return updates, replacements
