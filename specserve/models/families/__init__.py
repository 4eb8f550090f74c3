"""Reads a config.json into a ModelConfig, and refuses by name whatever we would run wrongly.

A family is one module of this package, and one line of `FAMILIES` for each of its architectures.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from specserve.checkpoint.folder import read_json
from specserve.errors import CheckpointError
from specserve.models.config import ModelConfig
from specserve.models.families import (
    deepseek,
    gemma3,
    gemma4,
    gpt_oss,
    llama,
    mistral,
    mistral3,
    mixtral,
    phi3,
    qwen,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from specserve.models.families.common import Stated


class Family(NamedTuple):
    model_type: str
    describe: Callable[[Stated], ModelConfig]


FAMILIES = {
    "LlamaForCausalLM": Family("llama", llama.describe),
    "MistralForCausalLM": Family("mistral", mistral.describe),
    "MinistralForCausalLM": Family("ministral", mistral.describe),
    "Ministral3ForCausalLM": Family("ministral3", mistral3.describe_ministral3),
    "Mistral3ForConditionalGeneration": Family("mistral3", mistral3.describe_multimodal),
    "MixtralForCausalLM": Family("mixtral", mixtral.describe),
    "QWenLMHeadModel": Family("qwen", qwen.describe),
    "Qwen2ForCausalLM": Family("qwen2", qwen2.describe),
    "Qwen3ForCausalLM": Family("qwen3", qwen3.describe),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", qwen3_moe.describe),
    "Qwen3_5ForCausalLM": Family("qwen3_5_text", qwen3_5.describe),
    "Qwen3_5ForConditionalGeneration": Family("qwen3_5", qwen3_5.describe_multimodal),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5_moe_text", qwen3_5.describe),
    "Qwen3_5MoeForConditionalGeneration": Family("qwen3_5_moe", qwen3_5.describe_multimodal),
    "DeepseekV2ForCausalLM": Family("deepseek_v2", deepseek.describe_v2),
    "DeepseekV3ForCausalLM": Family("deepseek_v3", deepseek.describe_v3),
    "Gemma3ForCausalLM": Family("gemma3_text", gemma3.describe),
    "Gemma3ForConditionalGeneration": Family("gemma3", gemma3.describe_multimodal),
    "Gemma4ForCausalLM": Family("gemma4_text", gemma4.describe),
    "Gemma4ForConditionalGeneration": Family("gemma4", gemma4.describe_multimodal),
    "Gemma4UnifiedForCausalLM": Family("gemma4_unified_text", gemma4.describe),
    "Gemma4UnifiedForConditionalGeneration": Family("gemma4_unified", gemma4.describe_multimodal),
    "GptOssForCausalLM": Family("gpt_oss", gpt_oss.describe),
    "Phi3ForCausalLM": Family("phi3", phi3.describe),
    "SmolLM3ForCausalLM": Family("smollm3", smollm3.describe),
}


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    return parse_model_config(read_json(path), path)


def parse_model_config(stated: Stated, path: Path) -> ModelConfig:
    try:
        return _family(stated).describe(stated)
    except Exception as error:  # transformers' validators raise many kinds
        raise CheckpointError(f"cannot use {path}: {error}") from error


def _family(stated: Stated) -> Family:
    supported = ", ".join(FAMILIES)
    for name in stated.get("architectures") or ():
        if name not in FAMILIES:
            raise ValueError(f"the architecture {name} is not supported; supported: {supported}")
    for family in FAMILIES.values():
        if family.model_type == stated.get("model_type"):
            return family
    raise ValueError(f"model_type {stated.get('model_type')!r} is not supported; supported: {supported}")
