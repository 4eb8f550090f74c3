"""Continuous batching. Each reply that is decoding gets its row, and prompts share the rest in the order's ranking."""

import heapq
from bisect import insort
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, count
from operator import attrgetter

from specserve.config.limits import Limits
from specserve.scheduler.blocks import BlockPool
from specserve.scheduler.compression import Evictions
from specserve.scheduler.policy import AGEING_PERIOD, CallerTurns, SchedulingPolicy, size_class
from specserve.scheduler.sequence import Sequence, Work
from specserve.scheduler.swap import SwapSpace

_ARRIVAL = attrgetter("arrival")
# A newcomer waits for the step that is running. So for some steps after an urgent one, other prompts take few rows.
_ALERT_STEPS, _ALERT_TRICKLES = 512, 4


@dataclass
class _Plan:
    """A step in the making."""

    rows: int  # that are left
    trickle: int  # that are left for prompts that are held back
    may_preempt: bool
    work: dict[Sequence, Work] = field(default_factory=dict)
    is_closed: bool = False  # to all who wait
    is_kept_for_oldest: bool = False  # but for the reserved slots
    awaited: set[bytes] = field(default_factory=set)  # the last digests of prompts that a running sequence computes


class Scheduler:
    def __init__(self, limits: Limits, order: SchedulingPolicy | None = None) -> None:
        self.limits, self.order = limits, order or SchedulingPolicy()
        windows = (limits.windows.pages, limits.blocks_for(limits.windows.tokens - 1)) if limits.windows else ()
        self.pool = BlockPool(limits.num_blocks, *windows)
        self.evictions: Evictions | None = None
        self.swap: SwapSpace | None = None
        self.waiting: list[Sequence] = []  # by rank
        self.running: list[Sequence] = []  # in order of admission
        self.num_preemptions = 0
        self._arrivals, self._turns = count(), CallerTurns()
        self._has_lost_sequences = False
        self._admitted_since_oldest = self._alert_steps = 0
        self._admitted_for_age: Sequence | None = None
        self._owes_a_place = False  # to a newcomer, who could not have it in a step that ran ahead

    def add(self, sequence: Sequence) -> None:
        assert sequence.max_length <= self.limits.max_model_len
        if self._has_lost_sequences:
            self._turns.forget_all_but(chain(self.running, self.waiting))
            self._has_lost_sequences = False
        sequence.arrival, sequence.turn = next(self._arrivals), self._turns.take(sequence.caller)
        sequence.priority *= self.order.policy == "priority"
        if sequence.priority < 0:
            self._alert_steps = _ALERT_STEPS
        if self.evictions:
            self.evictions.begin(sequence)
        self._queue(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._has_lost_sequences = True
        self._release(sequence)
        if self.swap:
            self.swap.discard(sequence)

    def schedule(self, may_preempt: bool = True) -> list[Work]:
        """Without `may_preempt`, `would_preempt` must be false."""
        plan, self._owes_a_place = (
            _Plan(self.limits.max_num_batched_tokens, self.order.throttled_tokens, may_preempt),
            False,
        )
        self._alert_steps -= 1
        if not self.order.chunks_prompts:
            self._read_prompts(plan)
        if not plan.work:
            decoding = [sequence for sequence in self.running if sequence.is_decoding]
            for sequence in self.order.paced(decoding, self.limits.max_num_seqs):
                if not sequence.awaits_its_last_token:
                    self._give(plan, sequence, 1)
        if self.order.chunks_prompts:
            self._read_prompts(plan)
        return list(plan.work.values())

    @contextmanager
    def presuming(self, step: list[Work], promises: Mapping[Work, int]) -> Iterator[None]:
        """Within it, a step without drafts that is still running counts as done, its promises as its tokens."""
        before = [(work.sequence, work.sequence.computed, len(work.sequence.tokens)) for work in step]
        try:
            for work in step:
                work.sequence.computed = work.end
                if work in promises:
                    work.sequence.tokens.append(promises[work])
            yield
        finally:
            for sequence, computed, length in before:
                sequence.computed = computed
                del sequence.tokens[length:]

    @property
    def would_preempt(self) -> bool:
        may_evict = self.evictions is not None and any(sequence.is_due_for_eviction for sequence in self.running)
        return self._owes_a_place or may_evict or self._promised_pages() > self.pool.num_available

    @property
    def kv_fill(self) -> float:
        """The share of the slots in use that hold a token."""
        size = self.limits.block_size
        empty = sum(len(sequence.blocks) * size - sequence.computed + sequence.evicted for sequence in self.running)
        return 1 - empty * self.pool.pages_per_block / max(1, (self.pool.num_blocks - self.pool.num_available) * size)

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Gives the sequence blocks for `length` tokens, if that takes none from another sequence."""
        missing = self.limits.blocks_for(length - sequence.evicted) - len(sequence.blocks)
        if not self.pool.has_room(missing):
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(missing)]
        return True

    def trim(self, sequence: Sequence, length: int) -> None:
        """Returns the blocks that `length` tokens do not need."""
        needed = self.limits.blocks_for(length - sequence.evicted)
        self.pool.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]

    def advance(self, work: Work, accepted: int = 0) -> None:
        """Records a step's progress, caches the blocks that it filled, and returns those of rejected drafts."""
        sequence, computed = work.sequence, work.end + accepted
        assert sequence.computed <= computed <= len(sequence.tokens)
        sequence.computed = computed
        self._publish(sequence)
        if (behind := self._blocks_behind(computed)) > sequence.num_behind:
            self.pool.release_windows(sequence.blocks[sequence.num_behind : behind])
            sequence.num_behind = behind
        if work.draft:  # otherwise spare blocks are those of the next step, which is already running
            self.trim(sequence, len(sequence.tokens))

    def _read_prompts(self, plan: _Plan) -> None:
        order = self.order
        if order.is_fair and order.chunks_prompts:
            self._age(plan)
        readers, waiting = sorted(self._readers(), key=order.rank), self.waiting.copy()
        may_overtake = order.is_fair and order.chunks_prompts
        for sequence in heapq.merge(readers, waiting, key=order.rank) if may_overtake else chain(readers, waiting):
            if plan.rows == 0 or (plan.is_closed and not readers):
                break
            if plan.is_closed and not sequence.blocks:
                continue
            is_held_back = order.holds_back(sequence, plan.work)
            rows = min(plan.rows, plan.trickle) if is_held_back else plan.rows
            if may_overtake and self._alert_steps > 0 and sequence.priority >= 0:
                read = sum(work.count for work in plan.work.values() if not work.is_decoding)
                rows = min(rows, _ALERT_TRICKLES * order.throttled_tokens - read)
            if rows <= 0:
                plan.is_closed = True
            elif sequence.blocks or self._admit(plan, sequence):
                cost = order.prefill_cost(sequence, plan.work)
                given = self._give(plan, sequence, min(rows, max(1, plan.rows // cost)))
                plan.rows = max(0, plan.rows - given * (cost - 1))
                plan.trickle -= given * is_held_back

    def _age(self, plan: _Plan) -> None:
        """The ranking can be overtaken without end. So the oldest get some rows, and some admissions, regardless."""
        readers, rows = self._readers(), min(plan.trickle, -(-plan.rows // 2))
        is_due = self._admitted_since_oldest >= AGEING_PERIOD - 1 and self._admitted_for_age not in readers
        if is_due and rows and self.waiting and not plan.is_closed:
            oldest = min(self.waiting, key=_ARRIVAL)
            if self._admit(plan, oldest):
                self._admitted_for_age, self._admitted_since_oldest = oldest, 0
                plan.trickle -= self._give(plan, oldest, rows)
                return
            plan.is_kept_for_oldest, plan.is_closed = plan.is_closed, False
        if readers and rows:
            plan.trickle -= self._give(plan, min(readers, key=_ARRIVAL), rows)

    def _readers(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not sequence.is_decoding]

    def _give(self, plan: _Plan, sequence: Sequence, rows: int) -> int:
        """Adds up to so many rows to a running sequence's work, and the blocks for them. Returns how many."""
        work = plan.work.get(sequence) or Work(sequence, 0)
        if self.evictions:
            while self.evictions.lacks_room(sequence):
                self._make_room(plan)
            self.evictions.catch_up(sequence)
        rows = min(rows, min(sequence.num_needed, sequence.next_eviction) - work.end)
        while sequence in self.running and not self.reserve(sequence, work.end + rows):
            self._make_room(plan)
        if not sequence.blocks:
            return 0
        work.count, plan.rows, plan.work[sequence] = work.count + rows, plan.rows - rows, work
        return rows

    def _make_room(self, plan: _Plan) -> None:
        self._preempt(plan, max(reversed(self.running), key=attrgetter("priority")), wants_blocks=True)
        plan.is_closed = True

    def _admit(self, plan: _Plan, sequence: Sequence) -> bool:
        num_urgent = sum(other.priority < 0 for other in self.running)
        if plan.is_kept_for_oldest and not (sequence.priority < 0 and num_urgent < self.order.reserved_slots):
            return False
        reusable = self._reusable(sequence)
        if reusable and reusable[-1] in plan.awaited:  # so a long prompt is not looked up for each of its choices
            return False
        hits = self.pool.find_prefix(reusable)
        is_next_under_way = len(hits) < len(reusable) and self._is_being_computed(len(hits), reusable[len(hits)])
        if is_next_under_way:
            plan.awaited.add(reusable[-1])
        if is_next_under_way or self._is_being_scored(sequence):
            return False  # it waits for that work instead of doing it twice. This is how choices share their prompt.
        while (lacks_blocks := self._lacks_blocks(sequence, hits)) or self._lacks_a_slot(sequence):
            other = self._who_gives_way(sequence)
            if other is None or not plan.may_preempt:
                self._owes_a_place |= other is not None
                # Behind a paused reply that lacks only a slot, a short request may still get one.
                plan.is_closed = lacks_blocks or not (self.order.is_fair and sequence.num_generated)
                return False
            self._preempt(plan, other, lacks_blocks)
        self._start(sequence, hits, len(reusable))
        return True

    def _lacks_blocks(self, sequence: Sequence, hits: list[int]) -> bool:
        """With a block of headroom for each running sequence, or the newcomer would soon be preempted."""
        needed = self.limits.pages_for(self._peak(sequence)) - len(hits) + self.pool.count_cached(hits)
        return needed + self._promised_pages() + len(self.running) * self.pool.pages_per_block > self.pool.num_available

    def _lacks_a_slot(self, sequence: Sequence) -> bool:
        slots, ordinary = self.limits.max_num_seqs, sum(other.priority >= 0 for other in self.running)
        return len(self.running) >= slots or (sequence.priority >= 0 and ordinary >= slots - self.order.reserved_slots)

    def _who_gives_way(self, newcomer: Sequence) -> Sequence | None:
        if not self.order.is_fair:
            return None
        may_pause_more = sum(other.num_generated > 0 for other in self.waiting) <= self.limits.max_num_seqs // 4
        willing = [other for other in self.running if self.order.gives_way(other, newcomer, may_pause_more)]
        if any(other.call is newcomer.call for other in self.running):  # or a batch would push out every stream
            willing = [other for other in willing if other.call is newcomer.call or other.priority > newcomer.priority]
        return max(willing, key=lambda other: (other.priority, len(other.tokens) - other.length_at_start), default=None)

    def _promised_pages(self) -> int:
        """A prompt takes its blocks as it is read, but is admitted only if all are there."""
        limits, each, total = self.limits, self.pool.pages_per_block, 0
        for sequence in self.running:
            peak, held = self._peak(sequence), len(sequence.blocks)
            held_pages = held * each - sequence.num_behind * (each - 1)
            total += min((limits.blocks_for(peak) - held) * each, limits.pages_for(peak) - held_pages)
        return total

    @staticmethod
    def _peak(sequence: Sequence) -> int:
        """The most of its known tokens that it will hold at once."""
        return min(len(sequence.tokens), sequence.next_eviction) - sequence.evicted

    def _blocks_behind(self, position: int) -> int:
        return self.limits.windows.blocks_behind(position, self.limits.block_size) if self.limits.windows else 0

    def _reusable(self, sequence: Sequence) -> list[bytes]:
        if self.evictions and self.evictions.watches_prompt(sequence):
            return []
        # A row comes before any eviction, whose new blocks an admission does not count.
        end = min(sequence.first_output, sequence.next_eviction - 1)
        return sequence.digests(self.limits.block_size)[: end // self.limits.block_size]

    def _is_being_computed(self, index: int, digest: bytes) -> bool:
        return any(
            other.num_published <= index and other.digests(self.limits.block_size)[index : index + 1] == [digest]
            for other in self.running
            if not other.evicted
        )

    def _is_being_scored(self, sequence: Sequence) -> bool:
        return sequence.is_scoring and any(other.prompt_scores is sequence.prompt_scores for other in self.running)

    def _queue(self, sequence: Sequence) -> None:
        if self.order.is_fair:
            cached = len(self.pool.find_prefix(self._reusable(sequence))) * self.limits.block_size
            sequence.size_class = size_class(len(sequence.tokens) - cached)
        insort(self.waiting, sequence, key=self.order.rank)

    def _start(self, sequence: Sequence, hits: list[int], num_reusable: int) -> None:
        sequence.num_behind = self._blocks_behind(len(hits) * self.limits.block_size)
        self.pool.share(hits, sequence.num_behind)
        sequence.blocks, sequence.num_published = hits.copy(), len(hits)
        if self.swap:
            if (saved := min(self.swap.count(sequence), num_reusable)) > len(hits):
                self.reserve(sequence, saved * self.limits.block_size)
                self.swap.restore(sequence, len(hits))
            self.swap.discard(sequence)
        sequence.computed = len(sequence.blocks) * self.limits.block_size
        self._publish(sequence)
        if sequence.num_cached is None:
            sequence.num_cached = sequence.computed
        sequence.length_at_start = len(sequence.tokens)
        self.waiting.remove(sequence)
        self.running.append(sequence)
        self._admitted_since_oldest += 1
        self._turns.begin(sequence.turn)

    def _publish(self, sequence: Sequence) -> None:
        full = 0 if sequence.evicted else sequence.computed // self.limits.block_size
        for index in range(sequence.num_published, full):
            self.pool.publish(sequence.blocks[index], sequence.digests(self.limits.block_size)[index])
        sequence.num_published = full

    def _preempt(self, plan: _Plan, sequence: Sequence, wants_blocks: bool) -> None:
        """It keeps its tokens, and goes on later from whatever the cache and the swap space still hold."""
        assert plan.may_preempt
        if work := plan.work.pop(sequence, None):
            plan.rows += work.count
        if self.swap and wants_blocks:
            self.swap.save(sequence)
        self.running.remove(sequence)
        self._release(sequence)
        self._queue(sequence)
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks, sequence.num_behind)
        sequence.blocks = []
        sequence.computed = sequence.drafter_computed = sequence.num_published = sequence.num_behind = 0
        if self.evictions:
            self.evictions.begin(sequence)
