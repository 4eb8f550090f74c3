"""The state of recurrent layers: a slot for each running request, and snapshots for the prefix cache.

A slot can resume its sequence anywhere from its base to its last computed token (`specserve_kernels/chunks.py`). It is
as large as thousands of tokens of KV, so snapshots are few: the end of a prompt, the end of a reply, and where prompts
were seen to diverge.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from specserve.config.limits import Limits
from specserve.kv_cache.ops import CacheOp, CopyState, Ints
from specserve.kv_cache.state_pool import StatePool
from specserve_kernels.chunks import CHUNK, base_after

if TYPE_CHECKING:
    from specserve.scheduler.sequence import Sequence

# A snapshot within a prompt splits its prefill, and a step more costs about as much as computing this many tokens.
LEAST_SHARED_TOKENS = 4 * CHUNK


class RecurrentStateManager:
    def __init__(self, limits: Limits, submit: Callable[[CacheOp], None], keeps_prompts: bool) -> None:
        assert CHUNK % limits.block_size == 0 and limits.num_states >= limits.max_num_seqs
        self.pool = StatePool(limits.num_states)
        self.slots = np.zeros(limits.max_num_seqs, np.int64)
        self._block_size, self._submit, self._keeps_prompts = limits.block_size, submit, keeps_prompts
        self._wanted: dict[int, set[int]] = {}  # by row: the positions that still need a snapshot
        # Where each row was admitted, and the device's view after the last committed step: its last known token, and
        # where the next step starts. That is beyond the host's count if a stop string has cut the reply short.
        self._admitted_at, self._last_known, self._next_starts = np.zeros((3, limits.max_num_seqs), np.int64)

    def longest_hit(self, hashes: list[bytes]) -> int:
        return next((end for end in range(len(hashes), 0, -1) if self.pool.find(hashes[end - 1]) is not None), 0)

    def admit(self, row: int, sequence: "Sequence", position: int, snapshot: bytes | None) -> None:
        """The request goes on at this position, from a snapshot unless it starts afresh or is swapped in."""
        source = None if snapshot is None else self.pool.find(snapshot)
        self.pool.touch([snapshot] if snapshot else [])
        self.slots[row] = slot = self.pool.allocate()
        if source is not None and source != slot:  # the last slot that is available is the snapshot itself
            self._submit(CopyState(source, slot))
        self._admitted_at[row] = self._next_starts[row] = position
        self._last_known[row] = 0
        if self._keeps_prompts and not sequence.num_generated:
            self._wanted[row] = {sequence.prompt_length}

    def request_snapshot(self, row: int, sequence: "Sequence", position: int, shared: int, saved: int) -> bool:
        """For others that share so many tokens with a row that has reached `position`, and would save `saved` of them.

        Returns whether there is such a snapshot, or will be.
        """
        if self.pool.find(sequence.block_hashes(self._block_size)[shared // self._block_size - 1]) is not None:
            return True
        splits_prefill = shared < base_after(sequence.prompt_length - 1, sequence.prompt_length)
        if not position <= shared <= sequence.prompt_length or (splits_prefill and saved < LEAST_SHARED_TOKENS):
            return False
        self._wanted.setdefault(row, set()).add(shared if splits_prefill else sequence.prompt_length)
        return True

    def prefill_end(self, row: int, sequence: "Sequence", position: int, end: int) -> int:
        """Cuts a chunk short if it would move the base past a wanted snapshot."""
        base = base_after(end - 1, sequence.prompt_length)
        return min([wanted for wanted in self._wanted.get(row, ()) if position < wanted < base], default=end)

    @property
    def rows_wanting_snapshots(self) -> list[int]:
        return list(self._wanted)

    def take_snapshot(self, row: int, sequence: "Sequence", position: int) -> None:
        """Between two steps, if one is due. The steps so far end at this position."""
        if min(self._wanted[row]) > position:
            return
        if later := {wanted for wanted in self._wanted.pop(row) if wanted > position}:
            self._wanted[row] = later
        hashes = self._resumable(row, sequence, position - 1, position)
        if self.pool.num_available and any(self.pool.find(digest) is None for digest in hashes):
            slot = self.pool.allocate()
            self._submit(CopyState(self.slots.item(row), slot))
            self.pool.release(slot, hashes)

    def commit(self, rows: Ints, num_known: Ints, num_sampled: Ints) -> None:
        ends = self._next_starts[rows] + num_known
        self._last_known[rows] = np.where(num_known > 0, ends - 1, self._last_known[rows])
        self._next_starts[rows] = ends + np.maximum(num_sampled - 1, 0)

    def free(self, row: int, sequence: "Sequence", num_computed: int, num_in_flight: int) -> None:
        """The slot itself becomes a snapshot, unless a step in flight takes its base past the computed tokens."""
        last_known = self._next_starts.item(row) + num_in_flight - 1 if num_in_flight else self._last_known.item(row)
        self._wanted.pop(row, None)
        # The blocks of the prompt are released only now, so its snapshot should last as long as they do.
        self.pool.touch(self._resumable(row, sequence, sequence.prompt_length - 1, sequence.prompt_length))
        self.pool.release(self.slots.item(row), self._resumable(row, sequence, last_known, num_computed))

    def _resumable(self, row: int, sequence: "Sequence", last_known: int, num_computed: int) -> list[bytes]:
        """The hashes of the blocks after which the row's slot could resume."""
        base = max(self._admitted_at.item(row) // CHUNK * CHUNK, base_after(last_known, sequence.prompt_length))
        size = self._block_size
        return sequence.block_hashes(size)[max(0, base // size - 1) : num_computed // size]
