"""EAGLE-3: from the target's hidden state at one position and the token at the next, it guesses the token after."""

from collections.abc import Callable
from functools import partial

from specserve.config.limits import Limits
from specserve.kv_cache.draft import DraftCacheSpec
from specserve.models.heads.weights import LoadedHead
from specserve.runner.head_inputs import join_inputs
from specserve.runner.hidden_states import HiddenStateCache
from specserve.runner.model_runner import ForwardPass, ModelRunner
from specserve_kernels.persistent_batch import PersistentBatch


def _forward(head: LoadedHead, target: HiddenStateCache, forward: ForwardPass) -> None:
    ops, decoder, batch, space = head.model.backend, head.model.decoder, forward.batch, forward.tokens
    stream = forward.stream
    joined, hidden = join_inputs(forward, target, head.embedding_norm, head.feature_norm)
    ops.place(hidden, stream, norm=head.feature_norm if head.config.norm_before_residual else None)
    outputs = decoder.run_layers(space, forward.outputs, forward.caches, stream, joined)
    # Its output stands in for the hidden state that the target has not computed yet.
    ops.place(
        outputs, target.rows, rows=batch.output_slots, norm=decoder.final_norm if head.config.norm_output else None
    )


class Eagle3Runner(ModelRunner):
    cache_spec = DraftCacheSpec(lag=1, keeps_guesses=False)

    def __init__(self, head: LoadedHead, limits: Limits, state: PersistentBatch, target: HiddenStateCache) -> None:
        self._head, self._target = head, target
        super().__init__(head.model, limits, state)

    def _forward_ops(self) -> Callable[[], None]:
        return partial(_forward, self._head, self._target, self._pass)
