"""DeepSeek-V2: multi-head latent attention (MLA), and routed experts beside shared ones."""

import math

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, checked_config, llama_like, require_supported
from specserve.models.layer_shape import MLAConfig, MoEConfig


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
    return llama_like(
        config,
        **attention_biases(config),
        mlp_bias=config.mlp_bias,
        kv_heads=1,
        head_dim=config.v_head_dim,
        score_scale=sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim),
        latent=MLAConfig(config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim, config.q_lora_rank),
        experts=MoEConfig(
            config.n_routed_experts,
            config.num_experts_per_tok,
            size,
            size * (config.n_shared_experts or 0),
            False,
            config.routed_scaling_factor,
        ),
        dense_layers=frozenset(range(config.first_k_dense_replace)),
    )
