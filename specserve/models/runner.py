"""A loaded model with its KV pool and its recorded steps."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from specserve.config.limits import MAX_BRANCHES, Compression, Limits
from specserve.distributed.tp_group import Replicated, on_every_rank
from specserve.models.config import ModelConfig
from specserve.models.decoder import Decoder
from specserve.models.eviction import Evictor
from specserve.models.features import AuxHiddenFusion, HiddenStateCache
from specserve.models.kv_pool import KvPool, Pairs, Table
from specserve.models.loaded import LoadedModel
from specserve.models.slots import SlotCopies
from specserve.models.weights import Head
from specserve.models.workspace import Workspace
from specserve_kernels.batch import Activations, Span

DRAFTER_MAX_LOGITS = 64


def activation_bytes(shape: ModelConfig, max_num_tokens: int, max_num_logits: int) -> int:
    """About a runner's buffers and the kernels' copy of the widest of them, in FP32."""
    spec, experts = shape.cache_specs(torch.float32)[0], shape.experts
    row = 2 * shape.hidden_size + 3 * shape.mlp_size + 3 * shape.heads * spec.query_dim + spec.width
    row += 3 * (experts.top_k * (experts.size + shape.hidden_size) + experts.shared_size) if experts else 0
    return 4 * (max_num_tokens * row + max_num_logits * (shape.vocab_size + shape.hidden_size))


class ModelRunner(Replicated):
    # Recorded steps never refer to the runner: a cycle would keep a dropped one's memory.

    lag = 0  # how many positions before a token its keys and values lie
    keeps_guesses = True  # whether the keys and values of a guess that was right are those of the token

    def __init__(
        self, model: LoadedModel, limits: Limits, fusion: AuxHiddenFusion | None = None, pool: KvPool | None = None
    ) -> None:
        """With `fusion` it keeps its features for a draft head. With `pool` it works in that of another model."""
        if model.tp_group.drives_workers:
            model.tp_group.announce_runner(limits)
        super().__init__(model.tp_group)
        self.model, self.backend = model, model.backend
        backend, weights = model.backend, model.weights
        self.weight_bytes = weights.nbytes  # on this rank
        self.max_num_tokens, self.block_size = limits.max_num_batched_tokens, limits.block_size
        self.max_positions = min(limits.max_model_len, model.shape.rope.max_positions)
        self.pool = pool or KvPool(model, limits)
        self.caches, self._tables = self.pool.caches, self._make_tables(limits)
        self._batch, copies = self._tables[0]
        self.features = HiddenStateCache(fusion, backend, limits, self._batch.tokens, copies) if fusion else None
        if self.features:
            self.pool.swap_along(self.features.rows.data[: self.features.first_spare])
        self._decoder = decoder = self._make_decoder(
            model, self.caches, [self._tables[group] for group in self.pool.groups], self.max_positions
        )
        self._forward = backend.capture(partial(decoder.forward, False, self.features), self._batch.tokens)
        self._branching = backend.capture(partial(decoder.forward, True, self.features), self._batch.tokens)
        self._move = None if model.is_drafter else self._record_move()
        self.evictor = self._make_evictor(limits.compression) if limits.compression and not model.is_drafter else None

        self._max_num_logits = min(
            DRAFTER_MAX_LOGITS if model.is_drafter else backend.max_num_logits, self.max_num_tokens
        )
        self._slice = backend.index(self._max_num_logits)
        self._heads = [self._record_head(head) for head in (weights.head, weights.short_head) if head]

    def forward(self, spans: Sequence[Span]) -> None:
        assert all(span.start + len(span.tokens) <= self.max_positions for span in spans)
        self._run_layers(self.pool.spans_by_group(spans))

    def read(self, spans: Sequence[Span]) -> None:
        """Caches committed tokens, for no logits."""
        self.forward(spans)

    def go_on(self, spans: Sequence[Span], parents: Sequence[int]) -> None:
        """Runs spans of one guess each. `parents` are the output rows of the last step that made the guesses."""
        self.forward(spans)

    def logits(self, is_short: bool = False) -> Iterator[tuple[range, Activations]]:
        """The last forward's output rows in slices: their numbers, and logits that last until the next slice."""
        outputs = range(len(self._batch.outputs))
        for first in outputs[:: self._max_num_logits]:
            rows = outputs[first : first + self._max_num_logits]
            yield rows, self._run_head(rows, is_short)

    def move(self, pairs: Pairs) -> None:
        """Copies all that is kept for a token, from each slot to another."""
        for first in range(0, len(pairs), capacity := MAX_BRANCHES * self.block_size):
            self._run_move(self.pool.pairs_by_group(pairs[first : first + capacity]))

    @on_every_rank
    def _run_layers(self, by_group: Sequence[Sequence[Span]]) -> None:
        self._batch.load(by_group[0])
        if self.features:
            self.features.load(by_group[0])
        has_branches = any(span.copies for span in by_group[0])
        for (batch, copies), spans in zip(self._tables, by_group, strict=True):
            if batch is not self._batch:
                batch.place(spans)
            if has_branches:
                copies.set([pair for span in spans for pair in span.copies])
        (self._branching if has_branches else self._forward)()

    @on_every_rank
    def _run_head(self, rows: range, is_short: bool) -> Activations:
        run, logits = self._heads[is_short]
        self._slice.set(rows)
        run()
        return logits

    @on_every_rank
    def _run_move(self, by_group: Sequence[Pairs]) -> None:
        assert self._move
        for table, pairs in zip(self._tables, by_group, strict=True):
            table.copies.set(pairs)
        self._move()

    def _make_decoder(self, *parts: Any) -> Decoder:
        return Decoder(*parts)

    def _make_tables(self, limits: Limits) -> list[Table]:
        backend, tables = self.backend, list[Table]()
        max_spans = min(self.max_num_tokens, limits.max_num_seqs + MAX_BRANCHES)
        for _ in set(self.pool.groups):
            batch = backend.batch(
                self.max_num_tokens, max_spans, limits.blocks_for(limits.max_model_len), self.block_size
            )
            if tables:  # the same rows, in other pages
                batch.tokens, batch.outputs = tables[0].batch.tokens, tables[0].batch.outputs
            tables.append(Table(batch, SlotCopies(*(backend.index(MAX_BRANCHES * self.block_size) for _ in range(2)))))
        return tables

    def _make_evictor(self, compression: Compression) -> Evictor:
        batch, size = self._batch, (len(self.caches), self.caches[0].spec.heads, self.max_positions)
        totals = torch.empty(size, dtype=torch.int64, device=self.backend.device)
        run = self.backend.capture(partial(self._decoder.forward, totals=totals), batch.tokens)

        def weigh(span: Span) -> None:
            batch.load([span])
            run()

        return Evictor(self.pool, compression, totals, weigh, self.max_num_tokens)

    def _record_move(self) -> Callable[[], None]:
        backend, pool, tables, features = self.backend, self.pool, self._tables, self.features

        def move() -> None:
            for cache, group in zip(pool.caches, pool.groups, strict=True):
                backend.copy_slots(cache, *tables[group].copies)
            if features:
                features.copy_slots()

        return backend.capture(move, tables[0].copies.sources)

    def _record_head(self, head: Head) -> tuple[Callable[[], None], Activations]:
        backend, picked, outputs, tp_group = self.backend, self._slice, self._decoder.features, self.tp_group
        own, norm = Workspace(backend, picked, tp_group, torch.float32), self.model.weights.final_norm
        features, logits = (
            own.activations("features", outputs.width),
            own.activations("logits", self.model.shape.vocab_size),
        )
        if head.tokens is not None:  # under their own ids, where they meet the target's noise and penalties
            logits.data.fill_(-torch.inf)

        def run() -> None:
            backend.select(outputs, picked, features)
            if tp_group.size > 1:
                padded = own.all_gather("share", own.linear("share", features, head.weight, norm)).data
                backend.in_torch(lambda rows: logits.data[:rows].copy_(padded[:rows, : logits.width]), picked)
            elif head.tokens is not None:
                backend.place(own.linear("short", features, head.weight, norm), logits, head.tokens)
            else:
                backend.linear(features, head.weight, logits, norm)

        return backend.capture(run, picked), logits
