"""Qwen2: Llama with biases on queries, keys and values."""

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, checked_config, llama_like


def describe(stated: Stated) -> ModelConfig:
    return llama_like(checked_config(stated), qkv_bias=True)
