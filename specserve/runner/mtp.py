"""Multi-token prediction: from the target's final hidden state and the token that followed, it guesses the next."""

from collections.abc import Callable
from functools import partial

from specserve.config.limits import Limits
from specserve.kv_cache.draft import DraftCacheSpec
from specserve.models.heads.mtp import LoadedMtp
from specserve.runner.head_inputs import join_inputs
from specserve.runner.hidden_states import HiddenStateCache
from specserve.runner.kv_pool import KvPool
from specserve.runner.model_runner import ForwardPass, ModelRunner


def _forward(mtp: LoadedMtp, target: HiddenStateCache, forward: ForwardPass) -> None:
    ops, decoder, batch, space = mtp.model.backend, mtp.model.decoder, forward.batch, forward.tokens
    joined, _ = join_inputs(
        forward, target, mtp.embedding_norm, mtp.hidden_norm, mtp.model.model_config.embedding_scale
    )
    ops.linear(joined, mtp.input_projection, forward.stream)
    outputs = decoder.run_layers(space, forward.outputs, forward.caches, forward.stream)
    # Its output stands in for the hidden state that the target has not computed yet.
    if mtp.output_projection:
        projected = forward.outputs.linear("projected", outputs, mtp.output_projection, decoder.final_norm)
        ops.place(projected, target.rows, rows=batch.output_slots)
    else:
        ops.place(outputs, target.rows, rows=batch.output_slots, norm=decoder.final_norm)


class MtpRunner(ModelRunner):
    cache_spec = DraftCacheSpec(lag=1, keeps_guesses=False)

    def __init__(self, mtp: LoadedMtp, limits: Limits, target: ModelRunner, pool: KvPool | None = None) -> None:
        assert target.hidden_states
        self._mtp, self._hidden_states = mtp, target.hidden_states
        super().__init__(mtp.model, limits, target.state, pool=pool)

    def _forward_ops(self) -> Callable[[], None]:
        return partial(_forward, self._mtp, self._hidden_states, self._pass)
