"""Phi-3, Phi-4 and Phi-4-mini: Llama with fused matrices, and with a rope that may be partial or LongRoPE."""

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention, attention_layers, checked_config, llama_like
from specserve.models.naming import FUSED_GATE_UP, FUSED_QKV, Naming
from specserve.models.rope import read_rope


def describe(stated: Stated) -> ModelConfig:
    config = checked_config(stated)
    rope = read_rope(config, attention(config).head_dim, can_be_partial=True, further_types=("longrope",))
    return llama_like(config, attention_layers(config), rope=rope, namings=(Naming(fused=(FUSED_QKV, FUSED_GATE_UP)),))
