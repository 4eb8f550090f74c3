"""The ops of LoRA adapters, for a batch in which each request may have another.

Adapters lie in numbered slots, from 1. A row with the number 0 has none. Like the other layer ops, these are
batch-invariant: a row's bits depend on its own adapter, and not on the slot that holds it or on any other row's.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations

if TYPE_CHECKING:
    from specserve_kernels.ops import Norm, Routes

PANEL = 16  # outputs that are stored together for each input. Ranks are padded to a multiple of it


def num_panels(outputs: int) -> int:
    return -(-outputs // PANEL)


class LowRank(NamedTuple):
    """The matrix `up @ down`."""

    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank]


@dataclass(frozen=True)
class LoraWeight:
    """What each adapter adds to a weight. The weight is a stack of parts, such as queries, keys and values."""

    widths: tuple[int, ...]  # the outputs of each part
    down: torch.Tensor  # [slots, parts, panels of the highest rank, inputs, PANEL]
    up: torch.Tensor  # [slots, panels of all parts, highest rank, PANEL]
    ranks: torch.Tensor  # [slots, parts], int32; 0 where an adapter leaves a part as it is
    starts: torch.Tensor  # [2, parts + 1], int32: where each part starts among the outputs, and among the panels

    @property
    def inputs(self) -> int:
        return self.down.shape[3]

    @property
    def max_rank(self) -> int:
        return self.up.shape[2]

    def store(self, slot: int, parts: Sequence[LowRank | None]) -> None:
        """No op that reads this slot may be running."""
        downs, ups = self.down[slot - 1], self.up[slot - 1].split([*map(num_panels, self.widths)])
        for part, down, up in zip(parts, downs, ups, strict=True):
            if part:
                rank = num_panels(len(part.down)) * PANEL
                down[: rank // PANEL] = _as_panels(part.down, self.inputs)
                up[:, :rank] = _as_panels(part.up, rank)
        self.ranks[slot - 1] = torch.tensor([len(part.down) if part else 0 for part in parts])


def _as_panels(matrix: torch.Tensor, inputs: int) -> torch.Tensor:
    """From [outputs, inputs] to [panels, inputs, PANEL], padded with zeros."""
    padded = torch.nn.functional.pad(matrix, (0, inputs - matrix.shape[1], 0, -len(matrix) % PANEL))
    return padded.reshape(-1, PANEL, inputs).transpose(1, 2)


class LoraOps(ABC):
    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype)

    def weight(self, inputs: int, widths: Sequence[int], slots: int, max_rank: int, dtype: torch.dtype) -> LoraWeight:
        """All its slots are empty."""
        panels, parts = [*map(num_panels, widths)], len(widths)
        starts = self.zeros((2, parts + 1), torch.int32)
        starts[:, 1:] = torch.tensor([[*accumulate(widths)], [*accumulate(panels)]])
        return LoraWeight(
            tuple(widths),
            self.zeros((slots, parts, num_panels(max_rank), inputs, PANEL), dtype),
            self.zeros((slots, sum(panels), num_panels(max_rank) * PANEL, PANEL), dtype),
            self.zeros((slots, parts), torch.int32),
            starts,
        )

    @abstractmethod
    def assign(self, batch: Batch, tokens: "Routes", outputs: "Routes") -> None:
        """Routes each token and each output of a batch that is laid out to the slot of its request's adapter."""

    @abstractmethod
    def add(
        self, x: Activations, weight: LoraWeight, routes: "Routes", out: Activations, norm: "Norm | None" = None
    ) -> None:
        """out += norm(x) @ down.T @ up.T, with each row's own adapter."""


def slot_bytes(inputs: int, outputs: int, max_rank: int, dtype: torch.dtype) -> int:
    """Of one part in one slot."""
    return (inputs + num_panels(outputs) * PANEL) * num_panels(max_rank) * PANEL * dtype.itemsize
