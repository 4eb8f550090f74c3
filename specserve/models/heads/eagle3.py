"""EAGLE-3: from the target's feature at one position and the token at the next, it guesses the token after."""

from collections.abc import Sequence
from typing import Any

from specserve.config.limits import Limits
from specserve.models.decoder import Decoder
from specserve.models.features import HiddenStateCache
from specserve.models.heads.weights import LoadedHead
from specserve.models.runner import ModelRunner
from specserve.models.slots import slots_of
from specserve_kernels.batch import Activations, Index, Span


class _Eagle3Decoder(Decoder):
    def __init__(self, head: LoadedHead, store: HiddenStateCache, sources: Index, *parts: Any) -> None:
        super().__init__(*parts)
        self._head, self._store, self._sources = head, store, sources
        ops, tokens, hidden = self._ops, self._batch.tokens, head.model.shape.hidden_size
        self._embedded, self._feature = ops.activations(tokens, hidden), ops.activations(tokens, hidden)
        self._joined = ops.activations(tokens, 2 * hidden, head.model.weights.dtype)
        self._spare = ops.index(len(tokens.values))
        self._spare.set(range(store.first_spare, store.first_spare + len(tokens.values)))

    def forward(self, has_branches: bool = False, store: HiddenStateCache | None = None, totals: Any = None) -> None:
        super().forward(has_branches)
        # Its output stands in for the feature that the target has not computed yet.
        norm = self._weights.final_norm if self._head.config.norm_output else None
        self._ops.place(self.features, self._store.rows, rows=self._spare, norm=norm)

    def _begin(self, stream: Activations) -> Activations:
        ops, head = self._ops, self._head
        ops.embed(self._weights.embedding, self._batch.tokens, self._embedded)
        ops.select(self._store.rows, self._sources, Activations(self._feature.data, self._sources))
        ops.place(self._embedded, self._joined, norm=head.embedding_norm)
        ops.place(self._feature, self._joined, stream.width, norm=head.feature_norm)
        ops.place(self._feature, stream, norm=head.feature_norm if head.config.norm_before_residual else None)
        return self._joined


class Eagle3Runner(ModelRunner):
    lag = 1
    keeps_guesses = False

    def __init__(self, head: LoadedHead, limits: Limits, store: HiddenStateCache) -> None:
        self._head, self._store = head, store
        self._sources = head.model.backend.index(limits.max_num_batched_tokens)  # each row's feature in the store
        super().__init__(head.model, limits)

    def _make_decoder(self, *parts: Any) -> Decoder:
        return _Eagle3Decoder(self._head, self._store, self._sources, *parts)

    def forward(self, spans: Sequence[Span]) -> None:
        self._sources.set(slots_of(spans, self.block_size))
        super().forward(spans)

    def go_on(self, spans: Sequence[Span], parents: Sequence[int]) -> None:
        self._sources.set([self._store.first_spare + parent for parent in parents])
        super().forward(spans)
