"""The one owner of the KV cache: look up a prefix, allocate with lookahead, commit, and free.

All groups draw their blocks from one pool. The first group has the layers that attend to everything, and only it is
compressed. Recurrent layers have a pool of their own. Work on the memory itself leaves here as values, in
`take_updates` and `take_ops`.
"""

from typing import TYPE_CHECKING

import numpy as np

from specserve.config.limits import Count, Limits
from specserve.kv_cache.block_pool import BlockPool
from specserve.kv_cache.compression import CompressionSchedule, CompressionState
from specserve.kv_cache.draft import DraftCacheManager, DraftCacheSpec
from specserve.kv_cache.groups import FullAttentionManager, SlidingWindowManager
from specserve.kv_cache.ops import (
    BlockUpdates,
    CacheOp,
    Evict,
    ForgetAttention,
    Ints,
    MeasureAttention,
    SwapIn,
    SwapOut,
)
from specserve.kv_cache.recurrent import RecurrentStateManager
from specserve.kv_cache.swap import SwappedRequest, SwapSpace

if TYPE_CHECKING:
    from specserve.scheduler.sequence import Sequence


class KVCacheManager:
    def __init__(
        self,
        limits: Limits,
        swap: SwapSpace | None = None,
        draft: DraftCacheSpec | None = None,
        caches_prefixes: bool = True,
    ) -> None:
        self.limits, self.swap = limits, swap
        self.pool = BlockPool(limits.num_blocks)
        self.full = FullAttentionManager(0, self.pool, limits)
        self.groups = [self.full, *(SlidingWindowManager(n, self.pool, limits) for n in range(1, limits.num_groups))]
        self.compression = CompressionSchedule(limits)
        self.draft = self._draft_manager(draft)
        self.generation = 0  # of the prefix cache, for the sequences that start from now on
        self.num_published = np.zeros(limits.max_num_seqs, np.int64)  # leading blocks offered to the prefix cache
        self.num_swapped_blocks = self.num_swapped_in_tokens = 0
        self._sequences: dict[int, Sequence] = {}  # by row
        self._swapped: dict[Sequence, SwappedRequest] = {}
        self._ops: list[CacheOp] = []
        self.states = RecurrentStateManager(limits, self._ops.append, caches_prefixes) if limits.num_states else None

    def reset_prefix_cache(self) -> None:
        self.pool.reset_prefix_cache()
        if self.states:
            self.states.pool.reset_prefix_cache()

    def replace_drafter(self, draft: DraftCacheSpec | None, outdates_prefixes: bool) -> None:
        """The new drafter has read nothing.

        One that reads hidden states finds none in the blocks that exist, so it `outdates_prefixes`: sequences that
        start later hash their blocks differently. Those that have started keep their hashes, and so their hits.
        """
        self.draft = self._draft_manager(draft)
        self.generation += outdates_prefixes

    def reusable_hashes(self, sequence: "Sequence") -> list[bytes]:
        """Of the blocks that a waiting request may take from the prefix cache."""
        state = self.compression.initial_state(sequence)
        if self.compression.measures_prefill(sequence, state):
            return []
        end = min(sequence.first_output, state.next_eviction - 1)
        return sequence.block_hashes(self.limits.block_size)[: end // self.limits.block_size]

    def find_prefix(self, sequence: "Sequence", hashes: list[bytes]) -> list[bytes]:
        """The longest start of these hashes that every layer can supply."""
        hit = self._cached_blocks(sequence, hashes)
        while self.states and (end := self.states.longest_hit(hit)) < len(hit):
            hit = self._cached_blocks(sequence, hit[:end])
        return hit

    def blocks_to_admit(self, sequence: "Sequence", hit: list[bytes]) -> int:
        """That the request will take from the pool on the way to its first new token."""
        swapped, length = self._swapped_beyond(sequence, hit), len(sequence.tokens)
        state = swapped.compression if swapped else self.compression.initial_state(sequence)
        needed = self.limits.blocks_for(min(length, state.next_eviction) - state.num_evicted)
        if not state.num_evicted:
            needed -= self.pool.count_held(
                block for digest in hit if (block := self.pool.find((0, digest))) is not None
            )
        return needed + sum(group.peak(self.limits.blocks_for(length)) for group in self.groups[1:])

    def admit(self, row: int, sequence: "Sequence", hit: list[bytes]) -> int:
        """Gives the request its cached or its swapped blocks. Returns how many of its tokens are then computed."""
        self._sequences[row], self.num_published[row] = sequence, 0
        if self.draft:
            self.draft.begin(row)
        if swapped := self._swapped_beyond(sequence, hit):
            self._swap_in(row, swapped, hit)
            return swapped.num_computed
        self.discard_swapped(sequence)
        state, num_computed = self.compression.initial_state(sequence), len(hit) * self.limits.block_size
        self.compression.set(row, state)
        for group in self.groups:
            first = group.first_needed(min(num_computed, self.compression.rerun_from(state)))
            group.begin(row, first)
            for digest in hit[first:]:
                group.append(row, self._share(group, digest))
        self.num_published[row] = len(hit)
        if self.states:
            self.states.admit(row, sequence, num_computed, hit[-1] if hit else None)
            # Where the cached blocks end, this prompt leaves an earlier one, and the next may do so too.
            shared = len(self._cached_blocks(sequence, self.reusable_hashes(sequence))) * self.limits.block_size
            if shared > num_computed:
                self.states.request_snapshot(row, sequence, num_computed, shared, shared - num_computed)
        return num_computed

    def request_snapshot(self, row: int, position: int, waiting: "Sequence", num_hit: int) -> bool:
        """Whether a row at this position will bring more of a waiting prompt into the prefix cache than so many blocks.

        Blocks alone are of no use to recurrent layers, so the row takes a snapshot where the two prompts diverge.
        """
        assert self.states
        sequence, size = self._sequences[row], self.limits.block_size
        shared = sequence.count_shared_blocks(self.reusable_hashes(waiting), size)
        if shared <= max(num_hit, self.num_published.item(row)):
            return False
        return self.states.request_snapshot(row, sequence, position, shared * size, (shared - num_hit) * size)

    def capacities(self, rows: Ints) -> Ints:
        """The positions that each row's blocks cover."""
        size = self.limits.block_size
        covered = self.full.ends[rows] * size + self.compression.num_evicted[rows]
        return covered if len(self.groups) == 1 else np.minimum(covered, self.groups[1].ends[rows] * size)

    def allocate(self, row: int, length: int, keep_available: int = 0) -> bool:
        """Gives the row blocks for so many positions, unless the pool would then have too few left."""
        columns = self._columns_for(length, self.compression.num_evicted.item(row))
        wanting = [
            group for group, end in zip(self.groups, columns, strict=True) for _ in range(group.ends.item(row), end)
        ]
        if wanting and len(wanting) + keep_available > self.pool.num_available:
            return False
        for group in wanting:
            group.append(row, self._new_block())
        return True

    def pending_prefill_blocks(self, rows: Ints, lengths: Ints) -> int:
        """A prompt takes its blocks chunk by chunk, but is admitted only if all of them are there."""
        compression = self.compression
        peaks = np.minimum(lengths, compression.next_eviction[rows]) - compression.num_evicted[rows]
        total = np.maximum(self.limits.blocks_for(peaks) - self.full.ends[rows], 0).sum()
        for group in self.groups[1:]:
            columns, ends = self.limits.blocks_for(lengths), group.ends[rows]
            total += np.maximum(np.minimum(columns - ends, group.peak(columns) - ends + group.starts[rows]), 0).sum()
        return int(total)

    def lookahead_blocks(self, rows: Ints, lengths: Ints) -> Ints:
        """That each row holds beyond so many positions."""
        columns = self._columns_for(lengths, self.compression.num_evicted[rows])
        spare = [np.maximum(group.ends[rows] - end, 0) for group, end in zip(self.groups, columns, strict=True)]
        total: Ints = sum(spare[1:], spare[0])
        return total

    def truncate(self, row: int, length: int) -> None:
        columns = self._columns_for(length, int(self.compression.num_evicted[row]))
        for group, end in zip(self.groups, columns, strict=True):
            group.truncate(row, end)

    def compress(self, row: int, num_computed: int) -> bool:
        """Measures attention and evicts, as far as either is due. Returns False if the eviction lacks blocks."""
        if not (settings := self.compression.settings):
            return True
        state, sequence = self.compression.get(row), self._sequences[row]
        is_due, kept_blocks = num_computed == state.next_eviction, self.limits.blocks_for(settings.budget)
        if is_due and kept_blocks - self.pool.count_held_alone(self.full.held(row)) > self.pool.num_available:
            return False
        start = self.compression.rerun_from(state)
        if start < num_computed and (is_due or self.compression.measures_prefill(sequence, state)):
            tables = [group.table[row, : group.ends[row]].tolist() for group in self.groups]
            tokens = sequence.tokens[start:num_computed]
            op = MeasureAttention(sequence.arrival, tokens, start, state.num_evicted, tables, sequence.lora_slot)
            self._ops.append(op)
            self.compression.num_measured[row] = num_computed
        if is_due:
            # The old blocks may be shared or cached, and stay as they are. The new ones are never published.
            old_blocks, num_evicted = self.full.held(row), num_computed - settings.budget
            self.full.truncate(row, 0)
            for _ in range(kept_blocks):
                self.full.append(row, self._new_block())
            moves_drafter = self.draft is not None and self.draft.survives_eviction(row, num_evicted)
            num_tokens = num_computed - state.num_evicted
            self._ops.append(Evict(sequence.arrival, num_tokens, old_blocks, self.full.held(row), moves_drafter))
            self.compression.num_evicted[row] = num_evicted
            self.compression.next_eviction[row] += settings.stride
        return True

    def commit(self, rows: Ints, num_computed: Ints) -> None:
        """Publishes the blocks that are now full, and frees those that have left their window."""
        full_blocks = num_computed // self.limits.block_size
        has_more = full_blocks > self.num_published[rows]
        if self.compression.settings:
            has_more &= self.compression.num_evicted[rows] == 0
        for entry in has_more.nonzero()[0].tolist():
            row, end = rows.item(entry), full_blocks.item(entry)
            hashes = self._sequences[row].block_hashes(self.limits.block_size)
            for group in self.groups:
                group.publish(row, hashes, int(self.num_published[row]), end)
            self.num_published[row] = end
        for group in self.groups[1:]:
            group.release_behind(rows, self.compression.earliest_tokens(rows, num_computed))

    def swap_out(self, row: int, num_computed: int) -> None:
        """Before `free`. It saves the row only if there is room, and if that is cheaper than computing it again."""
        if not self.swap:
            return
        self.truncate(row, num_computed)
        blocks = [block for group in self.groups for block in group.held(row)]
        size = len(blocks) + self.swap.state_blocks
        if blocks and size <= self.swap.num_blocks - self.num_swapped_blocks and self.swap.pays(size, num_computed):
            sequence, state = self._sequences[row], self.compression.get(row)
            columns = [range(group.starts[row], group.ends[row]) for group in self.groups]
            self._swapped[sequence] = SwappedRequest(num_computed, state, columns, self.swap.state_blocks)
            self.num_swapped_blocks += size
            self._ops.append(SwapOut(sequence.arrival, blocks, self.state_slot(row)))

    def state_slot(self, row: int) -> int | None:
        return self.states.slots.item(row) if self.states else None

    def free(self, row: int, num_computed: int, num_in_flight: int) -> None:
        sequence = self._sequences.pop(row)
        if self.states:
            self.states.free(row, sequence, num_computed, num_in_flight)
        for group in self.groups:
            group.truncate(row, 0)
        if sequence not in self._swapped:
            self._forget_attention(sequence, self.compression.get(row))

    def discard_swapped(self, sequence: "Sequence") -> None:
        if swapped := self._swapped.pop(sequence, None):
            self.num_swapped_blocks -= swapped.num_blocks
            self._ops.append(SwapIn(sequence.arrival, saved=[], blocks=[]))  # copies nothing back, and drops all
            self._forget_attention(sequence, swapped.compression)

    def take_updates(self) -> BlockUpdates | None:
        """What has changed in the block tables since the last call."""
        changes = []
        for group in self.groups:
            if group.changes:
                changes += [(group.group, row, column, group.table.item(row, column)) for row, column in group.changes]
                group.changes = []
        return BlockUpdates(*np.array(changes).T) if changes else None

    def take_ops(self) -> tuple[CacheOp, ...]:
        ops = tuple(self._ops)
        self._ops.clear()
        return ops

    def _draft_manager(self, spec: DraftCacheSpec | None) -> DraftCacheManager | None:
        return DraftCacheManager(spec, self.full, self.compression.num_evicted, self.limits) if spec else None

    def _cached_blocks(self, sequence: "Sequence", hashes: list[bytes]) -> list[bytes]:
        """The longest start of these hashes that every group can supply."""
        rerun_from = self.compression.rerun_from(self.compression.initial_state(sequence))
        while True:  # a shorter hit needs other blocks of a window
            before = len(hashes)
            for group in self.groups:
                hashes = hashes[: group.longest_hit(hashes, rerun_from)]
            if len(hashes) == before or len(self.groups) == 1:
                return hashes

    def _columns_for(self, length: Count, num_evicted: Count) -> list[Count]:
        """For each group, the columns that so many positions take."""
        columns = [self.limits.blocks_for(length)] * len(self.groups)
        columns[0] = self.limits.blocks_for(length - num_evicted)
        return columns

    def _new_block(self) -> int:
        block = self.pool.allocate()
        if self.draft:
            self.draft.is_filled[block] = False
        return block

    def _share(self, group: FullAttentionManager, digest: bytes) -> int:
        block = self.pool.find((group.group, digest))
        assert block is not None
        self.pool.share(block)
        return block

    def _swapped_beyond(self, sequence: "Sequence", hit: list[bytes]) -> SwappedRequest | None:
        swapped = self._swapped.get(sequence)
        return swapped if swapped and swapped.num_computed > len(hit) * self.limits.block_size else None

    def _swap_in(self, row: int, swapped: SwappedRequest, hit: list[bytes]) -> None:
        """What the prefix cache still has of the first group is shared, and the rest is copied."""
        sequence, saved, blocks = self._sequences[row], list[int](), list[int]()
        shared = [] if swapped.compression.num_evicted else [self._share(self.full, digest) for digest in hit]
        columns = [(group, column) for group, held in zip(self.groups, swapped.columns, strict=True) for column in held]
        for group, held in zip(self.groups, swapped.columns, strict=True):
            group.begin(row, held.start)
        for place, (group, _) in enumerate(columns):
            if place >= len(shared):
                saved.append(place)
                blocks.append(self._new_block())
            group.append(row, shared[place] if place < len(shared) else blocks[-1])
        self.compression.set(row, swapped.compression)
        if self.states:
            self.states.admit(row, sequence, swapped.num_computed, None)
        self._ops.append(SwapIn(sequence.arrival, saved, blocks, self.state_slot(row)))
        del self._swapped[sequence]
        self.num_swapped_blocks -= swapped.num_blocks
        self.num_swapped_in_tokens += swapped.num_computed - len(shared) * self.limits.block_size

    def _forget_attention(self, sequence: "Sequence", state: CompressionState) -> None:
        if state.num_measured:
            self._ops.append(ForgetAttention(sequence.arrival))
