"""What a verdict is bound to: all in a checkpoint and its serving settings that shapes the output.

A part that a later release adds must be left out wherever its feature is off, so that stored records still match.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from specserve.checkpoint.digests import file_digest, unchanged_files
from specserve.checkpoint.folder import TOKENIZER_FILES, read_json
from specserve.checkpoint.formats import MODELOPT_FILE, SIDE_FILES
from specserve.checkpoint.formats.modelopt import ModelOpt
from specserve.checkpoint.sources import ChatTemplates, PinnedFiles
from specserve.config.engine import EngineConfig
from specserve.errors import GateError
from specserve.models.checkpoint import CONFIG_FILES
from specserve.server.settings import ChatSettings
from specserve.startup.devices import Kernels, choose_kernels
from specserve.startup.model_plan import ModelPlan
from specserve.tokenizer.files import uses_tekken
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_eval.results import ModelIdentity

# A name that is added here would void the stored verdicts of folders that have such a file.
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "qwen.tiktoken"),
)
_HASHED = ("weights", "config", "tokenizer", "chat_template", "adapter")
_BEFORE_RANKS = ", tp "


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def pin(config: EngineConfig, plan: ModelPlan, templates: ChatTemplates | None) -> EngineConfig:
    """A config that loads exactly what `identify` has hashed, in any process, or else fails."""
    checkpoint, adapters = plan.checkpoint, plan.lora.adapters if plan.lora else {}
    tokenizer_files = checkpoint.tokenizer.source.file_digests or {}
    files = PinnedFiles(checkpoint.tensors.digests(), checkpoint.config_digests, tokenizer_files, templates or "")
    # By folder, since a hub id could come to mean other files.
    tokenizer = config.tokenizer and str(checkpoint.tokenizer.source.folder)
    return replace(
        config,
        model=str(checkpoint.folder),
        tokenizer=tokenizer,
        lora_modules=dict(adapters) or None,
        pinned_files=files,
    )


def identify(config: EngineConfig, plan: ModelPlan, chat: ChatSettings | None = None) -> ModelIdentity:
    """Reads every byte of the weights: a file's size and date would not show one that changed."""
    if config.has_dummy_weights:
        raise GateError("load_format dummy makes random weights, on which the gate can give no verdict")
    checkpoint, kernels = plan.checkpoint, choose_kernels(config)
    modelopt_files = [MODELOPT_FILE] if isinstance(checkpoint.format, ModelOpt) else []
    with unchanged_files(checkpoint.config_folder, CONFIG_FILES, checkpoint.config_digests):
        config_digest = _settings_digest(checkpoint.config_folder, ("config.json", *SIDE_FILES, *modelopt_files))
    parts = {
        "weights": digest(checkpoint.tensors.digests().files),  # an FP8 cache's scales among them
        "config": config_digest,
        "tokenizer": _tokenizer_digest(checkpoint.tokenizer),
        "chat_template": digest(checkpoint.tokenizer.templates),
        "end_tokens": " ".join(map(str, sorted(checkpoint.eos_tokens()))),
        "dtype": str(plan.precision.dtype).removeprefix("torch."),
        "quantization_at_load": str(config.quantization) if plan.precision.layers else "none",
        "kv_cache_dtype": str(plan.kv_dtype).removeprefix("torch."),
        "activation_quantization": _activation_quantization(plan, kernels),
    }
    if chat and chat.default_chat_template_kwargs:
        parts["default_chat_template_kwargs"] = json.dumps(
            chat.default_chat_template_kwargs, sort_keys=True, default=str
        )
    if config.hf_overrides:
        parts["hf_overrides"] = json.dumps(config.hf_overrides, sort_keys=True)
    if checkpoint.model_config.rope.is_longer:
        parts["rope"] = "long factors"
    if config.kv_compression:
        parts["kv_compression"] = f"{config.kv_compression} to {config.kv_budget} tokens"
    backend = f"{kernels.device} {kernels.instruction_set}"
    # Like an instruction set, the number of ranks changes only how numbers round. So it is no part of the fingerprint.
    if plan.ranks > 1:
        backend += f"{_BEFORE_RANKS}{plan.ranks}"
    return ModelIdentity(config.model, digest(parts), parts, backend)


def with_adapter(identity: ModelIdentity, plan: ModelPlan, name: str | None) -> ModelIdentity:
    """Of the model as a request for that LoRA adapter meets it. Neither its name nor the other adapters matter."""
    if name is None or plan.lora is None:
        return identity
    parts = identity.parts | {"adapter": plan.lora.adapters[name].digest}
    return replace(identity, model=f"{identity.model} + {name}", fingerprint=digest(parts), parts=parts)


def have_same_weights(parts: Mapping[str, str], others: Mapping[str, str]) -> bool:
    return all(parts.get(name) == others.get(name) for name in ("weights", "adapter"))


def without_ranks(backend: str) -> str:
    return backend.partition(_BEFORE_RANKS)[0]


def _activation_quantization(plan: ModelPlan, kernels: Kernels) -> str:
    if kernels.device == "cpu":
        return "integers on cpu" if plan.rounds_activations else "none"
    return "fp8 on cuda" if kernels.has_fp8 and plan.narrows_activations else "none"


def differences(then: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    return [
        f"the {name.replace('_', ' ')} changed"
        if name in _HASHED
        else f"{name} was {then.get(name, 'off')} and is now {now.get(name, 'off')}"
        for name in {**now, **then}
        if then.get(name) != now.get(name)
    ]


def with_templates(identity: ModelIdentity, templates: ChatTemplates | None) -> ModelIdentity:
    parts = identity.parts | {"chat_template": digest(templates)}
    return replace(identity, fingerprint=digest(parts), parts=parts)


def _tokenizer_digest(tokenizer: Tokenizer) -> str:
    folder = tokenizer.source.folder
    names = [*_TOKENIZER_FILES, *(["tekken.json"] if uses_tekken(folder) else [])]
    with unchanged_files(folder, TOKENIZER_FILES, tokenizer.source.file_digests) as found:
        if "tokenizer.json" not in found:
            names.append("tiktoken.model")
        names += [name for name in found if name.startswith("tokenizer.") and name.endswith(".json")]  # versioned
        return _settings_digest(folder, names)


def _settings_digest(folder: Path, names: Iterable[str]) -> str:
    """JSON counts by its content, so an editor's indentation and line ends void no verdict."""
    contents: dict[str, Any] = {}
    for path in (folder / name for name in names if (folder / name).exists()):
        if path.suffix == ".json":
            contents[path.name] = {key: value for key, value in read_json(path).items() if key != "chat_template"}
        else:
            contents[path.name] = file_digest(path)
    return digest(contents)
