"""DFlash: it fills a block of masks in one pass. The target's hidden states make the KV of its context."""

from functools import partial

from specserve.config.limits import Limits
from specserve.kv_cache.draft import DraftCacheSpec
from specserve.models.heads.weights import LoadedHead
from specserve.models.layers.attention import KvMixer
from specserve.models.layers.mixer import LayerCache
from specserve.runner.hidden_states import HiddenStateCache
from specserve.runner.model_runner import ForwardPass, ModelRunner
from specserve_kernels.buffers import Activations
from specserve_kernels.persistent_batch import PersistentBatch


def _cache_context(head: LoadedHead, target: HiddenStateCache, forward: ForwardPass) -> None:
    ops, hidden, slots = head.model.backend, forward.stream, forward.batch.groups[0].slots
    ops.step_ops.lay_out(forward.batch)
    ops.select(target.rows, slots, Activations(hidden.data, slots))
    for layer, cache in zip(head.model.decoder.layers, forward.caches, strict=True):
        assert isinstance(layer.mixer, KvMixer) and isinstance(cache, LayerCache)
        layer.mixer.project_and_cache(forward.tokens, hidden, head.feature_norm, cache)


class DFlashRunner(ModelRunner):
    cache_spec = DraftCacheSpec(keeps_last_token=False, keeps_guesses=False)

    def __init__(self, head: LoadedHead, limits: Limits, state: PersistentBatch, target: HiddenStateCache) -> None:
        super().__init__(head.model, limits, state, mask_token=head.config.mask_token)
        self.config = head.config
        self.cache_context = self.backend.capture(partial(_cache_context, head, target, self._pass), self.batch.tokens)
