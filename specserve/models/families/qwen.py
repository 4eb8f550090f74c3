"""The first Qwen."""

from dataclasses import replace

import torch

from specserve.models import layer_shape as parts
from specserve.models.config import ModelConfig
from specserve.models.families import qwen2
from specserve.models.families.common import Stated, require_supported
from specserve.models.naming import EMBEDDING, FINAL_NORM, FUSED_QKV, Naming


def describe(stated: Stated) -> ModelConfig:
    """Qwen2 under other names, up to `seq_length`. Past that it would scale its rope and its scores."""
    for name in ("no_bias", "scale_attn_weights", "rotary_pct"):
        require_supported(stated, name, True)
    needed = (
        "vocab_size",
        "hidden_size",
        "num_hidden_layers",
        "num_attention_heads",
        "intermediate_size",
        "seq_length",
    )
    if missing := [name for name in needed if name not in stated]:
        raise ValueError(f"it lacks {missing[0]}")
    model_config = qwen2.describe(
        {name: stated[name] for name in (*needed, "torch_dtype", "dtype", "tie_word_embeddings") if name in stated}
        | {
            "model_type": "qwen2",
            "intermediate_size": stated["intermediate_size"] // 2,  # it counts gate and up together
            "num_key_value_heads": stated["num_attention_heads"],
            "head_dim": stated.get("kv_channels", 128),
            "max_position_embeddings": stated["seq_length"],
            "rms_norm_eps": stated.get("layer_norm_epsilon", 1e-6),
            "rope_theta": float(stated.get("rotary_emb_base", 10000)),
        }
    )
    renamed = {
        **{EMBEDDING: "transformer.wte", FINAL_NORM: "transformer.ln_f", "model.layers": "transformer.h"},
        **{parts.ATTENTION_NORM: "ln_1", FUSED_QKV: "attn.c_attn", parts.OUTPUT: "attn.c_proj", "self_attn": "attn"},
        **{parts.MLP_NORM: "ln_2", "gate_proj": "w2", "up_proj": "w1", "down_proj": "c_proj"},
    }
    flags = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    return replace(
        model_config,
        dtype=next((dtype for flag, dtype in flags.items() if stated.get(flag)), model_config.dtype),
        namings=(Naming((*renamed.items(),), fused=(FUSED_QKV,)),),
    )
