"""Mistral: Llama without biases, and with an optional sliding window."""

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, checked_config, llama_like


def describe(stated: Stated) -> ModelConfig:
    return llama_like(checked_config(stated))
