"""When a sequence's KV is compressed. The positions follow from its prompt's length, so a replay meets them."""

from collections.abc import Sequence as Blocks
from typing import Protocol

from specserve.config.limits import Compression, Limits
from specserve.scheduler.blocks import BlockPool
from specserve.scheduler.sequence import Sequence


class Compressor(Protocol):
    def observe(self, sequence: Sequence, start: int) -> None:
        """Adds up the attention of the computed tokens from `start` on."""

    def evict(self, sequence: Sequence, old_blocks: Blocks[int]) -> None:
        """Moves what the sequence keeps into its new blocks, which may be among the old."""

    def forget(self, sequence: Sequence) -> None: ...


class Evictions:
    def __init__(self, limits: Limits, pool: BlockPool, compressor: Compressor) -> None:
        assert limits.compression
        self._compression: Compression = limits.compression
        self._pool, self._compressor, self._kept_blocks = pool, compressor, limits.blocks_for(limits.compression.budget)

    def begin(self, sequence: Sequence) -> None:
        """Also begins anew, after a preemption."""
        if sequence.observed:
            self._compressor.forget(sequence)
        sequence.evicted = sequence.observed = 0
        sequence.next_eviction = max(sequence.context_length, self._compression.budget + self._compression.stride)

    def watches_prompt(self, sequence: Sequence) -> bool:
        """Such a prompt is observed as it is read, and so takes no cache hit. All at once would stall the others."""
        is_certain = sequence.next_eviction == sequence.context_length < sequence.max_length - 1
        return self._compression.accumulates and is_certain

    def lacks_room(self, sequence: Sequence) -> bool:
        pool = self._pool
        return sequence.is_due_for_eviction and not pool.has_room(
            self._kept_blocks - pool.count_held_alone(sequence.blocks)
        )

    def catch_up(self, sequence: Sequence) -> None:
        """Before the sequence is given rows."""
        compression, is_due = self._compression, sequence.is_due_for_eviction
        if (
            compression.method != "recent"
            and (is_due or self.watches_prompt(sequence))
            and sequence.observed < sequence.computed
        ):
            self._compressor.observe(
                sequence, sequence.observed if compression.accumulates else sequence.computed - compression.recent
            )
            sequence.observed = sequence.computed
        if not is_due:
            return
        # The old blocks may be shared or cached, and stay as they are. The new ones are never published.
        self._pool.release(old_blocks := sequence.blocks)
        sequence.blocks, sequence.num_published = [self._pool.allocate() for _ in range(self._kept_blocks)], 0
        self._compressor.evict(sequence, old_blocks)
        sequence.evicted = sequence.computed - compression.budget
        sequence.next_eviction += compression.stride
