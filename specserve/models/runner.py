"""A loaded model with its KV pool and its recorded steps."""

from collections.abc import Iterator, Sequence

import torch

from specserve.limits import Limits
from specserve.models.architecture import Architecture
from specserve.models.decoder import Decoder
from specserve.models.weights import DecoderWeights
from specserve_kernels.batch import Rows, Span
from specserve_kernels.ops import Backend


def activation_bytes(shape: Architecture, max_rows: int, logit_rows: int) -> int:
    """An upper bound on a runner's buffers and the kernels' copy of the widest of them."""
    row = 2 * shape.hidden_size + 3 * shape.mlp_size + (3 * shape.heads + 2 * shape.kv_heads) * shape.head_dim
    return 4 * (max_rows * row + logit_rows * (shape.vocab_size + shape.hidden_size))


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

        self._logit_rows = min(backend.logit_rows, self.max_rows)
        self._slice = picked = backend.index(self._logit_rows)
        self._logits = logits = backend.rows(picked, shape.vocab_size)
        features = backend.rows(self._slice, shape.hidden_size)

        def head() -> None:  # without `self`: a cycle would keep a dropped runner's memory
            backend.select(decoder.features, picked, features)
            decoder.head(features, logits)

        self._forward = backend.capture(decoder.forward, self._batch.tokens)
        self._head = backend.capture(head, self._slice)

    def forward(self, spans: Sequence[Span]) -> None:
        assert all(span.start + len(span.tokens) <= self.max_positions for span in spans)
        self._batch.load(spans)
        self._forward()

    def logits(self) -> Iterator[tuple[range, Rows]]:
        """The last forward's output rows in slices: their numbers, and logits that last until the next slice."""
        outputs = range(len(self._batch.outputs))
        for first in outputs[:: self._logit_rows]:
            rows = outputs[first : first + self._logit_rows]
            self._slice.set(rows)
            self._head()
            yield rows, self._logits
