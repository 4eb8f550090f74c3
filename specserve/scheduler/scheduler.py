"""Continuous batching. Each request that decodes gets its token, and prompts share the rest in the policy's order."""

import heapq
from bisect import insort
from dataclasses import dataclass, field, replace
from itertools import chain, count, takewhile
from operator import attrgetter
from typing import Any

import numpy as np

from specserve.kv_cache.draft import DraftCacheSpec
from specserve.kv_cache.manager import KVCacheManager
from specserve.kv_cache.ops import Ints
from specserve.scheduler.output import BatchUpdate, NewRequest, SchedulerOutput
from specserve.scheduler.policy import AGEING_PERIOD, CallerTurns, SchedulingPolicy, size_class
from specserve.scheduler.running import RunningRequests
from specserve.scheduler.sequence import Sequence
from specserve_kernels.records import Records

_ARRIVAL = attrgetter("arrival")
# A new request waits for the running step. So for some steps after an urgent one, other prefills take few tokens.
_STEPS_AFTER_URGENT = 512
_PREFILL_AFTER_URGENT = 4  # times the policy's `throttled_tokens`
_WAITING_COMPARED = 16  # with each prompt that starts, to find the prefixes that they share
_NO_ROWS: Ints = np.zeros(0, np.int64)


@dataclass
class _Plan:
    """A step in the making."""

    num_tokens: int  # that are left
    num_throttled: int  # that are left for prompts that are throttled
    is_overlapped: bool
    decodes: Ints = field(default_factory=lambda: _NO_ROWS)
    prefills: dict[int, int] = field(default_factory=dict)  # tokens by row
    is_admission_blocked: bool = False
    is_kept_for_oldest: bool = False  # but for the reserved slots
    awaited: set[bytes] = field(default_factory=set)  # the last hashes of prompts that a running request computes

    @property
    def rows(self) -> Ints:
        return np.concatenate([self.decodes, [*self.prefills]]) if self.prefills else self.decodes


