"""Gemma 3: sliding and full attention layers, with norms on their outputs too."""

import math
from dataclasses import replace

from specserve.models import layer_shape as parts
from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, checked_config, llama_like, require_supported
from specserve.models.naming import Naming
from specserve.models.rope import read_rope


def describe(stated: Stated) -> ModelConfig:
    require_supported(stated, "hidden_activation", "gelu_pytorch_tanh")
    require_supported(stated, "use_bidirectional_attention", False)
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        require_supported(stated, name)
    config = checked_config(stated)
    full, sliding = (read_rope(config, config.head_dim, kind) for kind in ("full_attention", "sliding_attention"))
    renamed = (
        (parts.MLP_NORM, "pre_feedforward_layernorm"),
        (parts.ATTENTION_OUTPUT_NORM, "post_attention_layernorm"),
        (parts.MLP_OUTPUT_NORM, "post_feedforward_layernorm"),
    )
    return llama_like(
        config,
        replace(full, max_positions=config.max_position_embeddings),  # which counts the scaling already
        **attention_biases(config),
        window_rope=sliding,
        qk_norm=True,
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=math.sqrt(config.hidden_size),
        score_scale=config.query_pre_attn_scalar**-0.5,
        gelu=True,
        namings=(Naming(renamed),),
    )


def describe_multimodal(stated: Stated) -> ModelConfig:
    """The text model within. transformers has stored it under two prefixes."""
    outer = {name: stated[name] for name in ("torch_dtype", "dtype") if name in stated}
    model_config = describe(outer | stated["text_config"] | {"model_type": "gemma3_text"})
    images = tuple(f"{prefix}{part}" for prefix in ("", "model.") for part in ("vision_tower", "multi_modal_projector"))
    prefixes = [
        (("model.", "language_model.model."), ("lm_head", "language_model.lm_head")),
        (("model.", "model.language_model."),),
    ]
    return replace(
        model_config,
        namings=tuple(Naming((*model_config.namings[0].replacements, *own), foreign=images) for own in prefixes),
    )
