"""A loaded model with its KV pool and its recorded steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from specserve.limits import MAX_BRANCHES, Limits
from specserve.models.architecture import Architecture
from specserve.models.decoder import Decoder
from specserve.models.features import FeatureStore, Fusion
from specserve.models.slots import SlotCopies
from specserve.models.weights import DecoderWeights, Head
from specserve_kernels.batch import Rows, Span
from specserve_kernels.ops import Backend, KvCache

DRAFTER_LOGIT_ROWS = 64


def activation_bytes(shape: Architecture, max_rows: int, logit_rows: int) -> int:
    """An upper bound on a runner's buffers and the kernels' copy of the widest of them."""
    row = 2 * shape.hidden_size + 3 * shape.mlp_size + (3 * shape.heads + 2 * shape.kv_heads) * shape.head_dim
    return 4 * (max_rows * row + logit_rows * (shape.vocab_size + shape.hidden_size))


@dataclass(frozen=True)
class LoadedModel:
    shape: Architecture
    weights: DecoderWeights
    backend: Backend
    kv_dtype: torch.dtype
    kv_scales: torch.Tensor | None = None  # [layers, 2, KV heads], for an FP8 cache
    is_drafter: bool = False

    def make_caches(self, limits: Limits) -> list[KvCache]:
        specs = self.shape.cache_specs(self.kv_dtype)
        caches = [self.backend.kv_cache(spec, limits.num_blocks, limits.block_size) for spec in specs]
        if self.kv_scales is not None:
            for cache, scales in zip(caches, self.kv_scales, strict=True):
                cache.scales.copy_(scales)
        return caches


class ModelRunner:
    # Recorded steps never refer to the runner: a cycle would keep a dropped one's memory.

    lag = 0  # how many positions before a token its keys and values lie
    keeps_guesses = True  # whether the keys and values of a guess that was right are those of the token

    def __init__(
        self, model: LoadedModel, limits: Limits, fusion: Fusion | None = None, caches: list[KvCache] | None = None
    ) -> None:
        """With `fusion` it keeps its features for a draft head. With `caches` it works in those of another model."""
        self.model, self.backend = model, model.backend
        backend, weights = model.backend, model.weights
        self.weight_bytes = weights.nbytes
        self.max_rows, self.block_size = limits.max_num_batched_tokens, limits.block_size
        self.max_positions = min(limits.max_model_len, model.shape.rope.max_positions)
        max_spans = min(self.max_rows, limits.max_num_seqs + MAX_BRANCHES)
        self._batch = backend.batch(self.max_rows, max_spans, limits.blocks_for(limits.max_model_len), self.block_size)
        self._copies = SlotCopies(*(backend.index(MAX_BRANCHES * self.block_size) for _ in range(2)))
        self.caches = caches or model.make_caches(limits)
        self.features = FeatureStore(fusion, backend, limits, self._batch.tokens, self._copies) if fusion else None
        self._decoder = decoder = self._make_decoder()
        self._forward = backend.capture(partial(decoder.forward, None, self.features), self._batch.tokens)
        self._branching = backend.capture(partial(decoder.forward, self._copies, self.features), self._batch.tokens)
        self._move = None if model.is_drafter else self._record_move()

        self._logit_rows = min(DRAFTER_LOGIT_ROWS if model.is_drafter else backend.logit_rows, self.max_rows)
        self._slice = backend.index(self._logit_rows)
        self._heads = [self._record_head(head) for head in (weights.head, weights.short_head) if head]

    def forward(self, spans: Sequence[Span]) -> None:
        self._load(spans)
        if self.features:
            self.features.load(spans)
        if copies := [pair for span in spans for pair in span.copies]:
            self._copies.set(copies)
        (self._branching if copies else self._forward)()

    def read(self, spans: Sequence[Span]) -> None:
        """Caches committed tokens, for no logits."""
        self.forward(spans)

    def go_on(self, spans: Sequence[Span], parents: Sequence[int]) -> None:
        """Runs spans of one guess each. `parents` are the output rows of the last step that made the guesses."""
        self.forward(spans)

    def logits(self, is_short: bool = False) -> Iterator[tuple[range, Rows]]:
        """The last forward's output rows in slices: their numbers, and logits that last until the next slice."""
        outputs, (run, logits) = range(len(self._batch.outputs)), self._heads[is_short]
        for first in outputs[:: self._logit_rows]:
            rows = outputs[first : first + self._logit_rows]
            self._slice.set(rows)
            run()
            yield rows, logits

    def move(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copies all that is kept for a token, from each slot to another."""
        assert self._move
        for first in range(0, len(pairs), capacity := len(self._copies.sources.values)):
            self._copies.set(pairs[first : first + capacity])
            self._move()

    def _load(self, spans: Sequence[Span]) -> None:
        assert all(span.start + len(span.tokens) <= self.max_positions for span in spans)
        self._batch.load(spans)

    def _make_decoder(self) -> Decoder:
        return Decoder(self.model.shape, self.model.weights, self.backend, self._batch, self.caches, self.max_positions)

    def _record_move(self) -> Callable[[], None]:
        backend, caches, copies, features = self.backend, self.caches, self._copies, self.features

        def move() -> None:
            for cache in caches:
                backend.copy_slots(cache, *copies)
            if features:
                features.copy_slots()

        return backend.capture(move, copies.sources)

    def _record_head(self, head: Head) -> tuple[Callable[[], None], Rows]:
        backend, picked, outputs = self.backend, self._slice, self._decoder.features
        features, norm = backend.rows(picked, outputs.width), self.model.weights.final_norm
        own = logits = backend.rows(picked, head.weight.outputs)
        if head.tokens is not None:  # under their own ids, where they meet the target's noise and penalties
            logits = backend.rows(picked, self.model.shape.vocab_size)
            logits.data.fill_(-torch.inf)

        def run() -> None:
            backend.select(outputs, picked, features)
            backend.linear(features, head.weight, own, norm=norm)
            if head.tokens is not None:
                backend.place(own, logits, head.tokens)

        return backend.capture(run, picked), logits
