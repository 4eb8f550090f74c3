"""Runs an EAGLE-3 head or an MTP layer: from a hidden state and the token that followed, it guesses the next."""

from collections.abc import Callable
from functools import partial

import torch

from specserve.config.limits import Limits
from specserve.kv_cache.draft import DraftCacheSpec
from specserve.models.heads.chained import ChainedHead
from specserve.runner.hidden_states import HiddenStateCache
from specserve.runner.kv_pool import KvPool
from specserve.runner.model_runner import ForwardPass, ModelRunner
from specserve_kernels.buffers import Activations


def _forward(head: ChainedHead, target: HiddenStateCache, forward: ForwardPass) -> None:
    ops, batch = head.model.backend, forward.batch
    hidden = forward.tokens.activations("hidden", target.rows.width, torch.float32)
    ops.step_ops.lay_out(batch)
    ops.select(target.rows, batch.input_slots, Activations(hidden.data, batch.input_slots))
    stream = head.run(forward.tokens, forward.outputs, forward.caches, hidden)
    next_hidden, norm = head.next_hidden(forward.outputs, stream)
    ops.place(next_hidden, target.rows, rows=batch.output_slots, norm=norm)


class ChainedHeadRunner(ModelRunner):
    cache_spec = DraftCacheSpec(lag=1, keeps_guesses=False)

    def __init__(self, head: ChainedHead, limits: Limits, target: ModelRunner, pool: KvPool | None = None) -> None:
        assert target.hidden_states
        self._head, self._hidden_states = head, target.hidden_states
        super().__init__(head.model, limits, target.state, pool=pool)

    def _forward_ops(self) -> Callable[[], None]:
        return partial(_forward, self._head, self._hidden_states, self._pass)
