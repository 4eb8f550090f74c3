"""DeepSeek-V2 and V3: multi-head latent attention (MLA), and routed experts beside shared ones."""

import math
from dataclasses import replace
from typing import Any

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, checked_config, llama_like, require_supported
from specserve.models.layer_shape import MLPConfig, MoEConfig
from specserve.models.layers.mla import MLAConfig
from specserve.models.naming import Naming
from specserve_kernels.ops import BY_SOFTMAX, Routing


def describe_v2(stated: Stated) -> ModelConfig:
    require_supported(stated, "topk_method", "greedy", "group_limited_greedy")
    require_supported(stated, "scoring_func", "softmax")
    require_supported(stated, "norm_topk_prob", False)
    config = checked_config(stated)
    return _describe(config, BY_SOFTMAX if config.topk_method == "greedy" else _in_groups(config, 1))


def describe_v3(stated: Stated) -> ModelConfig:
    """Its MTP layers follow the others in the files, and are no part of the model itself."""
    require_supported(stated, "topk_method", "noaux_tc")
    require_supported(stated, "scoring_func", "sigmoid")
    config = checked_config(stated)
    mtp = tuple(f"model.layers.{config.num_hidden_layers + layer}." for layer in range(config.num_mtp_layers))
    model_config = _describe(config, replace(_in_groups(config, 2), is_sigmoid=True))
    return replace(model_config, namings=(Naming(foreign=mtp),))


def _in_groups(config: Any, summed: int) -> Routing:
    count, groups, top = config.n_routed_experts, config.n_group or 1, config.topk_group or 1
    size, rest = divmod(count, groups)
    if rest or size < summed or not 0 < top <= groups or top * size < config.num_experts_per_tok:
        raise ValueError(
            f"cannot take {config.num_experts_per_tok} of {count} experts with n_group {groups} and topk_group {top}"
        )
    return Routing(groups=groups, top_groups=top, summed_per_group=summed)


def _describe(config: Any, routing: Routing) -> ModelConfig:
    require_supported(vars(config), "moe_layer_freq", 1)
    size, has_bias = config.moe_intermediate_size, getattr(config, "mlp_bias", False)
    dense = MLPConfig(config.intermediate_size, has_bias)
    experts = MoEConfig(
        count=config.n_routed_experts,
        top_k=config.num_experts_per_tok,
        size=size,
        shared=MLPConfig(size * config.n_shared_experts, has_bias) if config.n_shared_experts else None,
        normalizes=bool(config.norm_topk_prob),
        scale=config.routed_scaling_factor,
        routing=routing,
    )
    layers = range(config.num_hidden_layers)
    feed_forwards = [dense if layer < config.first_k_dense_replace else experts for layer in layers]
    return llama_like(config, [_mla(config)] * len(layers), feed_forwards)


def _mla(config: Any) -> MLAConfig:
    rope, sharpening = config.rope_parameters, 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        sharpening += 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))
    return MLAConfig(
        **attention_biases(config),
        heads=config.num_attention_heads,
        head_dim=config.v_head_dim,
        score_scale=sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim),
        rank=config.kv_lora_rank,
        rope_dim=config.qk_rope_head_dim,
        plain_dim=config.qk_nope_head_dim,
        query_rank=config.q_lora_rank,
        rotates_neighbours=config.model_type == "deepseek_v2" or bool(config.rope_interleave),
    )
