"""DFlash: it fills a block of masks in one pass. The target's hidden states make the KV of its context."""

from functools import partial

from specserve.config.limits import Limits
from specserve.kv_cache.draft import DraftCacheSpec
from specserve.models.heads.weights import DFlashHead
from specserve.runner.hidden_states import HiddenStateCache
from specserve.runner.model_runner import ForwardPass, ModelRunner
from specserve_kernels.buffers import Activations


def _cache_context(head: DFlashHead, target: HiddenStateCache, forward: ForwardPass) -> None:
    ops, hidden, slots = head.model.backend, forward.stream, forward.batch.groups[0].slots
    ops.step_ops.lay_out(forward.batch)
    ops.select(target.rows, slots, Activations(hidden.data, slots))
    head.cache_context(forward.tokens, forward.caches, hidden)


class DFlashRunner(ModelRunner):
    cache_spec = DraftCacheSpec(keeps_last_token=False, keeps_guesses=False)

    def __init__(self, head: DFlashHead, limits: Limits, target: ModelRunner) -> None:
        assert target.hidden_states
        super().__init__(head.model, limits, target.state, mask_token=head.config.mask_token)
        self.config = head.config
        cache_context = partial(_cache_context, head, target.hidden_states, self._pass)
        self.cache_context = self.backend.capture(cache_context, self.batch.tokens)
