"""DFlash: it fills a block of masks in one pass. The target's features are the keys and values of its context."""

from collections.abc import Sequence
from functools import partial

from specserve.limits import Limits
from specserve.models.decoder import Decoder
from specserve.models.features import FeatureStore
from specserve.models.heads.weights import LoadedHead
from specserve.models.runner import ModelRunner
from specserve.models.slots import slots_of
from specserve_kernels.batch import Index, Rows, Span
from specserve_kernels.ops import Norm


class _DFlashDecoder(Decoder):
    def cache_context(self, store: FeatureStore, sources: Index, norm: Norm) -> None:
        features = self._all_rows[0]
        self._ops.select(store.rows, sources, Rows(features.data, sources))
        for layer, cache in zip(self._weights.layers, self._caches, strict=True):
            self._project_and_cache(features, norm, layer, cache)


class DFlashRunner(ModelRunner):
    def __init__(self, head: LoadedHead, limits: Limits, store: FeatureStore) -> None:
        super().__init__(head.model, limits)
        assert isinstance(self._decoder, _DFlashDecoder)
        self.config, self._sources = head.config, self.backend.index(self.max_rows)
        step = partial(self._decoder.cache_context, store, self._sources, head.feature_norm)
        self._cache_context = self.backend.capture(step, self._batch.tokens)

    def _make_decoder(self) -> Decoder:
        model = self.model
        return _DFlashDecoder(model.shape, model.weights, self.backend, self._batch, self.caches, self.max_positions)

    def read(self, spans: Sequence[Span]) -> None:
        self._load(spans)
        self._sources.set(slots_of(spans, self.block_size))
        self._cache_context()
