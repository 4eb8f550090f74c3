"""The block tables of one KV cache group, for each kind of attention. A group is the layers that share a table."""

from collections.abc import Sequence
from typing import cast

import numpy as np

from specserve.config.limits import Count, Limits
from specserve.kv_cache.block_pool import BlockPool
from specserve.kv_cache.ops import Ints


class FullAttentionManager:
    """For layers that see every token, MLA among them. A draft model's KV and a head's hidden states ride along."""

    def __init__(self, group: int, pool: BlockPool, limits: Limits) -> None:
        self.group, self._pool, self._limits = group, pool, limits
        self.table = np.zeros((limits.max_num_seqs, limits.max_blocks_per_request), np.int64)
        # A row holds the blocks in the columns from its start to its end.
        self.starts = np.zeros(limits.max_num_seqs, np.int64)
        self.ends = np.zeros(limits.max_num_seqs, np.int64)
        self.changes: list[tuple[int, int]] = []  # (row, column), until the runner is told

    def first_needed(self, position: Count) -> Count:
        """The first column that a token at this position or later can see."""
        return position * 0  # of the same type, which is one number or an array

    def peak(self, num_blocks: Count) -> Count:
        """The most blocks that a request holds on its way to so many."""
        return num_blocks

    def longest_hit(self, hashes: Sequence[bytes], rerun_from: int) -> int:
        """How many leading blocks the prefix cache can supply. Tokens from `rerun_from` on may be run again."""
        size, usable, last_missing = self._limits.block_size, 0, -1
        for column, digest in enumerate(hashes):
            if self._pool.find((self.group, digest)) is None:
                if self.group == 0:  # no later block can make up for it
                    break
                last_missing = column
            elif last_missing < self.first_needed(min((column + 1) * size, rerun_from)):
                usable = column + 1
        return usable

    def held(self, row: int) -> list[int]:
        blocks: list[int] = self.table[row, self.starts[row] : self.ends[row]].tolist()
        return blocks

    def begin(self, row: int, column: int) -> None:
        self.starts[row] = self.ends[row] = column

    def append(self, row: int, block: int) -> None:
        column = self.ends.item(row)
        self.table[row, column] = block
        self.ends[row] = column + 1
        self.changes.append((row, column))

    def publish(self, row: int, hashes: Sequence[bytes], first: int, end: int) -> None:
        for column in range(max(first, self.starts.item(row)), end):
            self._pool.publish(self.table.item(row, column), (self.group, hashes[column]))

    def release_behind(self, rows: Ints, positions: Ints) -> None:
        """Lets go of the blocks that no token from these positions on can see."""

    def truncate(self, row: int, end: int) -> None:
        end = max(end, int(self.starts[row]))
        self._pool.release(self.table[row, end : self.ends[row]].tolist())
        self.ends[row] = min(end, self.ends[row])


class SlidingWindowManager(FullAttentionManager):
    """For layers that see only the latest tokens. They free each block once it is behind the window."""

    def first_needed(self, position: Count) -> Count:
        assert self._limits.windows
        behind = (position + 1 - self._limits.windows.tokens) // self._limits.block_size
        return cast(Count, np.maximum(behind, 0))

    def peak(self, num_blocks: Count) -> Count:
        return cast(Count, np.minimum(num_blocks, self._limits.window_blocks))

    def release_behind(self, rows: Ints, positions: Ints) -> None:
        columns = self.first_needed(positions)
        has_moved = columns > self.starts[rows]
        for row, column in zip(rows[has_moved].tolist(), columns[has_moved].tolist(), strict=True):
            self._pool.release(self.table[row, self.starts[row] : column].tolist())
            self.starts[row] = column
