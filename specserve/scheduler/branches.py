"""Gives each path of a draft tree the cache that it would have as a plain sequence.

The likeliest path, the trunk, goes on in the sequence's own blocks. Every other branch shares the blocks before the
one in which it leaves its parent, and borrows new ones from there on, with its ancestors copied into the first. So
attention needs no mask, and sums each row's keys in the order of plain decoding.
"""

from dataclasses import dataclass
from typing import Self

from specserve.config.limits import MAX_BRANCHES
from specserve.scheduler.scheduler import Scheduler
from specserve.scheduler.sequence import Sequence


@dataclass(eq=False, slots=True)
class Branch:
    blocks: list[int]
    block_size: int
    start: int  # its own rows have the positions from `start` to before `end`
    end: int
    evicted: int  # of the sequence
    parent: "Branch | None" = None

    def slot(self, position: int) -> int:
        index, offset = divmod(position - self.evicted, self.block_size)
        return self.blocks[index] * self.block_size + offset

    def copies(self) -> list[tuple[int, int]]:
        """(from, to) for its ancestors in its first block. Each comes from where it is computed, not from a copy."""
        pairs, origin = [], self
        for position in reversed(range(self.start - (self.start - self.evicted) % self.block_size, self.start)):
            while origin.parent and position < origin.start:
                origin = origin.parent
            pairs.append((origin.slot(position), self.slot(position)))
        return pairs


class Branches:
    """Borrows blocks for the trees of one step.

    They go back to the pool at the end of the `with`, and keep their contents until another step runs.
    """

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._block_size = scheduler, scheduler.limits.block_size
        self._borrowed: list[int] = []
        self._count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._scheduler.pool.release(self._borrowed)

    def trunk(self, sequence: Sequence, end: int) -> Branch:
        return Branch(sequence.blocks, self._block_size, 0, end, sequence.evicted)

    def follow(self, sequence: Sequence, parent: Branch, position: int) -> Branch | None:
        """The branch for a row at `position` whose parent lies on `parent`; None if blocks or branches run out."""
        # An accepted row ends up in the sequence's own blocks, wherever it is computed.
        if not self._scheduler.reserve(sequence, position + 1):
            return None
        branch, index, pool = parent, (position - sequence.evicted) // self._block_size, self._scheduler.pool
        if parent.end > position:
            if self._count == MAX_BRANCHES:
                return None
            branch = Branch(parent.blocks[:index], self._block_size, position, position, sequence.evicted, parent)
        if index == len(branch.blocks):
            if not pool.has_room():
                return None
            self._borrowed.append(pool.allocate())
            branch.blocks.append(self._borrowed[-1])
        self._count += branch is not parent
        branch.end += 1
        return branch
