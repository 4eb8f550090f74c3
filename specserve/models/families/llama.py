"""Llama."""

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, attention_layers, checked_config, llama_like
from specserve.models.layer_shape import MLPConfig


def describe(stated: Stated) -> ModelConfig:
    config = checked_config(stated)
    mixers = attention_layers(config, **attention_biases(config))
    return llama_like(config, mixers, MLPConfig(config.intermediate_size, config.mlp_bias))
