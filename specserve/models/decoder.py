"""The forward pass of the Llama family, written once against the op interface."""

import torch

from specserve.models.architecture import Architecture
from specserve.models.weights import DecoderWeights, LayerWeights
from specserve_kernels.batch import Batch, Rows
from specserve_kernels.ops import Backend, KvCache, Rope


class Decoder:
    def __init__(
        self,
        shape: Architecture,
        weights: DecoderWeights,
        backend: Backend,
        batch: Batch,
        caches: list[KvCache],
        max_positions: int,
    ) -> None:
        self._weights, self._ops, self._batch, self._caches = weights, backend, batch, caches
        self._rope_table = shape.rope.table(max_positions).to(backend.device)
        self._qkv = backend.rows(batch.tokens, (shape.heads + 2 * shape.kv_heads) * shape.head_dim, weights.dtype)
        # The residual stream sums every layer's output, so it alone needs FP32.
        kinds = list(zip(shape.input_widths, (torch.float32, weights.dtype, weights.dtype), strict=True))
        self._all_rows = [backend.rows(batch.tokens, *kind) for kind in kinds]
        self._output_rows = [backend.rows(batch.outputs, *kind) for kind in kinds]

    @property
    def features(self) -> Rows:
        """After `forward`, the last layer's output for each of the batch's output rows."""
        return self._output_rows[0]

    def forward(self) -> None:
        ops, batch, layers = self._ops, self._batch, self._weights.layers
        stream, attended, activated = self._all_rows
        ops.embed(self._weights.embedding, batch.tokens, stream)
        for layer, cache in zip(layers, self._caches, strict=True):
            ops.linear(stream, layer.qkv, self._qkv, norm=layer.attention_norm)
            ops.rope_and_cache(self._qkv, Rope(self._rope_table, layer.query_norm, layer.key_norm), batch, cache)
            ops.attention(self._qkv, batch, cache, attended)
            if layer is not layers[-1]:
                self._finish_layer(layer, stream, attended, activated)
        # Once the last layer's keys and values are cached, a row that needs no logits has nothing left to give.
        ops.select(stream, batch.outputs, self._output_rows[0])
        ops.select(attended, batch.outputs, self._output_rows[1])
        self._finish_layer(layers[-1], *self._output_rows)

    def _finish_layer(self, layer: LayerWeights, stream: Rows, attended: Rows, activated: Rows) -> None:
        self._ops.linear(attended, layer.output, stream, accumulate=True)
        self._ops.linear(stream, layer.gate_up, activated, norm=layer.mlp_norm)
        self._ops.linear(activated, layer.down, stream, accumulate=True)

    def head(self, features: Rows, logits: Rows) -> None:
        self._ops.linear(features, self._weights.head, logits, norm=self._weights.final_norm)
