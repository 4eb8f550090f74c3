"""Mixtral: Mistral with a mixture of experts in every layer."""

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_layers, checked_config, llama_like
from specserve.models.layer_shape import MoEConfig
from specserve.models.naming import Naming


def describe(stated: Stated) -> ModelConfig:
    config = checked_config(stated)
    renamed = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    experts = MoEConfig(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return llama_like(config, attention_layers(config), experts, namings=(Naming((*renamed.items(),)),))
