"""The forward pass of the Llama family, written once against the op interface."""

import torch

from specserve.models.architecture import Architecture
from specserve.models.features import FeatureStore
from specserve.models.slots import SlotCopies
from specserve.models.weights import DecoderWeights, LayerWeights
from specserve_kernels.batch import Batch, Rows
from specserve_kernels.ops import Backend, KvCache, Norm, Rope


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

    def forward(self, copies: SlotCopies | None = None, store: FeatureStore | None = None) -> None:
        """With `copies`, each branch of a tree has its ancestors' keys and values in its own blocks when it attends."""
        ops, batch, layers = self._ops, self._batch, self._weights.layers
        stream, attended, activated = self._all_rows
        first_input = self._begin(stream)
        for number, (layer, cache) in enumerate(zip(layers, self._caches, strict=True)):
            if store:
                store.tap(number, stream)
            self._project_and_cache(stream if number else first_input, layer.attention_norm, layer, cache)
            if copies:
                ops.copy_slots(cache, *copies)
            ops.attention(self._qkv, batch, cache, attended)
            if layer is not layers[-1]:
                self._finish_layer(layer, stream, attended, activated)
        # Once the last layer's keys and values are cached, a row that needs no logits has nothing left to give.
        ops.select(stream, batch.outputs, self._output_rows[0])
        ops.select(attended, batch.outputs, self._output_rows[1])
        self._finish_layer(layers[-1], *self._output_rows)

    def _begin(self, stream: Rows) -> Rows:
        """Fills the residual stream, and returns what the first layer attends from."""
        self._ops.embed(self._weights.embedding, self._batch.tokens, stream)
        return stream

    def _project_and_cache(self, x: Rows, norm: Norm | None, layer: LayerWeights, cache: KvCache) -> None:
        self._ops.linear(x, layer.qkv, self._qkv, norm=norm)
        self._ops.rope_and_cache(
            self._qkv, Rope(self._rope_table, layer.query_norm, layer.key_norm), self._batch, cache
        )

    def _finish_layer(self, layer: LayerWeights, stream: Rows, attended: Rows, activated: Rows) -> None:
        self._ops.linear(attended, layer.output, stream, accumulate=True)
        self._ops.linear(stream, layer.gate_up, activated, norm=layer.mlp_norm)
        self._ops.linear(activated, layer.down, stream, accumulate=True)
