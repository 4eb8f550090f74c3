"""Attention over the KV cache: multi-head, grouped-query (GQA) or sliding-window."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch

from specserve.models.workspace import Workspace
from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import KvCache, Norm, Rope, Weight


class LayerCache(NamedTuple):
    """Where one layer finds the batch and keeps its tokens."""

    cache: KvCache
    metadata: AttentionMetadata
    rope_table: torch.Tensor


@dataclass(frozen=True)
class TokenMixer(ABC):
    """The part of a layer through which tokens see each other."""

    norm: Norm | None  # of its input
    output: Weight
    output_norm: Norm | None
    kv_scales: torch.Tensor | None  # [2, KV heads], as the checkpoint states them for an e4m3 cache

    @abstractmethod
    def project_and_cache(self, space: Workspace, x: Activations, norm: Norm | None, cache: LayerCache) -> Activations:
        """Writes the tokens' keys and values to the cache, and returns their rotated queries."""

    def mix(
        self, space: Workspace, x: Activations, cache: LayerCache, totals: torch.Tensor | None = None
    ) -> Activations:
        """With `totals`, as [KV heads, places], it also adds up the attention that each key gets."""
        qkv, spec = self.project_and_cache(space, x, self.norm, cache), cache.cache.spec
        if totals is not None:
            space.ops.weigh_keys(qkv, cache.metadata, cache.cache, totals)
        attended = space.activations("attended", spec.query_heads(qkv.width) * spec.head_dim)
        space.ops.attention(qkv, cache.metadata, cache.cache, attended)
        return attended

    def output_inputs(self, space: Workspace, mixed: Activations) -> Activations:
        """What the output projection multiplies."""
        return space.inputs_of(self.output, "attended", mixed)

    def add_output(self, space: Workspace, inputs: Activations, stream: Activations) -> None:
        space.add_linear(inputs, self.output, stream, self.output_norm)


@dataclass(frozen=True)
class Attention(TokenMixer):
    qkv: Weight
    query_norm: Norm | None
    key_norm: Norm | None

    def project_and_cache(self, space: Workspace, x: Activations, norm: Norm | None, cache: LayerCache) -> Activations:
        qkv = space.linear("qkv", x, self.qkv, norm)
        space.ops.rope_and_cache(
            qkv, Rope(cache.rope_table, self.query_norm, self.key_norm), cache.metadata, cache.cache
        )
        return qkv
