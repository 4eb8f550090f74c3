"""Reads the config of an EAGLE-3 or DFlash head, in its authors' layout or in that of the package speculators."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from specserve.checkpoint.folder import read_json
from specserve.config.checks import boolean, integer
from specserve.errors import CheckpointError, ConfigError
from specserve.models.config import ModelConfig
from specserve.models.families import parse_model_config

KINDS = ("eagle3", "dflash")
ASSISTANT = "assistant"  # a kind with a module of its own
ADAPTED_MTP = "specserve_mtp"  # the model type of a copy of an MTP layer in a folder of its own
MAX_BLOCK = 64
_EAGLE3_AUX_LAYERS = "eagle_aux_hidden_state_layer_ids"


@dataclass(frozen=True)
class HeadConfig:
    kind: str
    model_config: ModelConfig  # of its layers, with the target's vocabulary and positions
    aux_layers: tuple[int, ...]  # as `AuxHiddenFusion.layers`
    draft_vocab_size: int
    # EAGLE-3
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    shares_embedding: bool = False  # its own is a copy of the target's, for loaders that need one
    # DFlash
    block_size: int = 0
    mask_token: int = 0
    sample_from_anchor: bool = False


def head_kind(stated: dict[str, Any]) -> str | None:
    """None for the config of an ordinary model. It may be a kind that is not supported."""
    if kind := stated.get("speculators_model_type"):
        return str(kind)
    if stated.get("model_type") in ("gemma4_assistant", "gemma4_unified_assistant"):
        return ASSISTANT
    if stated.get("model_type") == ADAPTED_MTP:
        return ADAPTED_MTP
    names = str(stated.get("architectures")).lower()
    named = next((kind for kind in ("dflash2", "dspark", "dflash", "eagle3", "eagle") if kind in names), None)
    return named or ("eagle3" if "draft_vocab_size" in stated else None)


def read_head_config(folder: Path, kind: str, target: ModelConfig) -> HeadConfig:
    path = folder / "config.json"
    stated = read_json(path)
    try:
        if kind not in KINDS:
            raise ConfigError(f"draft heads of the kind {kind!r} are not supported; supported: {', '.join(KINDS)}")
        layers = stated.get("transformer_layer_config") or stated
        model_config = parse_model_config({"model_type": "qwen3", **layers, "architectures": None}, path)
        reads = stated.get("target_hidden_size") or model_config.hidden_size
        if reads != target.hidden_size or model_config.vocab_size != target.vocab_size:
            raise ConfigError(
                f"it is a head for a model of width {reads} with {model_config.vocab_size} tokens, "
                f"and the target has {target.hidden_size} and {target.vocab_size}"
            )
        # Its stated length is that of its training. Whether it guesses well beyond is for the controller to find.
        model_config = replace(model_config, rope=replace(model_config.rope, max_positions=target.rope.max_positions))
        vocab = integer(
            "draft_vocab_size", stated.get("draft_vocab_size") or model_config.vocab_size, 1, model_config.vocab_size
        )
        read = _eagle3 if kind == "eagle3" else _dflash
        config = read(stated, HeadConfig(kind, model_config, (), vocab), len(target.layers))
        aux_layers = (
            integer("an auxiliary layer of the target", layer, 0, len(target.layers)) for layer in config.aux_layers
        )
        return replace(config, aux_layers=tuple(aux_layers))
    except (ConfigError, TypeError, AttributeError) as error:
        raise CheckpointError(f"cannot use {path}: {error}") from error


def _switches(stated: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: boolean(name, stated.get(name) or False) for name in names}


def _eagle3(stated: dict[str, Any], config: HeadConfig, target_layers: int) -> HeadConfig:
    own = stated | (stated.get("eagle_config") or {})
    if own.get("use_aux_hidden_state") is False:
        raise ConfigError("use_aux_hidden_state false is not supported")
    # SpecForge, which writes `eagle_config`, names layers by their outputs.
    by_output = (stated.get("eagle_config") or {}).get(_EAGLE3_AUX_LAYERS) or ()
    aux_layers = (
        [layer + 1 for layer in by_output]
        or stated.get(_EAGLE3_AUX_LAYERS)
        or (2, target_layers // 2, target_layers - 3)
    )
    switches = _switches(own, "norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "shares_embedding")
    return replace(config, aux_layers=tuple(aux_layers), **switches)


def _dflash(stated: dict[str, Any], config: HeadConfig, target_layers: int) -> HeadConfig:
    own, windows = stated | (stated.get("dflash_config") or {}), config.model_config.windows
    for name in ("input_embedding_scale", "output_multiplier", "final_logit_softcapping"):
        if own.get(name) not in (None, 1):
            raise ConfigError(f"{name} is not supported")
    if own.get("num_target_layers", target_layers) != target_layers:
        raise ConfigError(f"it is a head for {own['num_target_layers']} layers, and the target has {target_layers}")
    # The authors name layers by their outputs, and by default spread them evenly.
    step = (target_layers - 4) / max(1, len(windows) - 1)
    spread = [round(1 + layer * step) for layer in range(len(windows))] if len(windows) > 1 else [target_layers // 2]
    aux_layers = own.get("aux_hidden_state_layer_ids") or [layer + 1 for layer in own.get("target_layer_ids") or spread]

    def is_causal(window: int | None) -> bool:
        by_default = window is not None and not own.get("sliding_window_non_causal")
        return by_default if own.get("is_causal") is None else boolean("is_causal", own["is_causal"])

    non_causal = frozenset(layer for layer, window in enumerate(windows) if not is_causal(window))
    return replace(
        config,
        model_config=replace(config.model_config, non_causal_layers=non_causal),
        aux_layers=tuple(aux_layers),
        block_size=integer("block_size", own.get("block_size", 16), 2, MAX_BLOCK),
        mask_token=integer("mask_token_id", own.get("mask_token_id"), 0, config.model_config.vocab_size - 1),
        **_switches(own, "sample_from_anchor"),
    )
