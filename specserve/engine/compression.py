"""Compresses a sequence in the target's pool, and keeps the drafter in step with it."""

from collections.abc import Sequence as Blocks

import torch

from specserve.config.limits import SINK_TOKENS, Compression
from specserve.models.eviction import first_and_latest
from specserve.models.runner import ModelRunner
from specserve.scheduler.sequence import Sequence
from specserve_kernels.batch import Span


class RunnerCompressor:
    def __init__(self, compression: Compression, target: ModelRunner, drafter: ModelRunner | None = None) -> None:
        assert target.evictor
        self._budget, self._target, self._evictor = compression.budget, target, target.evictor
        self._drafter = drafter if drafter and drafter.pool is not target.pool else None

    def observe(self, sequence: Sequence, start: int) -> None:
        span = Span(sequence.tokens[start : sequence.computed], start, sequence.blocks, 0, (), sequence.evicted)
        self._evictor.observe(sequence.arrival, span)

    def evict(self, sequence: Sequence, old_blocks: Blocks[int]) -> None:
        length = sequence.computed - sequence.evicted
        self._evictor.evict(sequence.arrival, length, old_blocks, sequence.blocks)
        if self._drafter:
            self._slide(self._drafter, sequence, length, old_blocks)

    def forget(self, sequence: Sequence) -> None:
        self._evictor.forget(sequence.arrival)

    def _slide(self, drafter: ModelRunner, sequence: Sequence, length: int, old_blocks: Blocks[int]) -> None:
        """A drafter changes no output, so it simply keeps the first and the latest tokens."""
        pool, device = drafter.pool, drafter.backend.device
        sources = pool.slots(old_blocks, first_and_latest(length, self._budget, device))
        targets = pool.slots(sequence.blocks, torch.arange(self._budget, device=device))
        if features := self._target.features:
            features.rows.data[targets] = features.rows.data[sources[0]]
        if sequence.drafter_computed < sequence.computed - self._budget + SINK_TOKENS + drafter.lag:
            sequence.drafter_computed = 0  # it will start at the oldest place
            return
        for layer in range(len(pool.caches)):
            pool.carry(layer, sources, targets)
