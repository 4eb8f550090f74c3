"""What the families' config.json files have in common."""

from dataclasses import replace
from typing import Any

from specserve.checkpoint.folder import transformers_config
from specserve.models.config import ModelConfig
from specserve.models.rope import RopeSpec, read_rope

Stated = dict[str, Any]

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "moe_intermediate_size", "num_experts_per_tok"),
    *("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"),
    *("decoder_sparse_step", "query_pre_attn_scalar", "kv_channels", "seq_length"),
)
_MOST_EXPERTS = 1024


def require_supported(stated: Stated, name: str, *supported: Any) -> None:
    if stated.get(name) is not None and stated[name] not in supported:
        listed = f"; supported: {supported[0]}" if supported else ""
        raise ValueError(f"{name} {stated[name]!r} is not supported{listed}")


def checked_config(stated: Stated) -> Any:
    for name in _SIZES:
        if (size := stated.get(name)) is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
    require_supported(stated, "dual_chunk_attention_config", {})
    return transformers_config(stated)


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None) if hasattr(type(config), "sliding_window") else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise ValueError(f"layer_types has {kind!r}, which is not supported")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def llama_like(config: Any, rope: RopeSpec | None = None, **particular: Any) -> ModelConfig:
    """Reads the keys that all families share. `particular` sets the fields in which this one differs."""
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % config.num_key_value_heads:
        raise ValueError(f"num_key_value_heads ({config.num_key_value_heads}) must divide the {heads} heads")
    if not particular.get("gelu"):
        require_supported(vars(config), "hidden_act", "silu", "swish")
    model_config = ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        rope=rope or read_rope(config, head_dim),
        dtype=config.dtype,
    )
    model_config = replace(model_config, **particular)
    if (experts := model_config.experts) and not (experts.top_k and experts.top_k <= experts.count <= _MOST_EXPERTS):
        raise ValueError(
            f"num_experts_per_tok is {experts.top_k}, of {experts.count} experts; at most {_MOST_EXPERTS} are supported"
        )
    return model_config


def attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}
