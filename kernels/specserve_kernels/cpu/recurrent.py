"""Turns each recurrent op into a native call."""

from collections.abc import Callable
from ctypes import Structure

import torch

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations
from specserve_kernels.chunks import ring_size
from specserve_kernels.cpu import abi, memory
from specserve_kernels.cpu.library import Op
from specserve_kernels.cpu.step_ops import native_batch, native_state
from specserve_kernels.recurrent_ops import DeltaWeights, RecurrentOps, StateCache, StateSpec, expect_delta_operands

_LINE = 16  # words in a cache line, and in the widest vector


def _head_words(spec: StateSpec, max_depth: int) -> int:
    """Of one key head with its value heads, as `HeadLayout` in csrc/recurrent.cpp arranges them."""
    group = spec.value_heads // spec.key_heads
    record = 3 * spec.key_dim + 2 * group * spec.value_dim + -(-group // _LINE) * _LINE
    return _LINE + group * spec.key_dim * spec.value_dim + ring_size(spec.conv_width, max_depth) * record


def _operands(batch: Batch, cache: StateCache) -> tuple[Structure, ...]:
    spec = cache.spec
    native = abi.StateCache(
        *(cache.data.data_ptr(), batch.state.state_slots.data_ptr(), _head_words(spec, cache.max_depth)),
        *(cache.data.shape[1], cache.ring_size),
        *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.conv_width),
    )
    return native_state(batch.state), native_batch(batch), native


class CpuRecurrentOps(RecurrentOps):
    def __init__(self, submit: Callable[[Op], None]) -> None:
        self._submit = submit

    def layer_bytes(self, spec: StateSpec, dtype: torch.dtype, max_depth: int) -> int:
        return 4 * spec.key_heads * _head_words(spec, max_depth)

    def zero_bytes(self, count: int) -> torch.Tensor:
        return memory.allocate(count)

    def gated_delta(
        self, inputs: Activations, weights: DeltaWeights, batch: Batch, cache: StateCache, layer: int, out: Activations
    ) -> None:
        expect_delta_operands(inputs, weights, batch, cache, layer, out)
        arguments = abi.GatedDeltaOp(
            *_operands(batch, cache),
            *(abi.Activations(x.data.data_ptr(), x.index.data.data_ptr(), x.width) for x in (inputs, out)),
            *(tensor.data_ptr() for tensor in (weights.conv, weights.decay_rates, weights.step_biases)),
            abi.Norm(weights.norm.weight.data_ptr(), weights.norm.eps),
            layer,
        )
        self._submit(Op("gated_delta", arguments, (inputs, weights, batch, cache, out)))

    def move_accepted(self, batch: Batch, cache: StateCache) -> None:
        self._submit(Op("move_accepted", abi.MoveAcceptedOp(*_operands(batch, cache)), (batch, cache)))
