"""Loads a decoder's weights into a backend, one matrix at a time."""

from dataclasses import dataclass

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from specserve.models.architecture import Architecture
from specserve_kernels.ops import Backend, Norm, Weight
from specserve_quant.errors import CheckpointError
from specserve_quant.tensors import TensorReader

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Norm
    qkv: Weight
    query_norm: Norm | None
    key_norm: Norm | None
    output: Weight
    mlp_norm: Norm
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class DecoderWeights:
    embedding: Weight
    layers: list[LayerWeights]
    final_norm: Norm
    head: Weight


class WeightLoader:
    def __init__(self, tensors: TensorReader, shape: Architecture, backend: Backend, dtype: torch.dtype) -> None:
        self._tensors, self._shape, self._backend, self._dtype = tensors, shape, backend, dtype

    def load(self, label: str) -> DecoderWeights:
        shape = self._shape
        indexes = track(range(len(shape.windows)), f"Loading {escape(label)}", console=Console(stderr=True))
        layers = [self._layer(f"model.layers.{index}") for index in indexes]
        embedding_name = HEAD if shape.tied_head and EMBEDDING not in self._tensors else EMBEDDING
        table = self._tensors.read(embedding_name, shape.vocab_size, shape.hidden_size)
        head = embedding = self._pack(embedding_name, [table])
        if not shape.tied_head or HEAD in self._tensors:
            # As in transformers, a head that the file holds and that differs from the embedding is not tied.
            stored = self._tensors.read(HEAD, shape.vocab_size, shape.hidden_size)
            if not torch.equal(stored, table):
                head = self._pack(HEAD, [stored])
        weights = DecoderWeights(embedding, layers, self._norm("model.norm", shape.hidden_size), head)

        if unused := sorted(name for name in self._tensors.unread if not name.endswith("rotary_emb.inv_freq")):
            raise CheckpointError(
                f"{self._tensors.folder} has {len(unused)} tensors that its config.json does not account for, "
                f"such as {unused[0]}"
            )
        return weights

    def _layer(self, prefix: str) -> LayerWeights:
        shape, attention, mlp = self._shape, f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, queries, keys = shape.hidden_size, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        gate_up = {f"{mlp}.gate_proj": shape.mlp_size, f"{mlp}.up_proj": shape.mlp_size}
        return LayerWeights(
            attention_norm=self._norm(f"{prefix}.input_layernorm", hidden),
            qkv=self._linear(qkv, hidden, shape.qkv_bias),
            query_norm=self._norm(f"{attention}.q_norm", shape.head_dim) if shape.qk_norm else None,
            key_norm=self._norm(f"{attention}.k_norm", shape.head_dim) if shape.qk_norm else None,
            output=self._linear({f"{attention}.o_proj": hidden}, queries, shape.output_bias),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=self._linear(gate_up, hidden, shape.mlp_bias, gated=True),
            down=self._linear({f"{mlp}.down_proj": hidden}, shape.mlp_size, shape.mlp_bias),
        )

    def _norm(self, name: str, width: int) -> Norm:
        return Norm(self._tensors.read(f"{name}.weight", width).to(torch.float32, copy=True), self._shape.norm_eps)

    def _linear(self, outputs: dict[str, int], inputs: int, has_bias: bool, gated: bool = False) -> Weight:
        parts = [self._tensors.read(f"{name}.weight", rows, inputs) for name, rows in outputs.items()]
        biases = [self._tensors.read(f"{name}.bias", rows) for name, rows in outputs.items() if has_bias]
        return self._pack(" or ".join(outputs), parts, torch.cat(biases) if has_bias else None, gated)

    def _pack(
        self, name: str, parts: list[torch.Tensor], bias: torch.Tensor | None = None, gated: bool = False
    ) -> Weight:
        narrowed = [part for part in parts if self._dtype == torch.float16 != part.dtype]
        if any(part.abs().max() > torch.finfo(torch.float16).max for part in narrowed):
            raise CheckpointError(f"{name} has values beyond the range of float16; use the dtype bfloat16")
        return self._backend.pack(parts, self._dtype, bias, gated)
