"""What a checkpoint says about generating: its end tokens and its sampling defaults."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from specserve.checkpoint.folder import read_json
from specserve.config.checks import refuse_unknown
from specserve.config.vllm_settings import SAMPLING_KEYS
from specserve.errors import CheckpointError, ConfigError, RequestError
from specserve.sampling_params import SamplingParams


def read_generation_config(folder: Path) -> dict[str, Any]:
    path = folder / "generation_config.json"
    return read_json(path) if path.exists() else {}


def read_eos_tokens(model: str, configs: Iterable[Mapping[str, Any]], tokenizer_eos: int | None) -> frozenset[int]:
    """Those of the first config that names any, and the tokenizer's.

    Llama 3 and Qwen end a turn with one token and a text with another, and name them in different files.
    """
    stated = next((config["eos_token_id"] for config in configs if config.get("eos_token_id") is not None), None)
    tokens = [*(stated if isinstance(stated, list) else [stated]), tokenizer_eos]
    if not all(token is None or isinstance(token, int) for token in tokens):
        raise CheckpointError(f"eos_token_id in {model} must be a token id or a list of them, got {stated!r}")
    return frozenset(token for token in tokens if token is not None)


def read_sampling_defaults(generation_config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for SamplingParams: the overrides, over the generation config."""
    refuse_unknown("override_generation_config key", overrides, SAMPLING_KEYS)
    stated = {**generation_config, **overrides}
    defaults = {key.replace("_new", ""): stated[key] for key in SAMPLING_KEYS if stated.get(key) is not None}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ConfigError(f"bad sampling default in generation_config.json or its override: {error}") from error
    return defaults
