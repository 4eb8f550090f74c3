"""Times the steps of a few layers, and estimates from them those of the whole model, beside the machine's limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from specserve.config.limits import Limits
from specserve.doctor.peaks import Peaks, least_seconds
from specserve.kernel_checks.suites import ModelShapes
from specserve.kernel_checks.weights import WeightFormat
from specserve.models import layer_shape as parts
from specserve.models.config import ModelConfig
from specserve.models.loaded import LoadedModel
from specserve.runner.model_runner import batch_capacity
from specserve.runner.target_runner import TargetRunner
from specserve_kernels.batch import Span
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.sampling import SamplingRule

CONTEXT, PREFILL_TOKENS = 512, 1024
CPU_REQUESTS, GPU_REQUESTS = (1, 4, 16), (1, 16, 64)
_TIMINGS = 5
_MOST_SECONDS = 1.0  # of a pass that is timed more than once


@dataclass(frozen=True)
class StepTime:
    kind: str  # "decode" or "prefill"
    tokens: int
    context: int
    seconds: float
    memory_seconds: float  # that its reads take at the measured bandwidth
    arithmetic_seconds: float  # that its multiplications take at the measured peak


class _Cost(NamedTuple):
    memory: float
    arithmetic: float


class StepTimer:
    def __init__(self, model: LoadedModel, shapes: ModelShapes, limits: Limits, peaks: Peaks) -> None:
        self._model, self._shapes, self._peaks, self._backend = model, shapes, peaks, model.backend
        positions = min(shapes.config.rope.max_positions, limits.max_model_len)
        self._context, self._prefill = min(CONTEXT, positions - 1), min(PREFILL_TOKENS, positions - 1)
        self._chunk, most_requests = limits.max_num_batched_tokens, limits.max_num_seqs
        usual = GPU_REQUESTS if model.backend.is_async else CPU_REQUESTS
        self._requests = sorted({min(count, most_requests) for count in usual})
        self._blocks_each = limits.blocks_for(self._context + 1)
        num_blocks = max(self._requests[-1] * self._blocks_each, limits.blocks_for(self._prefill))
        self._limits = replace(limits, num_blocks=num_blocks, num_states=self._requests[-1])
        self._runner = TargetRunner(model, self._limits, batch_capacity(self._limits, shapes.config.vocab_size))
        for cache in self._runner.model_runner.pool.caches:
            cache.data.view(torch.uint8).zero_()  # on a CPU, pages that were never written are all one page
        if states := self._runner.model_runner.pool.states:
            states.data.zero_()

    def measure(self) -> list[StepTime]:
        steps, head_seconds = [], []
        for count in self._requests:
            self._admit(count, self._context + 1, self._blocks_each)
            spans = [Span(row, self._context, 1, 1) for row in range(count)]
            seconds = self._whole_model_seconds([spans])
            head_seconds.append(self._head_seconds())
            steps.append(self._step("decode", [spans], seconds + head_seconds[-1], count))

        self._admit(1, self._prefill, self._limits.blocks_for(self._prefill))
        # As if every token needed logits, so that the last layer does as much as the others.
        counts = {start: min(self._chunk, self._prefill - start) for start in range(0, self._prefill, self._chunk)}
        passes = [[Span(0, start, count, count)] for start, count in counts.items()]
        return [*steps, self._step("prefill", passes, self._whole_model_seconds(passes) + head_seconds[0], 1)]

    def _admit(self, count: int, length: int, blocks_each: int) -> None:
        state = self._runner.state
        for row in range(count):
            tokens = [(row + place) % state.capacity.vocab for place in range(length)]
            state.add_request(row, tokens, 0, SamplingRule())
            state.set_state_slot(row, row)
            state.set_block_table(0, row, range(row * blocks_each, (row + 1) * blocks_each))
        state.flush()

    def _whole_model_seconds(self, passes: Sequence[Sequence[Span]]) -> float:
        """The other layers are taken to run as near to their limit as those that are here."""
        runner, seconds = self._runner.model_runner, 0.0
        for spans in passes:
            runner.batch.load(spans)
            first = least_seconds(self._backend, runner.forward, 1)
            seconds += first if first > _MOST_SECONDS else least_seconds(self._backend, runner.forward, _TIMINGS)
        whole, held = (self._layers_cost(config, passes) for config in (self._shapes.config, self._model.model_config))
        return seconds * max(whole) / max(held)

    def _head_seconds(self) -> float:
        """Of the logits and the sampler, after the last pass."""
        next_output = self._runner.model_runner.batch.header.column("next_output")

        def run() -> None:
            next_output.zero_()
            self._runner.sample(None, wants_logprobs=False)

        return least_seconds(self._backend, run, _TIMINGS)

    def _step(self, kind: str, passes: Sequence[Sequence[Span]], seconds: float, num_logits: int) -> StepTime:
        layers, head = self._layers_cost(self._shapes.config, passes), self._model.decoder.head.weight
        operations = 2 * num_logits * head.inputs * head.outputs
        return StepTime(
            kind=kind,
            tokens=sum(span.num_tokens for spans in passes for span in spans),
            context=passes[0][0].start,
            seconds=seconds,
            memory_seconds=layers.memory + head.nbytes / self._peaks.bytes_per_second,
            arithmetic_seconds=layers.arithmetic + operations / self._peak(self._shapes.plain_format),
        )

    def _layers_cost(self, config: ModelConfig, passes: Sequence[Sequence[Span]]) -> _Cost:
        decoder, dtype = self._model.decoder, self._shapes.precision.dtype
        tables = decoder.embedding.nbytes + (
            decoder.per_layer_embedding.table.nbytes if decoder.per_layer_embedding else 0
        )
        bytes_each = (decoder.nbytes - tables) / self._model.model_config.layer_parameters
        weights_peak = self._peak(self._shapes.format_of(f"model.layers.0.{parts.OUTPUT}"))
        attention_peak = self._peak(WeightFormat(torch.float32 if isinstance(self._backend, CpuBackend) else dtype))
        size, arithmetic = 0.0, 0.0
        for layer in config.layers:
            parameters, moe = sum(matrix.inputs * matrix.outputs for matrix in layer.matrices.values()), layer.experts
            routed = 3 * moe.count * moe.size * config.hidden_size if moe else 0
            idle = 1 - moe.top_k / moe.count if moe else 0  # the chance that a token leaves an expert out
            for spans in passes:
                tokens = sum(span.num_tokens for span in spans)
                size += bytes_each * (parameters - routed * idle**tokens)
                arithmetic += 2 * tokens * (parameters - routed * idle) / weights_peak
        for mixer in config.attention_layers.values():
            spec = mixer.cache_spec(self._shapes.kv_dtype, 1)
            window = spec.window or config.rope.max_positions
            for span in (span for spans in passes for span in spans):
                end = span.start + span.num_tokens
                pairs = sum(min(seen, window) for seen in range(span.start + 1, end + 1))
                size += min(end, window + span.num_tokens - 1) * spec.attended_width * spec.dtype.itemsize
                arithmetic += 2 * pairs * mixer.heads * (spec.query_dim + spec.head_dim) / attention_peak
        for state in (mixer.spec for mixer in config.recurrent_layers.values()):
            entries = state.key_dim * state.output_width  # in FP32; a token multiplies each by its key and its query
            size += 4 * entries * sum(map(len, passes))
            arithmetic += 4 * entries * sum(span.num_tokens for spans in passes for span in spans) / attention_peak
        return _Cost(size / self._peaks.bytes_per_second, arithmetic)

    def _peak(self, form: WeightFormat) -> float:
        return self._peaks.for_weights(form, self._backend)
