"""How far a draft model has read each request. Its KV lies under the target's block numbers, but it may fall behind."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specserve.config.limits import SINK_TOKENS, Limits
from specserve.kv_cache.groups import FullAttentionManager
from specserve.kv_cache.ops import Ints


class DraftCacheSpec(NamedTuple):
    lag: int = 0  # how many positions before a token its KV lies
    keeps_last_token: bool = True  # whether a round leaves it the KV of the request's last token
    keeps_guesses: bool = True  # whether the KV of a guess that was right is that of the token


class DraftCacheManager:
    def __init__(self, spec: DraftCacheSpec, blocks: FullAttentionManager, num_evicted: Ints, limits: Limits) -> None:
        self._spec, self._blocks, self._num_evicted, self._block_size = spec, blocks, num_evicted, limits.block_size
        self._num_read = np.zeros(limits.max_num_seqs, np.int64)
        # Whether a round in flight reads on to the end of what the round before it commits.
        self._reads_ahead = np.zeros(limits.max_num_seqs, np.bool_)
        self.is_filled = np.zeros(limits.num_blocks, np.bool_)

    def begin(self, row: int) -> None:
        self._num_read[row], self._reads_ahead[row] = 0, False

    def first_unread(self, rows: Ints) -> Ints:
        """It takes over its KV in blocks that came from the prefix cache or from another choice."""
        table, ends = self._blocks.table, self._blocks.ends
        columns = np.minimum(self._num_read[rows] // self._block_size, table.shape[1] - 1)
        for entry in self.is_filled[table[rows, columns]].nonzero()[0].tolist():
            row, column = rows[entry], columns[entry]
            while not self._num_evicted[row] and column < ends[row] and self.is_filled[table[row, column]]:
                column += 1
            self._num_read[row] = max(self._num_read[row], column * self._block_size)
        return np.maximum(self._num_read[rows], self._num_evicted[rows] + self._spec.lag)

    def launch(self, rows: Ints, lengths: Ints, is_in_flight: NDArray[np.bool_]) -> None:
        """The draft model takes part in a round for these rows, of which the host knows so many tokens."""
        self._reads_ahead[rows] = is_in_flight
        self._advance(rows, lengths if self._spec.keeps_last_token else lengths - 1)

    def commit(self, rows: Ints, lengths: Ints, num_right_guesses: Ints) -> None:
        num_read = self._num_read[rows]
        if self._spec.keeps_guesses:
            num_read = np.minimum(num_read + num_right_guesses, lengths)
        read_ahead = lengths if self._spec.keeps_last_token else lengths - 1
        self._advance(rows, np.where(self._reads_ahead[rows], read_ahead, num_read))
        self._reads_ahead[rows] = False

    def survives_eviction(self, row: int, num_evicted: int) -> bool:
        """If it has not read into the tokens that stay, it starts again at the oldest of them."""
        survives = bool(self._num_read[row] >= num_evicted + SINK_TOKENS + self._spec.lag)
        if not survives:
            self._num_read[row] = 0
        return survives

    def _advance(self, rows: Ints, num_read: Ints) -> None:
        before, lag, size = self._num_read[rows], self._spec.lag, self._block_size
        self._num_read[rows] = np.maximum(before, num_read)
        firsts, ends = (before - lag) // size, (num_read - lag) // size
        for entry in (ends > firsts).nonzero()[0].tolist():
            if not self._num_evicted.item(row := rows.item(entry)):
                for column in range(max(0, firsts.item(entry)), ends.item(entry)):
                    self.is_filled[self._blocks.table.item(row, column)] = True
