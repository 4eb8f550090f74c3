"""Keeps the blocks of preempted sequences in host memory, where that is cheaper than computing them again."""

from collections.abc import Sequence as Blocks
from typing import Any, Protocol

from specserve.scheduling.sequence import Sequence


class BlockMover(Protocol):
    def is_cheaper_than_computing(self, num_blocks: int) -> bool: ...

    def save(self, blocks: Blocks[int]) -> Any: ...

    def restore(self, saved: Any, first: int, blocks: Blocks[int]) -> None:
        """Fills the blocks with the saved ones from `first` on."""


class SwapSpace:
    def __init__(self, mover: BlockMover, capacity: int) -> None:
        self._mover, self._capacity = mover, capacity
        self._saved: dict[Sequence, tuple[int, Any]] = {}
        self.num_blocks = self.num_restored = 0

    def save(self, sequence: Sequence) -> None:
        """Its full blocks, or as many of the first as there is room for."""
        count = min(sequence.num_published, self._capacity - self.num_blocks)
        if count and self._mover.is_cheaper_than_computing(count):
            self._saved[sequence] = count, self._mover.save(sequence.blocks[:count])
            self.num_blocks += count

    def count(self, sequence: Sequence) -> int:
        return self._saved[sequence][0] if sequence in self._saved else 0

    def restore(self, sequence: Sequence, first: int) -> None:
        """Fills the sequence's blocks from `first` on."""
        self._mover.restore(self._saved[sequence][1], first, sequence.blocks[first:])
        self.num_restored += len(sequence.blocks) - first

    def discard(self, sequence: Sequence) -> None:
        self.num_blocks -= self.count(sequence)
        self._saved.pop(sequence, None)
