"""SmolLM3: Llama in which some layers have no position embedding (NoPE)."""

from dataclasses import replace

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, attention_layers, checked_config, llama_like
from specserve.models.layer_shape import MLPConfig
from specserve.models.rope import NO_ROPE


def describe(stated: Stated) -> ModelConfig:
    config = checked_config(stated)
    # Despite its name, `no_rope_layers` has a 1 for each layer with a rope.
    mixers = [
        mixer if config.no_rope_layers[number] else replace(mixer, rope=NO_ROPE)
        for number, mixer in enumerate(attention_layers(config, **attention_biases(config)))
    ]
    return llama_like(config, mixers, MLPConfig(config.intermediate_size, config.mlp_bias))
