"""Continuous batching, first come first served."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from specserve.limits import Limits
from specserve.scheduling.blocks import BlockPool
from specserve.scheduling.sequence import Sequence, Work


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.pool = BlockPool(limits.num_blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # in order of admission
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        assert sequence.max_length <= self.limits.max_model_len
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.blocks else self.waiting).remove(sequence)
        self._release(sequence)

    def schedule(self) -> list[Work]:
        preemptions = self.num_preemptions
        step = self._continue_running()
        if self.num_preemptions == preemptions:
            step += self._admit(self.limits.max_num_batched_tokens - sum(work.count for work in step))
        return step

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
        missing = (self.limits.blocks_for(len(sequence.tokens)) - len(sequence.blocks) for sequence in self.running)
        return sum(missing) > self.pool.num_available

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Gives the sequence blocks for `length` tokens, if that takes none from another sequence."""
        missing = self.limits.blocks_for(length) - len(sequence.blocks)
        if missing > self.pool.num_available:
            return False
        sequence.blocks += [self.pool.allocate() for _ in range(missing)]
        return True

    def trim(self, sequence: Sequence, length: int) -> None:
        """Returns the blocks that `length` tokens do not need."""
        needed = self.limits.blocks_for(length)
        self.pool.release(sequence.blocks[needed:])
        del sequence.blocks[needed:]

    def advance(self, work: Work, accepted: int = 0) -> None:
        """Records a step's progress, caches the blocks that it filled, and returns those of rejected drafts."""
        sequence, computed = work.sequence, work.end + accepted
        assert sequence.computed <= computed <= len(sequence.tokens)
        sequence.computed = computed
        full = computed // self.limits.block_size
        for index in range(sequence.num_published, full):
            self.pool.publish(sequence.blocks[index], sequence.digests(self.limits.block_size)[index])
        sequence.num_published = full
        if work.draft:  # otherwise spare blocks are those of the next step, which is already running
            self.trim(sequence, len(sequence.tokens))

    def _continue_running(self) -> list[Work]:
        # A sequence is admitted only to a step with rows to spare, so only the last one can be in mid-prompt,
        # and every sequence that is decoding gets its row first.
        step: list[Work] = []
        rows, passed = self.limits.max_num_batched_tokens, 0
        while len(step) + passed < len(self.running) and rows > 0:
            sequence = self.running[len(step) + passed]
            if sequence.awaits_its_last_token:
                passed += 1
            elif self.reserve(sequence, len(sequence.tokens)):
                step.append(Work(sequence, min(sequence.num_needed - sequence.computed, rows)))
                rows -= step[-1].count
            else:
                self._preempt(self.running.pop())
        return step

    def _admit(self, rows: int) -> list[Work]:
        step: list[Work] = []
        deferred: list[Sequence] = []
        block_size = self.limits.block_size
        while self.waiting and rows > 0 and len(self.running) < self.limits.max_num_seqs:
            sequence = self.waiting[0]
            reusable = sequence.digests(block_size)[: sequence.first_output // block_size]
            hits = self.pool.find_prefix(reusable)
            is_next_under_way = len(hits) < len(reusable) and self._is_being_computed(len(hits), reusable[len(hits)])
            if is_next_under_way or self._is_being_scored(sequence):
                # Wait for that work instead of doing it twice. This is how choices share their prompt.
                deferred.append(self.waiting.popleft())
                continue
            # A block of headroom for each running sequence, or the newcomer would soon be preempted.
            needed = self.limits.blocks_for(len(sequence.tokens)) - len(hits) + self.pool.count_cached(hits)
            if needed + len(self.running) > self.pool.num_available:
                break
            self._start(self.waiting.popleft(), hits)
            step.append(Work(sequence, min(sequence.num_needed - sequence.computed, rows)))
            rows -= step[-1].count
        self.waiting.extendleft(reversed(deferred))
        return step

    def _is_being_computed(self, index: int, digest: bytes) -> bool:
        return any(
            other.num_published <= index and other.digests(self.limits.block_size)[index : index + 1] == [digest]
            for other in self.running
        )

    def _is_being_scored(self, sequence: Sequence) -> bool:
        return sequence.is_scoring and any(other.prompt_scores is sequence.prompt_scores for other in self.running)

    def _start(self, sequence: Sequence, hits: list[int]) -> None:
        self.pool.share(hits)
        sequence.blocks = hits
        sequence.num_published = len(hits)
        sequence.computed = len(hits) * self.limits.block_size
        if sequence.num_cached is None:
            sequence.num_cached = sequence.computed
        self.reserve(sequence, len(sequence.tokens))
        self.running.append(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        """It keeps its tokens and is recomputed later, from whatever of its blocks the cache still holds."""
        self._release(sequence)
        self.waiting.appendleft(sequence)
        self.num_preemptions += 1

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = []
        sequence.computed = sequence.drafter_computed = sequence.num_published = 0
