"""gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from specserve.models.config import ModelConfig
from specserve.models.families.common import Stated, attention_biases, attention_layers, checked_config, llama_like
from specserve.models.layer_shape import ROUTER, MoEConfig
from specserve.models.naming import Naming
from specserve_kernels.ops import Activation


def describe(stated: Stated) -> ModelConfig:
    config = checked_config(stated)
    # gate * sigmoid(alpha * gate) is silu(alpha * gate) / alpha. Older releases of transformers have no such settings.
    alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    experts = MoEConfig(
        count=config.num_local_experts,
        top_k=config.num_experts_per_tok,
        size=config.intermediate_size,
        has_bias=True,
        activation=Activation("silu", 1 / alpha, alpha, limit, factor_offset=1.0),
        is_interleaved=True,
    )
    mixers = attention_layers(config, **attention_biases(config), has_sinks=True)
    return llama_like(config, mixers, experts, namings=(Naming(((ROUTER, "mlp.router"),)),))
