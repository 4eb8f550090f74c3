"""Reads the adapter_config.json of a PEFT folder. An option that is not known to be harmless is refused."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from specserve.checkpoint.folder import ADAPTER_CONFIG, TEMPLATE_FILE, read_json
from specserve.errors import CheckpointError
from specserve.files.records import read_text

# What these choose shows in the tensors themselves, or matters only in training.
_HARMLESS_OPTIONS = (
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "ensure_weight_tying", "merge_weights"),
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),  # init_lora_weights decides
    "fan_in_fan_out",  # PEFT turns it off for a linear layer, and sets it for an embedding
)
_SCALE_OPTIONS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# The others, such as PiSSA, LoftQ and LoRA-GA, also change the base model's weights.
_PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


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
            revision = config.get("revision")
            # Unsloth used to mark its adapters with a revision that no model has.
            return name, str(revision) if revision and revision != "unsloth" else None
    raise CheckpointError(f"{folder / ADAPTER_CONFIG} names no base model; set base_model_name_or_path in it")


def saved_template(folder: Path) -> str | None:
    """The chat template that was saved beside an adapter, with or without a vocabulary."""
    if (folder / TEMPLATE_FILE).exists():
        return read_text(folder / TEMPLATE_FILE)
    settings = folder / "tokenizer_config.json"
    template = read_json(settings).get("chat_template") if settings.exists() else None
    return template if isinstance(template, str) else None


def module_scale(folder: Path, config: Mapping[str, Any], module: str, rank: int) -> float:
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
