"""The forward pass of every family, written once against the op interface."""

from collections.abc import Sequence

import torch

from specserve.models.features import HiddenStateCache
from specserve.models.kv_pool import Table
from specserve.models.loaded import LoadedModel
from specserve.models.weights import LayerWeights, MLAWeights
from specserve.models.workspace import Workspace
from specserve_kernels.batch import Activations
from specserve_kernels.ops import KvCache, Norm, Rope


class Decoder:
    def __init__(
        self, model: LoadedModel, caches: Sequence[KvCache], tables: Sequence[Table], max_positions: int
    ) -> None:
        """There is a cache and a table for each layer."""
        self._shape, self._weights, self._ops = shape, weights, ops = model.shape, model.weights, model.backend
        self._caches, self._tables, self._batch = caches, tables, tables[0].batch
        self._ropes = shape.rope_tables(max_positions, ops.device)
        self._all, self._outputs = (
            Workspace(ops, rows, model.tp_group, weights.dtype) for rows in (self._batch.tokens, self._batch.outputs)
        )
        # The residual stream sums every layer's output, so it needs FP32.
        self._stream = self._all.activations("stream", shape.hidden_size, torch.float32)
        self.features = self._outputs.activations("stream", shape.hidden_size, torch.float32)  # the last layer's output

    def forward(
        self, has_branches: bool = False, store: HiddenStateCache | None = None, totals: torch.Tensor | None = None
    ) -> None:
        """With `totals`, as [layers, KV heads, slots], it adds up the attention that each key gets."""
        ops, stream, layers, own = self._ops, self._stream, self._weights.layers, self._all
        first_input = self._begin(stream)
        for number, (layer, cache, (batch, copies)) in enumerate(zip(layers, self._caches, self._tables, strict=True)):
            if store:
                store.tap(number, stream)
            qkv = self._project_and_cache(stream if number else first_input, layer.attention_norm, number)
            if has_branches:  # so each has its ancestors' keys and values in its own blocks when it attends
                ops.copy_slots(cache, *copies)
            if totals is not None:
                ops.weigh_keys(qkv, batch, cache, totals[number])
            attended = own.activations("attended", cache.spec.query_heads(qkv.width) * cache.spec.head_dim)
            ops.attention(qkv, batch, cache, attended)
            if layer is not layers[-1]:
                self._finish_layer(layer, own, stream, attended)
        # Once the last layer's keys and values are cached, a row that needs no logits has nothing left to give.
        ops.select(stream, self._batch.outputs, self.features)
        ops.select(attended, self._batch.outputs, picked := self._outputs.activations("attended", attended.width))
        self._finish_layer(layers[-1], self._outputs, self.features, picked)

    def _begin(self, stream: Activations) -> Activations:
        """Fills the residual stream, and returns what the first layer attends from."""
        self._all.embed(self._weights.embedding, stream, self._shape.embedding_scale)
        return stream

    def _project_and_cache(self, x: Activations, norm: Norm | None, number: int) -> Activations:
        layer, table = self._weights.layers[number], self._ropes[number]
        if isinstance(layer.qkv, MLAWeights):
            qkv, rope = self._latent_qkv(x, norm, layer.qkv), Rope(table, value_norm=layer.qkv.latent_norm)
        else:
            qkv, rope = self._all.linear("qkv", x, layer.qkv, norm), Rope(table, layer.query_norm, layer.key_norm)
        self._ops.rope_and_cache(qkv, rope, self._tables[number].batch, self._caches[number])
        return qkv

    def _latent_qkv(self, x: Activations, norm: Norm | None, weights: MLAWeights) -> Activations:
        own = self._all
        latent = own.linear("latent", x, weights.latent, norm)
        if weights.query_down:
            x, norm = own.linear("low query", x, weights.query_down, norm), weights.query_norm
        queries = own.expert_linear(
            "latent queries", own.linear("queries", x, weights.query, norm), weights.into_latent
        )
        qkv = own.activations("qkv", queries.width + latent.width)
        self._ops.place(queries, qkv)
        self._ops.place(latent, qkv, weights.latent_columns)
        return qkv

    def _finish_layer(self, layer: LayerWeights, own: Workspace, stream: Activations, attended: Activations) -> None:
        if isinstance(layer.qkv, MLAWeights):
            attended = own.expert_linear("values", attended, layer.qkv.out_of_latent)
        own.add_linear(own.all_gather("attended", attended), layer.output, stream, layer.attention_output_norm)

        mlp, mixture, experts, norm = layer.mlp, layer.mixture, self._shape.experts, layer.mlp_norm
        if mlp:  # before the experts add to the stream
            activated = own.all_gather(
                "activated", own.linear("activated", stream, mlp.gate_up, norm, gelu=self._shape.gelu)
            )
        if mixture and experts:
            routes, logits = own.routes(experts), own.linear("router", stream, mixture.router, norm, torch.float32)
            self._ops.route(logits, routes, experts.normalizes, experts.scale)
            pairs = own.all_gather(
                "pairs", own.expert_linear("pairs", stream, mixture.gate_up, routes, norm), experts.top_k
            )
            own.add_moe(own.expert_linear("results", pairs, mixture.down, routes), routes, stream)
        if mlp:
            own.add_linear(activated, mlp.down, stream, layer.mlp_output_norm)
