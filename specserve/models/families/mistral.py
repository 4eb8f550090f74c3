"""Mistral and Ministral: Llama without biases, and with an optional sliding window."""

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_layers, checked_config, llama_like


def describe(stated: Stated) -> ModelConfig:
    config = checked_config(stated)
    return llama_like(config, attention_layers(config))
