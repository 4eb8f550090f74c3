"""DFlash: it fills a block of masks in one pass. The target's features are the keys and values of its context."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from specserve.config.limits import Limits
from specserve.models.decoder import Decoder
from specserve.models.features import HiddenStateCache
from specserve.models.heads.weights import LoadedHead
from specserve.models.runner import ModelRunner
from specserve.models.slots import slots_of
from specserve_kernels.batch import Activations, Index, Span
from specserve_kernels.ops import Norm


class _DFlashDecoder(Decoder):
    def cache_context(self, store: HiddenStateCache, sources: Index, norm: Norm) -> None:
        features = self._stream
        self._ops.select(store.rows, sources, Activations(features.data, sources))
        for number in range(len(self._caches)):
            self._project_and_cache(features, norm, number)


class DFlashRunner(ModelRunner):
    def __init__(self, head: LoadedHead, limits: Limits, store: HiddenStateCache) -> None:
        super().__init__(head.model, limits)
        assert isinstance(self._decoder, _DFlashDecoder)
        self.config, self._sources = head.config, self.backend.index(self.max_num_tokens)
        step = partial(self._decoder.cache_context, store, self._sources, head.feature_norm)
        self._cache_context = self.backend.capture(step, self._batch.tokens)

    def _make_decoder(self, *parts: Any) -> Decoder:
        return _DFlashDecoder(*parts)

    def read(self, spans: Sequence[Span]) -> None:
        self._batch.load(spans)
        self._sources.set(slots_of(spans, self.block_size))
        self._cache_context()
