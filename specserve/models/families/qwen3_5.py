"""Qwen3.5, 3.6 and 3.8, dense and MoE: Gated DeltaNet layers between gated attention with partial rope."""

from typing import Any

from specserve.models.config import ModelConfig
from specserve.models.families.common import (
    Stated,
    attention,
    attention_biases,
    checked_config,
    llama_like,
    require_supported,
    text_config,
    with_multimodal_names,
)
from specserve.models.layer_shape import MixerConfig, MLPConfig, MoEConfig
from specserve.models.layers.gated_delta import GatedDeltaConfig
from specserve.models.naming import Naming
from specserve.models.rope import read_rope
from specserve_kernels.recurrent_ops import StateSpec

_NAMING = Naming((("mlp.shared_experts.", "mlp.shared_expert."),), foreign=("mtp.",))


def describe(stated: Stated) -> ModelConfig:
    """Text gives all three axes of the multimodal rope the same position, which makes it the plain rope."""
    require_supported(stated, "attn_output_gate", True)
    require_supported(stated, "output_gate_type", "swish", "silu")  # of the recurrent layers
    require_supported(stated, "mlp_only_layers", [])
    config = checked_config(stated)
    if "full_attention" not in config.layer_types:
        raise ValueError("layer_types has no full_attention layer, and at least one is needed")
    model_config = llama_like(
        config,
        [_mixer(config, kind) for kind in config.layer_types],
        _experts(config) if config.model_type == "qwen3_5_moe_text" else None,
        read_rope(config, config.head_dim, can_be_partial=True),
        norm_offset=1.0,
        namings=(_NAMING,),
    )
    # Some releases of transformers save a fine-tuned model's image encoder under its text model.
    return with_multimodal_names(model_config, ["visual", "language_model.visual"])


def describe_multimodal(stated: Stated) -> ModelConfig:
    return describe(text_config(stated, f"{stated['model_type']}_text"))


def _mixer(config: Any, kind: str) -> MixerConfig:
    if kind == "linear_attention":
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        spec = StateSpec(
            *heads, config.linear_key_head_dim, config.linear_value_head_dim, config.linear_conv_kernel_dim
        )
        return GatedDeltaConfig(spec, config.rms_norm_eps)
    if kind != "full_attention":
        raise ValueError(f"layer_types has {kind!r}, which is not supported")
    return attention(config, **attention_biases(config), qk_norm=True, has_gate=True)


def _experts(config: Any) -> MoEConfig:
    shared = MLPConfig(config.shared_expert_intermediate_size)
    return MoEConfig(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, shared, gates_shared=True
    )
