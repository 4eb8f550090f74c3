"""DeepSeek-V2: multi-head latent attention (MLA), and routed experts beside shared ones."""

import math

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, checked_config, llama_like, require_supported
from specserve.models.layer_shape import MLPConfig, MoEConfig
from specserve.models.layers.mla import MLAConfig


def describe(stated: Stated) -> ModelConfig:
    for name, only in {
        "topk_method": "greedy",
        "scoring_func": "softmax",
        "moe_layer_freq": 1,
        "norm_topk_prob": False,
    }.items():
        require_supported(stated, name, only)
    config = checked_config(stated)
    size, rope = config.moe_intermediate_size, config.rope_parameters
    sharpening = 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        sharpening += 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))
    mixer = MLAConfig(
        **attention_biases(config),
        heads=config.num_attention_heads,
        head_dim=config.v_head_dim,
        score_scale=sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim),
        rank=config.kv_lora_rank,
        rope_dim=config.qk_rope_head_dim,
        plain_dim=config.qk_nope_head_dim,
        query_rank=config.q_lora_rank,
    )
    dense = MLPConfig(config.intermediate_size, config.mlp_bias)
    shared = MLPConfig(size * config.n_shared_experts, config.mlp_bias) if config.n_shared_experts else None
    experts = MoEConfig(
        config.n_routed_experts, config.num_experts_per_tok, size, shared, False, config.routed_scaling_factor
    )
    layers = range(config.num_hidden_layers)
    feed_forwards = [dense if layer < config.first_k_dense_replace else experts for layer in layers]
    return llama_like(config, [mixer] * len(layers), feed_forwards)