class Scheduler:
    def __init__(self, kv_cache: KVCacheManager, policy: SchedulingPolicy | None = None) -> None:
        self.kv_cache, self.limits, self.policy = kv_cache, kv_cache.limits, policy or SchedulingPolicy()
        self.waiting: list[Sequence] = []  # by rank
        self.running = RunningRequests(self.limits.max_num_seqs)
        self.num_preemptions = 0
        self._arrivals, self._turns = count(), CallerTurns()
        self._admitted: dict[Sequence, None] = {}  # since the last step
        self._paused: set[Sequence] = set()  # those that wait in the middle of their reply
        self._has_lost_sequences = False
        self._admitted_since_oldest = self._steps_after_urgent = 0
        self._admitted_for_age: Sequence | None = None
        # Blocks can be taken from a request only while no step is in flight.
        self._must_drain = False
        # Whether, since the engine was last idle, a request has ended, and then another has come.
        self._has_ended_one = self._has_continuous_arrivals = False

    def add(self, sequence: Sequence) -> None:
        assert sequence.max_length <= self.limits.max_model_len
        if self._has_lost_sequences:
            self._turns.forget_all_but(chain(self.running.all(), self.waiting))
            self._has_lost_sequences = False
        sequence.arrival, sequence.turn = next(self._arrivals), self._turns.take(sequence.caller)
        if self.policy.policy != "priority":
            sequence.priority = 0
        if sequence.priority < 0:
            self._steps_after_urgent = _STEPS_AFTER_URGENT
        self._has_continuous_arrivals = self._has_ended_one
        sequence.set_cache_generation(self.kv_cache.generation)
        self._queue(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.row is None:
            self.waiting.remove(sequence)
            self._paused.discard(sequence)
            self.kv_cache.discard_swapped(sequence)
        else:
            self._release(sequence.row)
        self._has_lost_sequences = True
        self._has_ended_one = bool(self.waiting or self.running)

    def replace_drafter(self, cache: DraftCacheSpec | None, reads_hidden_states: bool, block_size: int) -> None:
        """While no step is in flight. `block_size` is the number of slots that one of its passes always takes."""
        self.limits = replace(self.limits, num_lookahead_slots=max(self.limits.num_lookahead_slots, block_size))
        self.kv_cache.replace_drafter(cache, reads_hidden_states)
        for sequence in self.waiting:
            if sequence.num_cached is None:  # it has never run
                sequence.set_cache_generation(self.kv_cache.generation)

    def schedule(self, is_overlapped: bool = False) -> SchedulerOutput | None:
        """The next step, if there is one. `is_overlapped` says that the last has not been committed yet."""
        if is_overlapped and self._must_drain:
            return None
        self._must_drain = False
        self._steps_after_urgent -= 1
        self._take_snapshots()
        plan = _Plan(self.limits.max_num_batched_tokens, self.policy.throttled_tokens, is_overlapped)
        if not self.policy.chunks_prompts:
            self._schedule_prefills(plan)
        if not plan.prefills:
            self._schedule_decodes(plan)
        if self.policy.chunks_prompts:
            self._schedule_prefills(plan)
        if self.limits.max_draft_tokens:
            self._reserve_draft_slots(plan)
        return self._emit(plan) if len(plan.decodes) or plan.prefills else None

    def note_draft_model(self, step: SchedulerOutput, entries: Ints) -> None:
        """The draft model reads these entries of a step that has just been launched."""
        if self.kv_cache.draft:
            self.kv_cache.draft.launch(step.rows[entries], step.lengths[entries], step.is_in_flight[entries])

    def commit(self, step: SchedulerOutput, results: Records, num_new: Ints) -> None:
        """For each entry: what the device reports, and how many of the sampled tokens its reply has kept."""
        running, rows, num_tokens = self.running, step.rows, step.num_tokens
        is_alive = running.arrivals[rows] == step.arrivals
        if np.count_nonzero(is_alive) < len(rows):
            rows, num_tokens = rows[is_alive], num_tokens[is_alive]
            results, num_new = results[is_alive], num_new[is_alive]
        num_known = results["num_known"].astype(np.int64)
        running.num_in_flight[rows] -= num_tokens
        running.lengths[rows] = lengths = running.lengths[rows] + num_new
        running.num_computed[rows] = computed = running.num_computed[rows] + num_known + np.maximum(num_new - 1, 0)
        self.kv_cache.commit(rows, computed)
        if self.kv_cache.draft:
            self.kv_cache.draft.commit(rows, lengths, results["num_drafter_kept"])
        if self.kv_cache.states:
            self.kv_cache.states.commit(rows, num_known, results["num_sampled"])

    def kv_usage(self) -> tuple[float, float]:
        """The share of the pool that is in use, apart from draft slots, and the share of that which holds a token."""
        cache, rows, size = self.kv_cache, self.running.rows, self.limits.block_size
        used = cache.pool.num_blocks - cache.pool.num_available - int(self._draft_blocks()[1].sum())
        empty = (-(self.running.num_computed[rows] - cache.compression.num_evicted[rows]) % size).sum()
        return used / cache.pool.num_blocks, max(0.0, 1 - int(empty) * len(cache.groups) / max(1, used * size))

    def _take_snapshots(self) -> None:
        if states := self.kv_cache.states:
            for row in states.rows_wanting_snapshots:
                states.take_snapshot(row, self.running.sequences[row], self.running.position(row))

    def _schedule_decodes(self, plan: _Plan) -> None:
        running, cache = self.running, self.kv_cache
        everyone = running.settings(running.rows)
        rows, positions = everyone.rows, running.positions(everyone.rows)
        takes_part = positions >= np.maximum(running.lengths[rows] - 1, everyone.prompt_lengths)
        if self.policy.may_pace(positions):
            decoding = rows[takes_part]
            contexts = running.num_computed[decoding] - cache.compression.num_evicted[decoding]
            takes_part[takes_part] = self.policy.paced(running, decoding, contexts, self.limits.max_num_seqs)
        takes_part &= positions < everyone.max_computed
        plan.decodes = rows[takes_part]
        plan.num_tokens -= len(plan.decodes)
        is_short = positions >= np.minimum(cache.capacities(rows), cache.compression.next_eviction[rows])
        for row in rows[is_short & takes_part].tolist():
            if running.sequences[row] and not self._allocate_slots(plan, row, 1):
                self._unschedule(plan, row)

    def _schedule_prefills(self, plan: _Plan) -> None:
        policy = self.policy
        may_overtake = policy.is_fair and policy.chunks_prompts
        if not self.waiting and len(plan.decodes) == len(self.running):
            return
        if may_overtake:
            self._serve_oldest(plan)
        prefills = sorted(self._prefilling(), key=policy.rank)
        # Once admission is blocked, a long queue is not walked to its end.
        waiting = takewhile(lambda _: not plan.is_admission_blocked, self.waiting.copy())
        candidates = heapq.merge(prefills, waiting, key=policy.rank) if may_overtake else chain(prefills, waiting)
        for sequence in candidates:
            if plan.num_tokens == 0:
                break
            if plan.is_admission_blocked and sequence.row is None:
                continue
            is_throttled = policy.throttles(sequence, self.running, plan.rows)
            most = min(plan.num_tokens, plan.num_throttled) if is_throttled else plan.num_tokens
            if may_overtake and self._steps_after_urgent > 0 and sequence.priority >= 0:
                most = min(most, _PREFILL_AFTER_URGENT * policy.throttled_tokens - sum(plan.prefills.values()))
            if most <= 0:
                plan.is_admission_blocked = True
            elif sequence.row is not None or self._admit(plan, sequence):
                cost = policy.prefill_cost(self._context(sequence), has_decodes=len(plan.decodes) > 0)
                given = self._add_prefill(plan, sequence, min(most, max(1, plan.num_tokens // cost)))
                plan.num_tokens = max(0, plan.num_tokens - given * (cost - 1))
                if is_throttled:
                    plan.num_throttled -= given

    def _serve_oldest(self, plan: _Plan) -> None:
        """The ranking can be overtaken without end. So the oldest get some tokens, and some admissions, regardless."""
        prefills = self._prefilling()
        most = min(plan.num_throttled, (plan.num_tokens + 1) // 2)
        is_due = self._admitted_since_oldest >= AGEING_PERIOD - 1 and self._admitted_for_age not in prefills
        if is_due and most and self.waiting and not plan.is_admission_blocked:
            oldest = min(self.waiting, key=_ARRIVAL)
            if self._admit(plan, oldest):
                self._admitted_for_age, self._admitted_since_oldest = oldest, 0
                plan.num_throttled -= self._add_prefill(plan, oldest, most)
                return
            # What it lacks is kept for it. Urgent requests may still take their reserved slots.
            plan.is_kept_for_oldest = plan.is_admission_blocked
            plan.is_admission_blocked = False
            prefills = self._prefilling()
        if prefills and most:
            plan.num_throttled -= self._add_prefill(plan, min(prefills, key=_ARRIVAL), most)

    def _prefilling(self) -> list[Sequence]:
        rows = self.running.rows
        return list(self.running.sequences[rows[~self.running.is_decoding(rows)]])

    def _context(self, sequence: Sequence) -> int:
        return int(self.running.num_computed[sequence.row] - self.kv_cache.compression.num_evicted[sequence.row])

    def _add_prefill(self, plan: _Plan, sequence: Sequence, most: int) -> int:
        """Adds up to so many tokens to a running request's chunk. Returns how many."""
        row, running = sequence.row, self.running
        assert row is not None
        before = plan.prefills.get(row, 0)
        position = running.position(row)
        end = min(position + before + most, running.lengths.item(row), running.max_computed.item(row))
        if self.kv_cache.states:
            end = self.kv_cache.states.prefill_end(row, sequence, position, end)
        if not (chunk := self._allocate_slots(plan, row, end - position)):
            return 0
        plan.prefills[row] = chunk
        plan.num_tokens -= chunk - before
        return chunk - before

    def _allocate_slots(self, plan: _Plan, row: int, wanted: int) -> int:
        """Makes the KV cache ready for a row's next tokens. Returns how many of them can run."""
        running, cache, sequence = self.running, self.kv_cache, self.running.sequences[row]
        while wanted > 0 and sequence.row is not None:
            if cache.compress(row, int(running.num_computed[row])):
                position = running.position(row)
                possible = min(wanted, int(cache.compression.next_eviction[row]) - position)
                if possible <= 0 or cache.allocate(row, position + possible):
                    return max(0, possible)
            if not self._take_back_draft_slots(plan):
                plan.is_admission_blocked = True
                if plan.is_overlapped:
                    break
                self._preempt(plan, running.newest_of_lowest_priority(), wants_blocks=True)
        return 0

    def _reserve_draft_slots(self, plan: _Plan) -> None:
        """Only from blocks that no running request will need. A draft never causes a preemption."""
        running, cache, limits = self.running, self.kv_cache, self.limits
        rows, most = plan.decodes, limits.max_draft_tokens
        lookahead = limits.num_lookahead_slots + (most if plan.is_overlapped else 0)
        lengths, capacities = running.positions(rows) + (1 + lookahead), cache.capacities(rows)
        if not np.count_nonzero(capacities < lengths):
            return
        lengths = np.minimum(
            lengths, np.minimum(running.max_computed[rows], cache.compression.next_eviction[rows]) + most
        )
        is_short = (capacities < lengths) & (running.max_draft_tokens[rows] > 0)
        if np.count_nonzero(is_short):
            reserved = self._reserved_blocks()
            for row, length in zip(rows[is_short].tolist(), lengths[is_short].tolist(), strict=True):
                if not cache.allocate(row, length, reserved):
                    break

    def _draft_blocks(self) -> tuple[Ints, Ints]:
        """The rows that decode, and the blocks that each holds only for drafts."""
        if not self.limits.max_draft_tokens:
            return _NO_ROWS, _NO_ROWS
        rows = self.running.rows[self.running.is_decoding(self.running.rows)]
        return rows, self.kv_cache.lookahead_blocks(rows, self.running.positions(rows) + 1)

    def _take_back_draft_slots(self, plan: _Plan) -> bool:
        """Of the request that has the most. Returns whether that has freed a block."""
        if plan.is_overlapped:
            self._must_drain = True
            return False
        rows, spare = self._draft_blocks()
        if not spare.any():
            return False
        row = int(rows[spare.argmax()])
        self.kv_cache.truncate(row, int(self.running.num_computed[row]) + 1)
        return True

    def _reserved_blocks(self) -> int:
        """With a block of headroom for each running request, or a newcomer would soon be preempted."""
        rows, cache = self.running.rows, self.kv_cache
        return cache.pending_prefill_blocks(rows, self.running.lengths[rows]) + len(rows) * len(cache.groups)

    def _admit(self, plan: _Plan, sequence: Sequence) -> bool:
        running, cache, policy = self.running, self.kv_cache, self.policy
        if plan.is_kept_for_oldest and not (sequence.priority < 0 and self._num_urgent() < policy.reserved_slots):
            return False
        hashes = cache.reusable_hashes(sequence)
        if hashes and hashes[-1] in plan.awaited:  # so a long prompt is not looked up for each of its choices
            return False
        if self._exceeds_max_num_seqs(sequence) and self._preemption_victim(sequence) is None:
            # Behind a paused reply that lacks only a slot, a short request may still get one.
            plan.is_admission_blocked = not (policy.is_fair and sequence.num_generated)
            return False
        hit = cache.find_prefix(sequence, hashes)
        if len(hit) < len(hashes) and self._should_wait(plan, sequence, hashes, len(hit)):
            plan.awaited.add(hashes[-1])
            return False  # it waits for that work instead of doing it twice. This is how choices share their prompt.
        if sequence.is_scoring and any(other.prompt_scores is sequence.prompt_scores for other in running.all()):
            return False
        while (lacks_blocks := self._lacks_blocks(sequence, hit)) or self._exceeds_max_num_seqs(sequence):
            other = self._preemption_victim(sequence)
            if other is None or plan.is_overlapped:
                self._must_drain |= other is not None
                plan.is_admission_blocked = lacks_blocks or not (policy.is_fair and sequence.num_generated)
                return False
            self._preempt(plan, other, lacks_blocks)
        while cache.blocks_to_admit(sequence, hit) > cache.pool.num_available:
            if not self._take_back_draft_slots(plan):
                plan.is_admission_blocked = True
                return False
        self._start(sequence, hit)
        return True

    def _lacks_blocks(self, sequence: Sequence, hit: list[bytes]) -> bool:
        available = self.kv_cache.pool.num_available + int(self._draft_blocks()[1].sum())
        return self.kv_cache.blocks_to_admit(sequence, hit) + self._reserved_blocks() > available

    def _exceeds_max_num_seqs(self, sequence: Sequence) -> bool:
        slots, reserved = self.limits.max_num_seqs, self.policy.reserved_slots
        if len(self.running) >= slots:
            return True
        return reserved > 0 and sequence.priority >= 0 and len(self.running) - self._num_urgent() >= slots - reserved

    def _num_urgent(self) -> int:
        return int((self.running.priorities[self.running.rows] < 0).sum())

    def _preemption_victim(self, newcomer: Sequence) -> int | None:
        if not self.policy.is_fair:
            return None
        return self.policy.preemption_victim(self.running, newcomer, len(self._paused), self.limits.max_num_seqs)

    def _should_wait(self, plan: _Plan, sequence: Sequence, hashes: list[bytes], num_hit: int) -> bool:
        """For a running request to compute more of this prompt."""
        if not self.kv_cache.states:
            return self._should_wait_for_block(sequence, num_hit, hashes[num_hit])
        others = self._request_snapshots(sequence, num_hit)
        for other in others:
            if other.row in plan.prefills:  # its chunk in this step may now have to end sooner
                self._add_prefill(plan, other, 0)
        return any(self.policy.may_wait_for(sequence, other) for other in others)

    def _request_snapshots(self, waiting: Sequence, num_hit: int) -> list[Sequence]:
        """Returns the running requests that will leave a snapshot where their prompt and this one diverge."""
        running, cache = self.running, self.kv_cache
        rows = running.rows[running.num_computed[running.rows] < running.prompt_lengths[running.rows]].tolist()
        asked = [row for row in rows if cache.request_snapshot(row, running.position(row), waiting, num_hit)]
        return [running.sequences[row] for row in asked]

    def _should_wait_for_block(self, sequence: Sequence, column: int, digest: bytes) -> bool:
        """Whether a running request is computing it, and will not be held back more than this one would be."""
        rows, cache, size = self.running.rows, self.kv_cache, self.limits.block_size
        is_behind = (cache.num_published[rows] <= column) & (cache.compression.num_evicted[rows] == 0)
        others = self.running.sequences[rows[is_behind & (self.running.lengths[rows] // size > column)]]
        computing = (other for other in others if other.block_hashes(size)[column] == digest)
        return any(self.policy.may_wait_for(sequence, other) for other in computing)

    def _queue(self, sequence: Sequence) -> None:
        if self.policy.is_fair or self.kv_cache.states:
            hit = self.kv_cache.find_prefix(sequence, self.kv_cache.reusable_hashes(sequence))
            if self.policy.is_fair:
                sequence.size_class = size_class(len(sequence.tokens) - len(hit) * self.limits.block_size)
            if self.kv_cache.states:  # by its turn, a long prefill would have passed the point
                self._request_snapshots(sequence, len(hit))
        insort(self.waiting, sequence, key=self.policy.rank)
        if sequence.num_generated:
            self._paused.add(sequence)

    def _start(self, sequence: Sequence, hit: list[bytes]) -> None:
        row = self.running.add(sequence, self.limits.max_draft_tokens)
        self.running.num_computed[row] = num_computed = self.kv_cache.admit(row, sequence, hit)
        if sequence.num_cached is None:
            sequence.num_cached = num_computed
        self.waiting.remove(sequence)
        self._paused.discard(sequence)
        for other in self.waiting[:_WAITING_COMPARED] if self.kv_cache.states else ():
            self.kv_cache.request_snapshot(row, num_computed, other, len(hit))
        self._admitted[sequence] = None
        self._admitted_since_oldest += 1
        self._turns.begin(sequence.turn)

    def _preempt(self, plan: _Plan, row: int, wants_blocks: bool) -> None:
        """It keeps its tokens, and goes on later from whatever the cache and the swap space still hold."""
        assert not plan.is_overlapped
        sequence = self.running.sequences[row]
        self._unschedule(plan, row)
        if wants_blocks:
            self.kv_cache.swap_out(row, int(self.running.num_computed[row]))
        self._release(row)
        self._queue(sequence)
        self.num_preemptions += 1

    def _unschedule(self, plan: _Plan, row: int) -> None:
        others = plan.decodes[plan.decodes != row]
        plan.num_tokens += len(plan.decodes) - len(others) + plan.prefills.pop(row, 0)
        plan.decodes = others

    def _release(self, row: int) -> None:
        self._admitted.pop(self.running.sequences[row], None)
        self.kv_cache.free(row, self.running.num_computed.item(row), self.running.num_in_flight.item(row))
        self.running.remove(row)

    def _emit(self, plan: _Plan) -> SchedulerOutput:
        running, cache, settings = self.running, self.kv_cache, self.running.settings(plan.rows)
        new_requests = tuple(
            NewRequest(
                row,
                sequence.tokens.copy(),
                int(running.num_computed[row]),
                sequence.rule,
                cache.state_slot(row),
                sequence.lora_slot,
            )
            for sequence in self._admitted
            if (row := sequence.row) is not None
        )
        self._admitted = {}
        rows, num_decodes = settings.rows, len(plan.decodes)
        in_flight, num_tokens = running.num_in_flight[rows], np.ones(len(rows), np.int64)
        if plan.prefills:
            num_tokens[num_decodes:] = [*plan.prefills.values()]
        running.num_in_flight[rows] = in_flight + num_tokens
        arrays: dict[str, Any] = {
            "lengths": running.lengths[rows],
            "is_in_flight": in_flight > 0,
            "positions": running.num_computed[rows] + in_flight,
            "num_tokens": num_tokens,
            "limits": np.minimum(settings.max_computed, cache.compression.next_eviction[rows]),
            "capacities": cache.capacities(rows),
            "num_evicted": cache.compression.num_evicted[rows],
            "drafter_starts": cache.draft.first_unread(plan.decodes) if cache.draft else _NO_ROWS,
        }
        for array in arrays.values():
            array.setflags(False)
        return SchedulerOutput(
            update=BatchUpdate(new_requests, cache.take_updates(), cache.take_ops()),
            num_decodes=num_decodes,
            is_overlapped=plan.is_overlapped,
            is_last_batch=not (self.waiting or self._has_continuous_arrivals),
            **settings._asdict(),
            **arrays,
        )
