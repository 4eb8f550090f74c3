"""What a verdict is bound to: all in a checkpoint and its serving settings that shapes the output.

A part that a later release adds must be left out wherever its feature is off, so that stored records still match.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from specserve.config import EngineConfig
from specserve.engine.devices import Kernels, choose_kernels
from specserve.engine.model_plan import ModelPlan
from specserve.errors import GateError
from specserve_eval.results import ModelIdentity
from specserve_quant.folder import read_json
from specserve_quant.formats import SIDE_FILES

_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "merges.txt"),
    *("special_tokens_map.json", "added_tokens.json", "qwen.tiktoken"),
)
_HASHED = ("weights", "config", "tokenizer", "chat_template")


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def identify(config: EngineConfig, plan: ModelPlan) -> ModelIdentity:
    """Reads every byte of the weights, every time: a file's size and date would not show one that changed."""
    if config.has_dummy_weights:
        raise GateError("load_format dummy makes random weights, on which the gate can give no verdict")
    checkpoint, kernels = plan.checkpoint, choose_kernels(config)
    folder, tokenizer = checkpoint.folder, checkpoint.tokenizer
    parts = {
        "weights": digest([*map(_bytes_digest, checkpoint.tensors.files)]),  # an FP8 cache's scales among them
        "config": _settings_digest(folder, ("config.json", *SIDE_FILES)),
        "tokenizer": _settings_digest(tokenizer.source.folder, _TOKENIZER_FILES),
        "chat_template": digest(tokenizer.transformers.chat_template),
        "end_tokens": " ".join(map(str, sorted(checkpoint.eos_tokens()))),
        "dtype": str(plan.precision.dtype).removeprefix("torch."),
        "quantization_at_load": str(config.quantization) if plan.precision.layers else "none",
        "kv_cache_dtype": str(plan.kv_dtype).removeprefix("torch."),
        "activation_quantization": _activation_quantization(plan, kernels),
    }
    if config.hf_overrides:
        parts["hf_overrides"] = json.dumps(config.hf_overrides, sort_keys=True)
    if config.kv_compression:
        parts["kv_compression"] = f"{config.kv_compression} to {config.kv_budget} tokens"
    return ModelIdentity(config.model, digest(parts), parts, f"{kernels.device} {kernels.instruction_set}")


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


def _bytes_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _settings_digest(folder: Path, names: Iterable[str]) -> str:
    """JSON counts by its content, so an editor's indentation and line ends void no verdict."""
    contents: dict[str, Any] = {}
    for path in (folder / name for name in names if (folder / name).exists()):
        if path.suffix == ".json":
            contents[path.name] = {key: value for key, value in read_json(path).items() if key != "chat_template"}
        else:
            contents[path.name] = _bytes_digest(path)
    return digest(contents)
