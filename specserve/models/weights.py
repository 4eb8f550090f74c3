"""A decoder's weights as a backend holds them: all of them, or one rank's share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specserve.checkpoint.scheme import Scheme
from specserve_kernels.ops import ExpertWeights, Norm, Weight


@dataclass(frozen=True)
class Precision:
    """How to hold the matrices that a checkpoint stores unquantized, and how to multiply those that are quantized."""

    dtype: torch.dtype
    layers: Scheme | None = None  # to round the layers' matrices to
    vocab: Scheme | None = None  # the same for the embedding and the head
    round_activations: bool = True
    short_vocab: Sequence[int] = ()  # the tokens of a second, cheaper head


@dataclass(frozen=True)
class Mlp:
    gate_up: Weight
    down: Weight


@dataclass(frozen=True)
class MoEWeights:
    router: Weight
    gate_up: ExpertWeights
    down: ExpertWeights


@dataclass(frozen=True)
class MLAWeights:
    """Keys and values are never expanded: each head takes its query into the latent space, and its output back."""

    query_down: Weight | None
    query_norm: Norm | None  # after that
    query: Weight
    into_latent: ExpertWeights  # one for each head
    latent: Weight
    latent_norm: Norm
    latent_columns: torch.Tensor  # of a row of qkv, for the outputs of `latent`
    out_of_latent: ExpertWeights


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Norm | None
    qkv: Weight | MLAWeights
    query_norm: Norm | None
    key_norm: Norm | None
    output: Weight
    attention_output_norm: Norm | None
    mlp_norm: Norm | None
    mlp: Mlp | None  # that every token takes
    mixture: MoEWeights | None
    mlp_output_norm: Norm | None
    kv_scales: torch.Tensor | None  # [2, KV heads], as the checkpoint states them for an e4m3 cache


def _matrix_bytes(part: object) -> int:
    if isinstance(part, LayerWeights | MLAWeights | Mlp | MoEWeights):
        return sum(map(_matrix_bytes, vars(part).values()))
    return part.nbytes if isinstance(part, Weight) else 0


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
        return sum(map(_matrix_bytes, [self.embedding, *heads, *self.layers]))
