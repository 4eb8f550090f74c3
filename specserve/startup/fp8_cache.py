"""Chooses the scales of an FP8 KV cache, and measures what the cache costs this model in accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from specserve.config.limits import Limits
from specserve.models.loaded import LoadedModel
from specserve.runner.model_runner import ModelRunner, batch_capacity
from specserve_kernels.persistent_batch import PersistentBatch

PROBE_TOKENS = 96
# A short text does not show the largest key. In a floating-point type the room to spare costs no precision.
_HEADROOM = 4
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class Fp8Cache:
    """The result is a function of the weights and the text alone, so it cannot make a reply depend on a limit."""

    model: LoadedModel
    text: Sequence[int]

    def calibrate(self) -> tuple[list[torch.Tensor], float]:
        """Each layer's scales, the checkpoint's where it has them, and the mean KL from an FP32 cache."""
        model, dtype = self.model, self.model.kv_dtype
        exact, expected = self._run(torch.float32, None)
        peaks = [model.backend.kv_peaks(cache) for cache in exact.pool.caches]
        scales = [(_HEADROOM * own.clamp(min=1e-6) / torch.finfo(dtype).max).log2().ceil().exp2() for own in peaks]
        for index, number in enumerate(model.model_config.attention_layers):
            layer = model.decoder.layers[number]
            if layer.mixer.kv_scales is not None and dtype == torch.float8_e4m3fn:
                scales[index] = layer.mixer.kv_scales
        _, actual = self._run(dtype, scales)
        return scales, float((expected.exp() * (expected - actual)).sum(dim=1).mean())

    def _run(self, dtype: torch.dtype, scales: list[torch.Tensor] | None) -> tuple[ModelRunner, torch.Tensor]:
        tokens = self.text[: min(PROBE_TOKENS, self.model.model_config.rope.max_positions)]
        limits = Limits(len(tokens), 1, len(tokens), _BLOCK_SIZE, -(-len(tokens) // _BLOCK_SIZE))
        state = PersistentBatch(self.model.backend, batch_capacity(limits, self.model.model_config.vocab_size))
        runner = ModelRunner(replace(self.model, kv_dtype=dtype, kv_scales=scales, windows=None), limits, state)
        runner.load_tokens(tokens, 0, [range(limits.num_blocks)], len(tokens))
        runner.forward()
        return runner, torch.cat([logits.live.log_softmax(dim=1).cpu() for logits in runner.logits()])
