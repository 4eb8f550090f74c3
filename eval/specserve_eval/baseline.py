"""Which model a candidate is judged against, and with which settings."""

from dataclasses import replace
from typing import Any

from specserve.checkpoint.folder import read_json
from specserve.checkpoint.peft_config import base_model
from specserve.checkpoint.sources import Overrides
from specserve.config.engine import EngineConfig
from specserve.errors import CheckpointError, GateError
from specserve.models.checkpoint import Checkpoint
from specserve.quantization.plan import weights_digest
from specserve.quantization.record import RECORD_FILE

# The settings that change a model's numbers, each at the value that leaves the checkpoint as it is.
LOSSLESS: dict[str, Any] = {
    **{"dtype": "auto", "quantization": None, "kv_cache_dtype": "auto", "quantize_activations": True},
    **{"tokenizer": None, "chat_template": None, "hf_overrides": {}, "kv_compression": None, "kv_budget": None},
}


def as_baseline(config: EngineConfig, model: str, revision: str | None) -> EngineConfig:
    """It takes over the candidate's other settings, which change only speed, memory and the last bits."""
    return replace(config, model=model, revision=revision, lora_modules=None, enable_lora=None, **LOSSLESS)


def origin(config: EngineConfig, checkpoint: Checkpoint) -> EngineConfig | None:
    """The model that the candidate was made from, if that is known.

    A LoRA adapter on lossy weights or settings is judged against the same adapter on the original ones. On the
    original ones, it is judged against the model without it.
    """
    if lossless := _lossless_origin(replace(config, lora_modules=None, enable_lora=None), checkpoint):
        return replace(lossless, lora_modules=config.lora_modules)
    if config.lora_modules and not checkpoint.format:
        return as_baseline(config, config.model, config.revision)
    return _base_of_adapter(config, checkpoint) if checkpoint.is_adapter else None


def _base_of_adapter(config: EngineConfig, checkpoint: Checkpoint) -> EngineConfig:
    """With the adapter's tokenizer and chat template, since both must get the same prompts."""
    source = checkpoint.tokenizer.source
    tokenizer = None if source.folder == checkpoint.config_folder else str(source.folder)
    template = source.chat_template if isinstance(source.chat_template, str) else None
    return replace(as_baseline(config, *base_model(checkpoint.folder)), tokenizer=tokenizer, chat_template=template)


def _lossless_origin(config: EngineConfig, checkpoint: Checkpoint) -> EngineConfig | None:
    if not checkpoint.format:
        itself = as_baseline(config, config.model, config.revision)
        # Activations are rounded only where weights are.
        return itself if replace(config, quantize_activations=True) != itself else None
    if not (path := checkpoint.folder / RECORD_FILE).exists():
        return None
    match read_json(path):
        case {"source": {"model": str(model), "revision": str() | None as revision, "sha256": str(expected)}}:
            try:
                found = weights_digest(
                    Checkpoint(model, revision, overrides=Overrides(download_dir=config.download_dir))
                )
            except CheckpointError as error:
                raise GateError(
                    f"cannot open the model that {config.model} was made from ({error}); give --baseline"
                ) from error
            if found != expected:
                raise GateError(f"{model} has changed since {config.model} was made from it; give --baseline")
            return as_baseline(config, model, revision)
    raise GateError(f"{path} does not say which model this was made from; give --baseline")
