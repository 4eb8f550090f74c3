"""Qwen3: Llama with a norm on each query and key head."""

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, attention_layers, checked_config, llama_like


def describe(stated: Stated) -> ModelConfig:
    config = checked_config(stated)
    return llama_like(config, attention_layers(config, **attention_biases(config), qk_norm=True))
