"""The ops of recurrent layers (Gated DeltaNet), and the memory that they keep between steps. See `chunks.py`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations
from specserve_kernels.chunks import ring_size

if TYPE_CHECKING:
    from specserve_kernels.ops import Norm

L2_NORM_EPS = 1e-6
HEAD_DIMS = (16, 32, 64, 128, 256)
MAX_CONV_WIDTH = 8


@dataclass(frozen=True)
class StateSpec:
    """The heads of one recurrent layer on one rank. Each key head serves a run of value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    def __post_init__(self) -> None:
        if self.key_dim not in HEAD_DIMS or self.value_dim not in HEAD_DIMS:
            raise ValueError(f"a recurrent layer's key and value heads must each be one of {HEAD_DIMS} wide")
        if not 0 < self.key_heads <= self.value_heads or self.value_heads % self.key_heads:
            raise ValueError(f"{self.key_heads} key heads do not divide a recurrent layer's {self.value_heads} heads")
        if not 1 <= self.conv_width <= MAX_CONV_WIDTH:
            raise ValueError(f"a recurrent layer's convolution must span 1 to {MAX_CONV_WIDTH} tokens")

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def output_width(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def input_widths(self) -> list[int]:
        """A row of inputs is the queries, keys, values and output gates, then each head's beta and time step."""
        keys, values = self.key_heads * self.key_dim, self.output_width
        return [keys, keys, values, values, self.value_heads, self.value_heads]


@dataclass(frozen=True)
class DeltaWeights:
    """All in FP32, on the device."""

    conv: torch.Tensor  # [conv_width, conv_channels]; the last row meets the token itself
    decay_rates: torch.Tensor  # [value_heads], positive
    step_biases: torch.Tensor  # [value_heads]
    norm: "Norm"  # over each head's output


@dataclass(frozen=True)
class StateCache:
    """The slots of all recurrent layers. The layout within one layer's part of a slot is the backend's own.

    A copy of a slot is a snapshot: a request can go on from it at any position from its base to its last token.
    """

    spec: StateSpec
    dtype: torch.dtype  # of the inputs
    max_depth: int  # of a draft tree
    data: torch.Tensor  # [slots, layers, bytes], uint8

    @property
    def ring_size(self) -> int:
        return ring_size(self.spec.conv_width, self.max_depth)


class RecurrentOps(ABC):
    """Like the other layer ops, these read every size from memory and are batch-invariant on a serving backend."""

    @abstractmethod
    def layer_bytes(self, spec: StateSpec, dtype: torch.dtype, max_depth: int) -> int:
        """That one layer takes of a slot."""

    def state_cache(
        self, spec: StateSpec, dtype: torch.dtype, max_depth: int, num_slots: int, num_layers: int
    ) -> StateCache:
        data = self.zero_bytes(num_slots * num_layers * self.layer_bytes(spec, dtype, max_depth))
        return StateCache(spec, dtype, max_depth, data.view(num_slots, num_layers, -1))

    def zero_bytes(self, count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.uint8)

    @abstractmethod
    def gated_delta(
        self, inputs: Activations, weights: DeltaWeights, batch: Batch, cache: StateCache, layer: int, out: Activations
    ) -> None:
        """For each token and value head, with S the head's state of [key_dim, value_dim]:

            q, k, v = silu(a causal convolution of their inputs), with q and k then scaled to a length of 1
            S *= exp(-decay_rate * softplus(time step + step_bias))
            S += outer(k, sigmoid(beta) * (v - k @ S))
            out = norm(q @ S / sqrt(key_dim)) * silu(output gate)

        A span works in the slot that `batch.state.state_slots` names for its request. At position 0 it starts afresh,
        whatever the slot holds. Otherwise the slot's base is at most the span's start, and the ring reaches it.
        The op moves the base to `base_after`, unless it is there or beyond already, and leaves the span's inputs in the
        ring. A node follows its ancestors alone, and a span whose known tokens are of its prompt has no nodes.
        A span without known tokens changes nothing. Each pass must run all layers, on inputs of the cache's dtype.

        A pass that is only timed may start anywhere in any slot. Its results mean nothing, but it must end in time.
        """

    @abstractmethod
    def move_accepted(self, batch: Batch, cache: StateCache) -> None:
        """After each `StepOps.accept` of a step with nodes: in every layer, moves the accepted ones into place."""


def expect_delta_operands(
    inputs: Activations, weights: DeltaWeights, batch: Batch, cache: StateCache, layer: int, out: Activations
) -> None:
    spec, heads = cache.spec, (cache.spec.value_heads,)
    if inputs.index is not batch.tokens or out.index is not batch.tokens:
        raise ValueError("the buffers of one op must follow the same index")
    tensors = (weights.conv, weights.decay_rates, weights.step_biases, weights.norm.weight)
    actual = inputs.width, out.width, *(tuple(tensor.shape) for tensor in tensors)
    conv = spec.conv_width, spec.conv_channels
    if actual != (expected := (sum(spec.input_widths), spec.output_width, conv, heads, heads, (spec.value_dim,))):
        raise ValueError(f"the shapes of a recurrent layer's operands are {actual}, expected {expected}")
    if not all(tensor.dtype == torch.float32 and tensor.is_contiguous() for tensor in tensors):
        raise ValueError("a recurrent layer's weights must be dense and FP32")
    if not 0 <= layer < cache.data.shape[1] or batch.state.capacity.max_depth > cache.max_depth:
        raise ValueError(f"the state cache has no room for layer {layer}, or for this batch's draft trees")
