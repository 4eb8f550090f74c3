"""Gemma 4's assistant. It guesses a whole tree from the root's position, and attends only to the target's KV."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from specserve.config.limits import Limits
from specserve.models.decoder import Head
from specserve.models.heads.assistant import ClusteredHead
from specserve.models.heads.mtp import LoadedMtp
from specserve.models.layers.gated_delta import LayerState
from specserve.models.layers.mixer import LayerCache
from specserve.models.workspace import Workspace
from specserve.runner.chained_head import ChainedHeadRunner
from specserve.runner.model_runner import ModelRunner
from specserve_kernels.buffers import Activations


class AssistantRunner(ChainedHeadRunner):
    stays_at_root = True

    def __init__(self, assistant: LoadedMtp, kv_sources: Sequence[int], limits: Limits, target: ModelRunner) -> None:
        self._kv_sources = kv_sources
        super().__init__(assistant, limits, target, target.pool)

    def _layer_caches(self) -> list[LayerCache | LayerState]:
        """Its batch lags by one, so that it sees the keys before the root. Its queries are rotated as at the root."""
        config, pool = self.model.model_config, self.pool
        ropes = config.rope_tables(self.max_positions + 1, self.backend.device)
        return [
            LayerCache(replace(pool.caches[source], spec=spec), self.batch.groups[pool.groups[source]], rope[1:])
            for source, spec, rope in zip(self._kv_sources, config.cache_specs(self.model.kv_dtype), ropes, strict=True)
        ]

    def _ops_of_head(self, head: Head) -> tuple[Callable[[], None], Activations]:
        if not isinstance(head, ClusteredHead):
            return super()._ops_of_head(head)
        backend, batch, outputs, norm = self.backend, self.batch, self._slice, self.model.decoder.final_norm
        space, stream = Workspace(backend, outputs, self.model.tp_group, torch.float32), self._pass.output_stream
        logits = space.activations("logits", self.model.model_config.vocab_size)
        routes = backend.routes(outputs, head.weight.count, head.top_k)

        def run() -> None:
            assert head.tokens is not None
            backend.step_ops.next_outputs(batch, outputs)
            hidden = space.select("hidden", stream)
            backend.route(space.linear("centroids", hidden, head.centroids, norm), routes, normalizes=True, scale=1.0)
            scores = space.expert_linear("clusters", hidden, head.weight, routes, norm)
            backend.scatter_pairs(scores, routes, head.tokens, logits, filler=-torch.inf)

        return run, logits
