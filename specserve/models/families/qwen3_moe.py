"""Qwen3-MoE: Qwen3 with a mixture of experts in some or all layers."""

from dataclasses import replace

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, checked_config, llama_like
from specserve.models.layer_shape import MoEConfig


def describe(stated: Stated) -> ModelConfig:
    config = checked_config(stated)
    experts = MoEConfig(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, 0, config.norm_topk_prob
    )
    skipped = (layer for layer in range(config.num_hidden_layers) if (layer + 1) % config.decoder_sparse_step)
    return replace(
        llama_like(config, **attention_biases(config), qk_norm=True, experts=experts),
        dense_layers=frozenset([*skipped, *config.mlp_only_layers]),
    )
