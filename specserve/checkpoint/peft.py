"""Reads a LoRA adapter from a folder that PEFT has saved."""

import hashlib
import io
import json
import math
import pickle
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError

from specserve.checkpoint.digests import ChangedFileError
from specserve.checkpoint.folder import ADAPTER_CONFIG, ADAPTER_WEIGHTS, locate, read_json
from specserve.checkpoint.tensors import FLOAT_TYPES
from specserve.config.lora import AdapterSource, PinnedAdapter
from specserve.errors import CheckpointError

# What these choose shows in the tensors themselves, or matters only in training.
_HARMLESS_OPTIONS = (
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "lora_ga_config", "ensure_weight_tying"),
    "fan_in_fan_out",  # PEFT turns it off for a linear layer, and sets it for an embedding
)
_SCALE_OPTIONS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# The others, such as PiSSA and LoftQ, also change the base model's weights.
_PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "lora_ga")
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


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """Raises for an option that is not supported."""
    config = read_json(folder / ADAPTER_CONFIG)
    supported = {
        "peft_type": str(config.get("peft_type", "lora")).lower() == "lora",
        "task_type": str(config.get("task_type")).lower() == "causal_lm",
        "init_lora_weights": str(config.get("init_lora_weights")).lower() in _PLAIN_INITIALIZATIONS,
    }
    # The kind of adapter comes first, since it explains all the other options.
    for name in (*supported, *config):
        if config.get(name) and not supported.get(name, name in (*_HARMLESS_OPTIONS, *_SCALE_OPTIONS)):
            raise CheckpointError(
                f"{folder} uses PEFT's option {name}={json.dumps(config[name])[:80]}, which is not supported; merge "
                "it with PEFT's merge_and_unload(), save the result, and give that folder as the model"
            )
    return config


def base_model(folder: Path) -> tuple[str, str | None]:
    """Its hub id or folder, and its revision."""
    match read_adapter_config(folder):
        case {"base_model_name_or_path": str(name)} as config if name:
            return name, str(config["revision"]) if config.get("revision") else None
    raise CheckpointError(f"{folder / ADAPTER_CONFIG} names no base model; set base_model_name_or_path in it")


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
        raise CheckpointError(f"{folder} has no {ADAPTER_CONFIG}, so it is not a PEFT adapter")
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
    updates, replacements = _sort_tensors(path, tensors, lambda module, rank: _scale(folder, config, module, rank))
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
        else:
            replacements[bare_name(name).replace(".base_layer.", ".")] = tensor
    updates = {}
    for module, own in factors.items():
        down, up = own.get("down"), own.get("up")
        if down is None or up is None or not (down.ndim == up.ndim == 2 and 0 < len(down) == up.shape[1]):
            raise CheckpointError(f"{module} in {path} lacks a lora_A and a lora_B of the same rank")
        updates[bare_name(module)] = LoraUpdate(down, up, scale(module.removeprefix("base_model.model."), len(down)))
    if not (updates or replacements):
        raise CheckpointError(f"{path} holds no tensors; the adapter was not saved whole")
    return updates, replacements


def _scale(folder: Path, config: Mapping[str, Any], module: str, rank: int) -> float:
    def stated(option: str, patterns: str) -> Any:
        found = (
            value for key, value in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module)
        )
        return next(found, config.get(option, 8))  # PEFT's default for both

    try:
        alpha, stated_rank = float(stated("lora_alpha", "alpha_pattern")), stated("r", "rank_pattern")
    except (TypeError, ValueError, AttributeError, re.error) as error:
        raise CheckpointError(f"cannot read lora_alpha and the ranks in {folder / ADAPTER_CONFIG}: {error}") from error
    if stated_rank != rank or not math.isfinite(alpha):
        raise CheckpointError(
            f"{module} has the rank {rank}, but {folder / ADAPTER_CONFIG} gives it r={stated_rank!r} and "
            f"lora_alpha={alpha:g}"
        )
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
