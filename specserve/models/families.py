"""Reads each family's config.json into an ModelConfig, and refuses by name whatever we would run wrongly."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from specserve.checkpoint.folder import read_json, transformers_config
from specserve.errors import CheckpointError
from specserve.models import layer_shape as parts
from specserve.models.config import ModelConfig
from specserve.models.layer_shape import MLAConfig, MoEConfig
from specserve.models.naming import EMBEDDING, FINAL_NORM, FUSED_QKV, Naming
from specserve.models.rope import RopeSpec, read_rope

Stated = dict[str, Any]

_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "max_position_embeddings"),
    *("num_attention_heads", "num_key_value_heads", "head_dim", "moe_intermediate_size", "num_experts_per_tok"),
    *("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"),
    *("decoder_sparse_step", "query_pre_attn_scalar", "kv_channels", "seq_length"),
)
_MOST_EXPERTS = 1024


def _only(stated: Stated, name: str, *supported: Any) -> None:
    if stated.get(name) is not None and stated[name] not in supported:
        listed = f"; supported: {supported[0]}" if supported else ""
        raise ValueError(f"{name} {stated[name]!r} is not supported{listed}")


def _config(stated: Stated) -> Any:
    for name in _SIZES:
        if (size := stated.get(name)) is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
    _only(stated, "dual_chunk_attention_config", {})
    return transformers_config(stated)


def _windows(config: Any) -> tuple[int | None, ...]:
    window = getattr(config, "sliding_window", None) if hasattr(type(config), "sliding_window") else None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise ValueError(f"layer_types has {kind!r}, which is not supported")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _common(config: Any, rope: RopeSpec | None = None, **particular: Any) -> ModelConfig:
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % config.num_key_value_heads:
        raise ValueError(f"num_key_value_heads ({config.num_key_value_heads}) must divide the {heads} heads")
    if not particular.get("gelu"):
        _only(vars(config), "hidden_act", "silu", "swish")
    shape = ModelConfig(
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
    shape = replace(shape, **particular)
    if (experts := shape.experts) and not (experts.top_k and experts.top_k <= experts.count <= _MOST_EXPERTS):
        raise ValueError(
            f"num_experts_per_tok is {experts.top_k}, of {experts.count} experts; at most {_MOST_EXPERTS} are supported"
        )
    return shape


def _biases(config: Any) -> dict[str, Any]:
    return {"qkv_bias": config.attention_bias, "output_bias": config.attention_bias}


def _llama(stated: Stated) -> ModelConfig:
    config = _config(stated)
    return _common(config, **_biases(config), mlp_bias=config.mlp_bias)


def _mistral(stated: Stated) -> ModelConfig:
    return _common(_config(stated))


def _mixtral(stated: Stated) -> ModelConfig:
    config = _config(stated)
    renamed = {".mlp.": ".block_sparse_moe.", "gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
    experts = MoEConfig(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size)
    return _common(config, experts=experts, namings=(Naming((*renamed.items(),)),))


def _qwen2(stated: Stated) -> ModelConfig:
    return _common(_config(stated), qkv_bias=True)


def _qwen3(stated: Stated) -> ModelConfig:
    config = _config(stated)
    return _common(config, **_biases(config), qk_norm=True)


def _qwen3_moe(stated: Stated) -> ModelConfig:
    config = _config(stated)
    experts = MoEConfig(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, 0, config.norm_topk_prob
    )
    skipped = (layer for layer in range(config.num_hidden_layers) if (layer + 1) % config.decoder_sparse_step)
    return replace(
        _common(config, **_biases(config), qk_norm=True, experts=experts),
        dense_layers=frozenset([*skipped, *config.mlp_only_layers]),
    )


def _first_qwen(stated: Stated) -> ModelConfig:
    """Qwen2 under other names, up to `seq_length`. Past that it would scale its rope and its scores."""
    for name in ("no_bias", "scale_attn_weights", "rotary_pct"):
        _only(stated, name, True)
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
    shape = _qwen2(
        {name: stated[name] for name in (*needed, "torch_dtype", "dtype", "tie_word_embeddings") if name in stated}
        | {
            "model_type": "qwen2",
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
        shape,
        mlp_size=shape.mlp_size // 2,  # it counts gate and up together
        dtype=next((dtype for flag, dtype in flags.items() if stated.get(flag)), shape.dtype),
        namings=(Naming((*renamed.items(),), fuses_qkv=True),),
    )


def _deepseek_v2(stated: Stated) -> ModelConfig:
    for name, only in {
        "topk_method": "greedy",
        "scoring_func": "softmax",
        "moe_layer_freq": 1,
        "norm_topk_prob": False,
    }.items():
        _only(stated, name, only)
    config = _config(stated)
    size, rope = config.moe_intermediate_size, config.rope_parameters
    sharpening = 1.0
    if rope["rope_type"] != "default" and rope.get("mscale_all_dim"):
        sharpening += 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))
    return _common(
        config,
        **_biases(config),
        mlp_bias=config.mlp_bias,
        kv_heads=1,
        head_dim=config.v_head_dim,
        score_scale=sharpening**2 / math.sqrt(config.qk_nope_head_dim + config.qk_rope_head_dim),
        latent=MLAConfig(config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim, config.q_lora_rank),
        experts=MoEConfig(
            config.n_routed_experts,
            config.num_experts_per_tok,
            size,
            size * (config.n_shared_experts or 0),
            False,
            config.routed_scaling_factor,
        ),
        dense_layers=frozenset(range(config.first_k_dense_replace)),
    )


def _gemma3_text(stated: Stated) -> ModelConfig:
    _only(stated, "hidden_activation", "gelu_pytorch_tanh")
    _only(stated, "use_bidirectional_attention", False)
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        _only(stated, name)
    config = _config(stated)
    full, sliding = (read_rope(config, config.head_dim, kind) for kind in ("full_attention", "sliding_attention"))
    renamed = (
        (parts.MLP_NORM, "pre_feedforward_layernorm"),
        (parts.ATTENTION_OUTPUT_NORM, "post_attention_layernorm"),
        (parts.MLP_OUTPUT_NORM, "post_feedforward_layernorm"),
    )
    return _common(
        config,
        replace(full, max_positions=config.max_position_embeddings),  # which counts the scaling already
        **_biases(config),
        window_rope=sliding,
        qk_norm=True,
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=math.sqrt(config.hidden_size),
        score_scale=config.query_pre_attn_scalar**-0.5,
        gelu=True,
        namings=(Naming(renamed),),
    )


def _gemma3(stated: Stated) -> ModelConfig:
    """The text model within. transformers has stored it under two prefixes."""
    outer = {name: stated[name] for name in ("torch_dtype", "dtype") if name in stated}
    shape = _gemma3_text(outer | stated["text_config"] | {"model_type": "gemma3_text"})
    images = tuple(f"{prefix}{part}" for prefix in ("", "model.") for part in ("vision_tower", "multi_modal_projector"))
    prefixes = [
        (("model.", "language_model.model."), ("lm_head", "language_model.lm_head")),
        (("model.", "model.language_model."),),
    ]
    return replace(
        shape, namings=tuple(Naming((*shape.namings[0].replacements, *own), foreign=images) for own in prefixes)
    )


class Family(NamedTuple):
    model_type: str
    describe: Callable[[Stated], ModelConfig]


FAMILIES = {
    "LlamaForCausalLM": Family("llama", _llama),
    "MistralForCausalLM": Family("mistral", _mistral),
    "MixtralForCausalLM": Family("mixtral", _mixtral),
    "QWenLMHeadModel": Family("qwen", _first_qwen),
    "Qwen2ForCausalLM": Family("qwen2", _qwen2),
    "Qwen3ForCausalLM": Family("qwen3", _qwen3),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", _qwen3_moe),
    "DeepseekV2ForCausalLM": Family("deepseek_v2", _deepseek_v2),
    "Gemma3ForCausalLM": Family("gemma3_text", _gemma3_text),
    "Gemma3ForConditionalGeneration": Family("gemma3", _gemma3),
}


def read_model_config(folder: Path) -> ModelConfig:
    path = folder / "config.json"
    return parse_model_config(read_json(path), path)


def parse_model_config(stated: Stated, path: Path) -> ModelConfig:
    try:
        return _family(stated).describe(stated)
    except Exception as error:  # transformers' validators raise many kinds
        raise CheckpointError(f"cannot use {path}: {error}") from error


def _family(stated: Stated) -> Family:
    supported = ", ".join(FAMILIES)
    for name in stated.get("architectures") or ():
        if name not in FAMILIES:
            raise ValueError(f"the architecture {name} is not supported; supported: {supported}")
    for family in FAMILIES.values():
        if family.model_type == stated.get("model_type"):
            return family
    raise ValueError(f"model_type {stated.get('model_type')!r} is not supported; supported: {supported}")
