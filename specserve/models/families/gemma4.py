"""Gemma 4: Gemma 3 with larger heads in its full-attention layers, and with experts or per-layer embeddings.

The last layers of the small models attend to the keys and values of earlier ones.
"""

import math
from dataclasses import replace
from typing import Any

from specserve.models import layer_shape as parts
from specserve.models.config import ModelConfig
from specserve.models.families.common import (
    FeedForward,
    Stated,
    attention,
    attention_biases,
    checked_config,
    llama_like,
    read_windows,
    require_supported,
    text_config,
    with_multimodal_names,
)
from specserve.models.families.gemma3 import NORM_NAMES
from specserve.models.layers import per_layer_inputs
from specserve.models.layers.attention import AttentionConfig
from specserve.models.layers.normed_moe import NormedMoEConfig
from specserve.models.naming import Naming
from specserve.models.rope import read_rope
from specserve_kernels.ops import Activation

_ENCODERS = ("vision_tower", "audio_tower", "embed_vision", "embed_audio", "vision_embedder")
_EXPERT_NAMES = ((parts.ROUTER, "router.proj"), (parts.EXPERTS, "experts"), ("mlp.shared_experts", "mlp"))
_UNUSED_BY_BORROWERS = (parts.KEY, parts.VALUE, parts.KEY_NORM, "self_attn.v_norm")  # the files may have them


def describe(stated: Stated) -> ModelConfig:
    model_config = describe_layers(stated)
    mixers = model_config.attention_layers.values()
    if {mixer.window for mixer in mixers} != {mixer.window for mixer in mixers if not mixer.borrows_kv}:
        raise ValueError(
            f"with num_kv_shared_layers {stated['num_kv_shared_layers']}, some layers have no keys and values to share"
        )
    return with_multimodal_names(model_config, _ENCODERS)


def describe_multimodal(stated: Stated) -> ModelConfig:
    return describe(text_config(stated, f"{stated['model_type']}_text"))


def describe_layers(stated: Stated) -> ModelConfig:
    """It also takes an assistant model, all of whose layers borrow the KV cache of its target."""
    require_supported(stated, "hidden_activation", "gelu_pytorch_tanh")
    require_supported(stated, "use_bidirectional_attention", "vision")
    config = checked_config(stated)
    mixers, has_experts = _mixers(config), getattr(config, "enable_moe_block", False)
    further = parts.Parts(tensors={parts.LAYER_SCALAR: (1,)})
    if per_layer_size := getattr(config, "hidden_size_per_layer_input", 0) or 0:
        require_supported(vars(config), "vocab_size_per_layer_input", config.vocab_size)
        further |= per_layer_inputs.layer_parts(config.hidden_size, per_layer_size, config.rms_norm_eps)
    borrowers = [number for number, mixer in enumerate(mixers) if mixer.borrows_kv]
    unused = tuple(f"model.layers.{number}.{name}." for number in borrowers for name in _UNUSED_BY_BORROWERS)
    return llama_like(
        config,
        mixers,
        [_feed_forward(config, mixer, has_experts) for mixer in mixers],
        mixers[-1].rope,
        has_output_norms=True,
        further=further,
        embedding_scale=math.sqrt(config.hidden_size),
        logit_cap=config.final_logit_softcapping,
        per_layer_size=per_layer_size,
        namings=(Naming(NORM_NAMES + _EXPERT_NAMES if has_experts else NORM_NAMES, foreign=unused),),
    )


def _mixers(config: Any) -> list[AttentionConfig]:
    by_kind = {}
    for kind in set(config.layer_types):
        own = config.per_layer_config[kind]
        by_kind[kind] = attention(
            own,
            **attention_biases(config),
            rope=read_rope(own, own.head_dim, kind, further_types=("proportional",)),
            score_scale=1.0,
            qk_norm=True,
            value_norm_eps=config.rms_norm_eps,
            values_are_keys=config.attention_k_eq_v and kind == "full_attention",
        )
    first_borrower = config.num_hidden_layers - config.num_kv_shared_layers
    return [
        replace(by_kind[kind], window=window, borrows_kv=number >= first_borrower)
        for number, (kind, window) in enumerate(zip(config.layer_types, read_windows(config), strict=True))
    ]


def _feed_forward(config: Any, mixer: AttentionConfig, has_experts: bool) -> FeedForward:
    is_wide = config.use_double_wide_mlp and mixer.borrows_kv
    dense = parts.MLPConfig(config.intermediate_size * (2 if is_wide else 1), gelu=True)
    if not has_experts:
        return dense
    sizes = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    if not all(sizes):
        raise ValueError("enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size")
    return NormedMoEConfig(*sizes, shared=dense, activation=Activation("gelu"), norm_eps=config.rms_norm_eps)
