"""What the families' config.json files have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from specserve.checkpoint.folder import transformers_config
from specserve.models.config import ModelConfig
from specserve.models.layer_shape import LayerShape, MixerConfig, MLPConfig, MoEConfig, Parts
from specserve.models.layers.attention import AttentionConfig
from specserve.models.naming import Naming
from specserve.models.rope import RopeSpec, read_rope

Stated = dict[str, Any]
FeedForward = MLPConfig | MoEConfig

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "moe_intermediate_size", "num_experts_per_tok"),
    *("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"),
    *("shared_expert_intermediate_size", "decoder_sparse_step", "query_pre_attn_scalar", "kv_channels", "seq_length"),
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


def read_windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None) if hasattr(type(config), "sliding_window") else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise ValueError(f"layer_types has {kind!r}, which is not supported")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _head_dim(config: Any) -> int:
    size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return size


def attention(config: Any, **particular: Any) -> AttentionConfig:
    """Reads the keys that all families share. `particular` sets the fields in which this one differs."""
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads ({kv_heads}) must divide the {heads} heads")
    return replace(AttentionConfig(heads=heads, kv_heads=kv_heads, head_dim=_head_dim(config)), **particular)


def attention_layers(config: Any, **particular: Any) -> list[AttentionConfig]:
    """The same for each layer, with its sliding window."""
    return [attention(config, window=window, **particular) for window in read_windows(config)]


def attention_biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def llama_like(
    config: Any,
    mixers: Sequence[MixerConfig],
    feed_forward: FeedForward | Sequence[FeedForward] | None = None,
    rope: RopeSpec | None = None,
    has_output_norms: bool = False,
    further: Parts | None = None,
    **particular: Any,
) -> ModelConfig:
    """`feed_forward` is that of all layers or of each, and by default Llama's. `particular` sets further fields."""
    if not hasattr(config, "hidden_activation"):  # Gemma's name for it
        require_supported(vars(config), "hidden_act", "silu", "swish")
    feed_forward = feed_forward or MLPConfig(config.intermediate_size)
    feed_forwards = feed_forward if isinstance(feed_forward, Sequence) else [feed_forward] * len(mixers)
    for moe in feed_forwards:
        if isinstance(moe, MoEConfig) and not (moe.top_k and moe.top_k <= moe.count <= _MOST_EXPERTS):
            raise ValueError(
                f"num_experts_per_tok is {moe.top_k}, of {moe.count} experts; at most {_MOST_EXPERTS} are supported"
            )
    kinds = list(zip(mixers, feed_forwards, strict=True))
    shapes = {
        kind: LayerShape.of(config.hidden_size, config.rms_norm_eps, *kind, has_output_norms, further)
        for kind in set(kinds)
    }
    return ModelConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        layers=tuple(shapes[kind] for kind in kinds),
        norm_eps=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        rope=rope or read_rope(config, _head_dim(config)),
        dtype=config.dtype,
        **particular,
    )


def text_config(stated: Stated, model_type: str) -> Stated:
    """Of the text model within a multimodal one."""
    text: Stated = {name: stated[name] for name in ("torch_dtype", "dtype") if name in stated} | stated["text_config"]
    if stated.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    return text | {"model_type": model_type}


def with_multimodal_names(model_config: ModelConfig, encoders: Sequence[str]) -> ModelConfig:
    """transformers has stored the text model under two prefixes, and under none. `encoders` are the other modules."""
    (naming,) = model_config.namings
    others = [f"{prefix}{module}" for prefix in ("", "model.") for module in encoders]
    prefixes = [
        (("model.", "language_model.model."), ("lm_head", "language_model.lm_head")),
        (("model.", "model.language_model."),),
        (),
    ]
    namings = (
        Naming((*naming.replacements, *own), naming.fused, (*map(Naming(own), naming.foreign), *others))
        for own in prefixes
    )
    return replace(model_config, namings=tuple(namings))
