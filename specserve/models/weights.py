"""Loads a decoder's weights into a backend, one matrix at a time."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from specserve.limits import size_text
from specserve.models.architecture import Architecture
from specserve_kernels.ops import Backend, Norm, Weight
from specserve_kernels.quantized import Matrix
from specserve_quant.errors import CheckpointError
from specserve_quant.formats.base import Format
from specserve_quant.formats.kv_scales import read_kv_scales
from specserve_quant.scheme import Scheme, round_to_nearest
from specserve_quant.tensors import TensorReader

logger = logging.getLogger(__name__)

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


@dataclass(frozen=True)
class Precision:
    """How to hold the matrices that a checkpoint stores unquantized, and how to multiply those that are quantized."""

    dtype: torch.dtype
    layers: Scheme | None = None  # to round the layers' matrices to
    vocab: Scheme | None = None  # the same for the embedding and the head
    round_activations: bool = True
    short_vocab: Sequence[int] = ()  # the tokens of a second, cheaper head


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Norm | None
    qkv: Weight
    query_norm: Norm | None
    key_norm: Norm | None
    output: Weight
    mlp_norm: Norm
    gate_up: Weight
    down: Weight
    kv_scales: torch.Tensor | None  # [2, KV heads], as the checkpoint states them for an e4m3 cache


@dataclass(frozen=True)
class Head:
    weight: Weight
    tokens: torch.Tensor | None = None  # int32, on the device: that of each output, if it has only some


@dataclass(frozen=True)
class DecoderWeights:
    embedding: Weight
    layers: list[LayerWeights]
    final_norm: Norm
    head: Head
    dtype: torch.dtype  # of the activations, where a backend keeps them narrow
    short_head: Head | None = None

    @property
    def nbytes(self) -> int:
        heads = (head.weight for head in (self.head, self.short_head) if head and head.weight is not self.embedding)
        matrices = [self.embedding, *heads]
        matrices += [matrix for layer in self.layers for matrix in (layer.qkv, layer.output, layer.gate_up, layer.down)]
        return sum(matrix.nbytes for matrix in matrices)


class WeightLoader:
    def __init__(
        self, tensors: TensorReader, layout: Format | None, shape: Architecture, backend: Backend, precision: Precision
    ) -> None:
        self._tensors, self._layout, self._shape = tensors, layout, shape
        self._backend, self._precision = backend, precision

    def load(self, label: str) -> DecoderWeights:
        shape, tensors, scheme = self._shape, self._tensors, self._precision.vocab
        console, description = Console(stderr=True), f"Loading {escape(label)}"
        indexes = track(
            range(len(shape.windows)), description, console=console, transient=True, disable=not console.is_terminal
        )
        layers = [self._layer(f"model.layers.{index}") for index in indexes]
        embedding_name = HEAD if shape.tied_head and f"{EMBEDDING}.weight" not in tensors else EMBEDDING
        table = tensors.read(f"{embedding_name}.weight", shape.vocab_size, shape.hidden_size)
        head = embedding = self._pack({embedding_name: table}, scheme)
        stored: Matrix = table
        if not shape.tied_head or any(name.startswith(f"{HEAD}.") for name in tensors):
            # As in transformers, a head that the file holds and that differs from the embedding is not tied.
            stored = self._matrix(HEAD, shape.vocab_size, shape.hidden_size)
            if not (isinstance(stored, torch.Tensor) and torch.equal(stored, table)):
                head = self._pack({HEAD: stored}, scheme)
        final_norm = self._norm("model.norm", shape.hidden_size)
        short_head, short_vocab = None, torch.tensor(self._precision.short_vocab, dtype=torch.int32)
        if len(short_vocab) and isinstance(stored, torch.Tensor):
            short_head = Head(self._pack({HEAD: stored[short_vocab]}, scheme), short_vocab.to(self._backend.device))
        weights = DecoderWeights(embedding, layers, final_norm, Head(head), self._precision.dtype, short_head)
        tensors.refuse_unread()
        logger.info("Weights of %s: %s", label, size_text(weights.nbytes))
        return weights

    def _layer(self, prefix: str, attention_inputs: int | None = None) -> LayerWeights:
        shape, attention, mlp = self._shape, f"{prefix}.self_attn", f"{prefix}.mlp"
        hidden, queries, keys = shape.hidden_size, shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        gate_up = {f"{mlp}.gate_proj": shape.mlp_size, f"{mlp}.up_proj": shape.mlp_size}
        return LayerWeights(
            attention_norm=self._norm(f"{prefix}.input_layernorm", hidden),
            qkv=self._linear(qkv, attention_inputs or hidden, shape.qkv_bias),
            query_norm=self._norm(f"{attention}.q_norm", shape.head_dim) if shape.qk_norm else None,
            key_norm=self._norm(f"{attention}.k_norm", shape.head_dim) if shape.qk_norm else None,
            output=self._linear({f"{attention}.o_proj": hidden}, queries, shape.output_bias),
            mlp_norm=self._norm(f"{prefix}.post_attention_layernorm", hidden),
            gate_up=self._linear(gate_up, hidden, shape.mlp_bias, gated=True),
            down=self._linear({f"{mlp}.down_proj": hidden}, shape.mlp_size, shape.mlp_bias),
            kv_scales=read_kv_scales(self._tensors, attention, shape.kv_heads),
        )

    def _norm(self, name: str, width: int) -> Norm:
        weight = self._tensors.read(f"{name}.weight", width)
        return Norm(weight.to(self._backend.device, torch.float32, copy=True), self._shape.norm_eps)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        if self._layout is None:
            return self._tensors.read(f"{name}.weight", outputs, inputs)
        return self._layout.matrix(self._tensors, name, outputs, inputs)

    def _linear(self, outputs: dict[str, int], inputs: int, has_bias: bool, gated: bool = False) -> Weight:
        tensors = self._tensors
        parts = {name: self._matrix(name, rows, inputs) for name, rows in outputs.items()}
        biases = [tensors.read(f"{name}.bias", rows) for name, rows in outputs.items() if has_bias]
        for bias in (f"{name}.bias" for name in outputs):
            if bias in tensors.unread and not tensors.view(bias).any():  # auto-gptq gives every layer one
                tensors.unread.discard(bias)
        return self._pack(parts, self._precision.layers, torch.cat(biases) if has_bias else None, gated)

    def _pack(
        self, parts: dict[str, Matrix], scheme: Scheme | None, bias: torch.Tensor | None = None, gated: bool = False
    ) -> Weight:
        dtype = self._precision.dtype
        for name, part in parts.items():
            if not isinstance(part, torch.Tensor):
                continue
            if scheme:
                parts[name] = round_to_nearest(part.to(self._backend.device), scheme)
            elif dtype == torch.float16 != part.dtype and part.abs().max() > torch.finfo(dtype).max:
                raise CheckpointError(f"{name} has values beyond the range of float16; use the dtype bfloat16")
        return self._backend.pack([*parts.values()], dtype, bias, gated, self._precision.round_activations)
