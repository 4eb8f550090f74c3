"""What all token mixers have in common."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import torch

from specserve.models.workspace import Workspace
from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import KvCache, Norm, Weight

Cache = TypeVar("Cache")


class LayerCache(NamedTuple):
    """Where one layer finds the batch and keeps its tokens."""

    cache: KvCache
    metadata: AttentionMetadata
    rope_table: torch.Tensor


@dataclass(frozen=True, kw_only=True)
class TokenMixer(ABC, Generic[Cache]):
    """The part of a layer through which tokens see each other."""

    norm: Norm | None  # of its input
    output: Weight
    output_norm: Norm | None
    kv_scales: torch.Tensor | None = None  # [2, KV heads], as the checkpoint states them for an e4m3 cache

    @abstractmethod
    def mix(self, space: Workspace, x: Activations, cache: Cache, totals: torch.Tensor | None = None) -> Activations:
        """With `totals`, as [KV heads, places], it also adds up the attention that each key gets."""

    def output_inputs(self, space: Workspace, mixed: Activations) -> Activations:
        """What the output projection multiplies."""
        return space.inputs_of(self.output, "attended", mixed)

    def add_output(self, space: Workspace, inputs: Activations, stream: Activations) -> None:
        space.add_linear(inputs, self.output, stream, self.output_norm)
