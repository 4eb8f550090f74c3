"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, attention_layers, checked_config, llama_like
from specserve.models.layer_shape import MLPConfig, MoEConfig


def describe(stated: Stated) -> ModelConfig:
    config = checked_config(stated)
    experts = MoEConfig(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, None, config.norm_topk_prob
    )
    feed_forwards = [
        MLPConfig(config.intermediate_size)
        if (layer + 1) % config.decoder_sparse_step or layer in config.mlp_only_layers
        else experts
        for layer in range(config.num_hidden_layers)
    ]
    return llama_like(config, attention_layers(config, **attention_biases(config), qk_norm=True), feed_forwards)
