"""Mistral 3: Mistral Small 3.1 and later with their image encoder, and Ministral 3."""

import math

from specserve.models.config import ModelConfig
from specserve.models.families import mistral
from specserve.models.families.common import (
    Stated,
    attention_layers,
    checked_config,
    llama_like,
    require_supported,
    text_config,
    with_multimodal_names,
)
from specserve.models.layers.attention import QueryScaling
from specserve.models.rope import read_rope


def describe_ministral3(stated: Stated) -> ModelConfig:
    """Mistral whose queries grow with the logarithm of the position, as those of Llama 4 do."""
    config = checked_config(stated)
    rope, scaling = read_rope(config, config.head_dim), None
    if beta := config.rope_parameters.get("llama_4_scaling_beta"):
        period = config.rope_parameters["original_max_position_embeddings"]
        steps = range(rope.max_positions // period + 1)
        scaling = QueryScaling(period, tuple(1 + beta * math.log(1 + step) for step in steps))
    return llama_like(config, attention_layers(config, query_scaling=scaling), rope=rope)


def describe_multimodal(stated: Stated) -> ModelConfig:
    require_supported(stated["text_config"], "model_type", "mistral", "ministral", "ministral3")
    model_type = stated["text_config"].get("model_type") or "mistral"
    describe = describe_ministral3 if model_type == "ministral3" else mistral.describe
    return with_multimodal_names(describe(text_config(stated, model_type)), ("vision_tower", "multi_modal_projector"))
