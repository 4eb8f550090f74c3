"""Gemma 3: sliding and full attention layers, with norms on their outputs too."""

import math
from dataclasses import replace

from specserve.models import layer_shape as parts
from specserve.models.config import ModelConfig
from specserve.models.families.common import (
    Stated,
    attention_biases,
    attention_layers,
    checked_config,
    llama_like,
    require_supported,
    text_config,
    with_multimodal_names,
)
from specserve.models.naming import Naming
from specserve.models.rope import read_rope

NORM_NAMES = (
    (parts.MLP_NORM, "pre_feedforward_layernorm"),
    (parts.ATTENTION_OUTPUT_NORM, "post_attention_layernorm"),
    (parts.MLP_OUTPUT_NORM, "post_feedforward_layernorm"),
)


def describe(stated: Stated) -> ModelConfig:
    require_supported(stated, "hidden_activation", "gelu_pytorch_tanh")
    require_supported(stated, "use_bidirectional_attention", False)
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        require_supported(stated, name)
    config = checked_config(stated)
    full, sliding = (read_rope(config, config.head_dim, kind) for kind in ("full_attention", "sliding_attention"))
    mixers = attention_layers(
        config, **attention_biases(config), qk_norm=True, score_scale=config.query_pre_attn_scalar**-0.5
    )
    return llama_like(
        config,
        [replace(mixer, rope=sliding) if mixer.window else mixer for mixer in mixers],
        parts.MLPConfig(config.intermediate_size, gelu=True),
        replace(full, max_positions=config.max_position_embeddings),  # which counts the scaling already
        has_output_norms=True,
        norm_offset=1.0,
        embedding_scale=math.sqrt(config.hidden_size),
        namings=(Naming(NORM_NAMES),),
    )


def describe_multimodal(stated: Stated) -> ModelConfig:
    return with_multimodal_names(
        describe(text_config(stated, "gemma3_text")), ("vision_tower", "multi_modal_projector")
    )
