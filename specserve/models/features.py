"""The target's hidden states, kept for a draft head.

A head cannot catch up from tokens alone. So the tapped layers are fused into one row for each slot of the KV pool,
where it shares the life of the keys and values. The head itself runs only when its guesses are wanted.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specserve.config.limits import Limits
from specserve.models.slots import SlotCopies, slots_of
from specserve_kernels.batch import Activations, Index, Span
from specserve_kernels.ops import Backend, Norm, Weight


@dataclass(frozen=True)
class AuxHiddenFusion:
    taps: Sequence[int]  # the layers whose inputs are joined, in this order
    tap_norms: Sequence[Norm | None]
    joint_norm: Norm | None
    weight: Weight
    dtype: torch.dtype


class HiddenStateCache:
    def __init__(
        self, fusion: AuxHiddenFusion, backend: Backend, limits: Limits, tokens: Index, copies: SlotCopies
    ) -> None:
        self._fusion, self._ops, self._block_size, self._copies = fusion, backend, limits.block_size, copies
        width, rows = fusion.weight.outputs, limits.max_num_batched_tokens
        self.first_spare = limits.num_blocks * limits.block_size  # a step's worth of rows from here on is the head's
        self.rows = backend.activations(backend.index(self.first_spare + rows), width, fusion.dtype)
        self._slots = backend.index(rows)
        self._joined, self._fused = (
            backend.activations(tokens, fusion.weight.inputs),
            backend.activations(tokens, width),
        )
        self._moving = backend.activations(copies.sources, width, fusion.dtype)

    def load(self, spans: Sequence[Span]) -> None:
        self._slots.set(slots_of(spans, self._block_size))

    def tap(self, layer: int, stream: Activations) -> None:
        fusion = self._fusion
        for number, tapped in enumerate(fusion.taps):
            if tapped == layer:
                self._ops.place(stream, self._joined, number * stream.width, norm=fusion.tap_norms[number])
        if layer == max(fusion.taps):
            self._ops.linear(self._joined, fusion.weight, self._fused, norm=fusion.joint_norm)
            self._ops.place(self._fused, self.rows, rows=self._slots)

    def copy_slots(self) -> None:
        self._ops.select(self.rows, self._copies.sources, self._moving)
        self._ops.place(self._moving, self.rows, rows=self._copies.targets)
