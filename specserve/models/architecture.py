"""Reads config.json into the shape of a decoder, and refuses by name whatever we would run wrongly."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from specserve.models.rope import RopeSpec, read_rope
from specserve_kernels.ops import CacheSpec
from specserve_quant.errors import CheckpointError
from specserve_quant.folder import read_json, transformers_config
from specserve_quant.layer_shape import DOWN, GATE, KEY, OUTPUT, QUERY, UP, VALUE, LayerShape, MatrixShape

ARCHITECTURES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "max_position_embeddings",
)


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # for each layer, its sliding window
    norm_eps: float
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_head: bool
    rope: RopeSpec
    dtype: torch.dtype | None  # as the config states it
    non_causal_layers: frozenset[int] = frozenset()

    @property
    def layer_parameters(self) -> int:
        """Of the matrices of all layers; norms and biases are negligible."""
        layer = (2 * (self.heads + self.kv_heads) * self.head_dim + 3 * self.mlp_size) * self.hidden_size
        return len(self.windows) * layer

    @property
    def vocab_parameters(self) -> int:
        return (2 - self.tied_head) * self.vocab_size * self.hidden_size

    @property
    def input_widths(self) -> list[int]:
        """Of a layer's matrices."""
        return [self.hidden_size, self.heads * self.head_dim, self.mlp_size]

    def layer_shapes(self) -> list[LayerShape]:
        hidden, queries, keys = self.hidden_size, self.heads * self.head_dim, self.kv_heads * self.head_dim
        matrices = {
            QUERY: MatrixShape(hidden, queries, self.qkv_bias),
            KEY: MatrixShape(hidden, keys, self.qkv_bias),
            VALUE: MatrixShape(hidden, keys, self.qkv_bias),
            OUTPUT: MatrixShape(queries, hidden, self.output_bias),
            GATE: MatrixShape(hidden, self.mlp_size, self.mlp_bias),
            UP: MatrixShape(hidden, self.mlp_size, self.mlp_bias),
            DOWN: MatrixShape(self.mlp_size, hidden, self.mlp_bias),
        }
        return [LayerShape(matrices, self.head_dim, self.norm_eps, self.qk_norm, window) for window in self.windows]

    def cache_specs(self, dtype: torch.dtype) -> list[CacheSpec]:
        return [
            CacheSpec(self.kv_heads, self.head_dim, dtype, window, layer not in self.non_causal_layers)
            for layer, window in enumerate(self.windows)
        ]


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    return describe_architecture(read_json(path), path)


def describe_architecture(stated: dict[str, Any], path: Path) -> Architecture:
    try:
        _refuse_unsupported(stated)
        return _describe(transformers_config(stated))
    except Exception as error:  # transformers' validators raise many kinds
        raise CheckpointError(f"cannot use {path}: {error}") from error


def _refuse_unsupported(stated: dict[str, Any]) -> None:
    supported = ", ".join(ARCHITECTURES)
    for name in stated.get("architectures") or ():
        if name not in ARCHITECTURES:
            raise ValueError(f"the architecture {name} is not supported; supported: {supported}")
    if stated.get("model_type") not in ARCHITECTURES.values():
        raise ValueError(f"model_type {stated.get('model_type')!r} is not supported; supported: {supported}")
    if stated.get("hidden_act", "silu") not in ("silu", "swish"):
        raise ValueError(f"hidden_act {stated['hidden_act']!r} is not supported; supported: silu")
    for name in _SIZES:
        if (size := stated.get(name)) is not None and not (isinstance(size, int) and size > 0):
            raise ValueError(f"{name} must be a positive integer, got {size!r}")
    if stated.get("dual_chunk_attention_config"):
        raise ValueError("dual_chunk_attention_config is not supported")


def _windows(config: Any) -> tuple[int | None, ...]:
    window = None if config.model_type == "llama" else config.sliding_window
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise ValueError(f"layer_types has {kind!r}, which is not supported")
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def _describe(config: Any) -> Architecture:
    family, heads = config.model_type, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if heads % config.num_key_value_heads:
        raise ValueError(f"num_key_value_heads ({config.num_key_value_heads}) must divide the {heads} heads")
    attention_bias = family in ("llama", "qwen3") and config.attention_bias
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        heads=heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        windows=_windows(config),
        norm_eps=config.rms_norm_eps,
        qkv_bias=attention_bias or family == "qwen2",
        output_bias=attention_bias,
        mlp_bias=family == "llama" and config.mlp_bias,
        qk_norm=family == "qwen3",
        tied_head=config.tie_word_embeddings,
        rope=read_rope(config, head_dim),
        dtype=config.dtype,
    )
