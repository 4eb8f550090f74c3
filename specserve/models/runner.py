"""A loaded model with its KV pool and its recorded steps."""

from collections.abc import Iterator, Sequence

import torch

from specserve.limits import Limits
from specserve.models.architecture import Architecture
from specserve.models.decoder import Decoder
from specserve.models.weights import DecoderWeights
from specserve_kernels.batch import Rows, Span
from specserve_kernels.ops import Backend

# Logits exist for this many rows at a time, so scoring a long prompt takes no more memory than decoding.
LOGIT_ROWS = 96


def activation_bytes(shape: Architecture, max_rows: int) -> int:
    """An upper bound on a runner's buffers and the kernels' copy of the widest of them."""
    row = 2 * shape.hidden_size + 3 * shape.mlp_size + (3 * shape.heads + 2 * shape.kv_heads) * shape.head_dim
    return 4 * (max_rows * row + LOGIT_ROWS * (shape.vocab_size + shape.hidden_size))


class ModelRunner:
    def __init__(
        self,
        shape: Architecture,
        weights: DecoderWeights,
        backend: Backend,
        limits: Limits,
        kv_dtype: torch.dtype,
        kv_scales: torch.Tensor | None = None,
    ) -> None:
        """`kv_scales` is [layers, 2, KV heads], for an FP8 cache."""
        self.backend = backend
        self.weight_bytes = weights.nbytes
        self.max_rows = limits.max_num_batched_tokens
        self.max_positions = min(limits.max_model_len, shape.rope.max_positions)
        self.block_size = limits.block_size
        max_blocks = limits.blocks_for(limits.max_model_len)
        self._batch = backend.batch(self.max_rows, limits.max_num_seqs, max_blocks, limits.block_size)
        self.caches = [
            backend.kv_cache(spec, limits.num_blocks, limits.block_size) for spec in shape.cache_specs(kv_dtype)
        ]
        if kv_scales is not None:
            for cache, scales in zip(self.caches, kv_scales, strict=True):
                cache.scales.copy_(scales)
        decoder = Decoder(shape, weights, backend, self._batch, self.caches, self.max_positions)

        self._slice = backend.index(LOGIT_ROWS)
        self._logits = backend.rows(self._slice, shape.vocab_size)
        features = backend.rows(self._slice, shape.hidden_size)

        def head() -> None:
            backend.select(decoder.features, self._slice, features)
            decoder.head(features, self._logits)

        self._forward = backend.capture(decoder.forward)
        self._head = backend.capture(head)

    def forward(self, spans: Sequence[Span]) -> None:
        assert all(span.start + len(span.tokens) <= self.max_positions for span in spans)
        self._batch.load(spans)
        self._forward()

    def logits(self) -> Iterator[tuple[range, Rows]]:
        """The last forward's output rows in slices: their numbers, and logits that last until the next slice."""
        outputs = range(len(self._batch.outputs))
        for first in outputs[::LOGIT_ROWS]:
            rows = outputs[first : first + LOGIT_ROWS]
            self._slice.set(rows)
            self._head()
            yield rows, self._logits
