"""Keeps the blocks of preempted sequences in host memory, where that is cheaper than computing them again."""

from collections.abc import Sequence as Blocks
from typing import Protocol

from specserve.scheduler.sequence import Sequence


class BlockMover(Protocol):
    def is_cheaper_than_computing(self, num_blocks: int) -> bool: ...

    def save(self, key: int, blocks: Blocks[int], /) -> None: ...

    def discard(self, key: int, /) -> None: ...

    def restore(self, key: int, first: int, blocks: Blocks[int], /) -> None:
        """Fills the blocks with the saved ones from `first` on."""


class SwapSpace:
    def __init__(self, mover: BlockMover, capacity: int) -> None:
        self._mover, self._capacity = mover, capacity
        self._saved: dict[Sequence, int] = {}
        self.num_blocks = self.num_restored = 0

    def save(self, sequence: Sequence) -> None:
        """Its full blocks, or as many of the first as there is room for."""
        count = min(sequence.num_published, self._capacity - self.num_blocks)
        if count and self._mover.is_cheaper_than_computing(count):
            self._mover.save(sequence.arrival, sequence.blocks[:count])
            self._saved[sequence] = count
            self.num_blocks += count

    def count(self, sequence: Sequence) -> int:
        return self._saved.get(sequence, 0)

    def restore(self, sequence: Sequence, first: int) -> None:
        """Fills the sequence's blocks from `first` on."""
        self._mover.restore(sequence.arrival, first, sequence.blocks[first:])
        self.num_restored += len(sequence.blocks) - first

    def discard(self, sequence: Sequence) -> None:
        if sequence in self._saved:
            self.num_blocks -= self._saved.pop(sequence)
            self._mover.discard(sequence.arrival)
