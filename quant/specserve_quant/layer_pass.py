"""Quantizes one layer, matrix after matrix, while it carries the activations of two models through it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import torch

from specserve_kernels.quantized import QuantizedMatrix
from specserve_quant.layer import Layer
from specserve_quant.layer_shape import ATTENTION_NORM, DOWN, GATE, KEY, MLP_NORM, OUTPUT, QUERY, UP, VALUE
from specserve_quant.methods.hessian import Hessian
from specserve_quant.methods.solver import Method, Solver, aim_at_original, fitting_damping
from specserve_quant.scheme import Scheme, round_to_nearest

# Activations rest in host memory, and visit the device a batch at a time.
Batches = list[torch.Tensor]


@dataclass
class Streams:
    """The residual stream between two layers. The last batch is the held-out text, and the others calibrate."""

    quantized: Batches
    original: Batches  # of the held-out batch alone, unless the method corrects drift


@dataclass
class LayerResult:
    plain: dict[str, torch.Tensor]  # by the tensor's name within the layer, in its stored type
    matrices: dict[str, QuantizedMatrix] = field(default_factory=dict)
    kv_peaks: tuple[float, float] = (0.0, 0.0)
    raised_damping: float | None = None  # the most that a singular Hessian needed
    error: float = 0.0  # of the layer's output on the held-out text, relative to the original's


class LayerPass:
    """The layer keeps running on unscaled inputs; scales are folded only into the tensors that are stored."""

    def __init__(
        self,
        layer: Layer,
        stored: dict[str, torch.Tensor],
        scheme: Scheme | None,
        method: Method,
        damping: float | None,
    ) -> None:
        self._layer, self._scheme, self._method, self._damping = layer, scheme, method, damping
        self._result = LayerResult(dict(stored))
        self._tokens = 0
        layer.load(stored)
        self._device = self._weight(QUERY).device
        self._value_scales = torch.ones(layer.shape.matrices[VALUE].outputs, device=self._device)

    def run(self, streams: Streams) -> tuple[LayerResult, Streams]:
        layer, peaks = self._layer, []
        self._tokens = sum(batch.shape[:2].numel() for batch in streams.quantized[:-1])

        def attend(normed: torch.Tensor) -> torch.Tensor:
            queries, keys, values = layer.heads(normed)
            peaks.append(torch.stack([heads.abs().amax(dim=(0, 2)).flatten() for heads in (keys, values)]))
            return layer.attend(queries, keys, values)

        midway = self._map(layer.after_attention, streams.original)
        wanted = self._map(layer.after_mlp, midway)
        inputs = self._through_norm(ATTENTION_NORM, (QUERY, KEY, VALUE), streams.quantized, streams.original)
        stream = self._into_stream(OUTPUT, VALUE, self._map(attend, inputs), streams.quantized, midway)
        inputs = self._through_norm(MLP_NORM, (GATE, UP), stream, midway)
        stream = self._into_stream(DOWN, UP, self._map(layer.activate, inputs), stream, wanted)

        keys, values = torch.stack(peaks).amax(dim=0)
        self._result.kv_peaks = float(keys.max()), float((values / self._value_scales).max())
        # By token, or the few whose activations are a hundred times larger would be all that it shows.
        errors = (stream[-1] - wanted[-1]).norm(dim=-1) / wanted[-1].norm(dim=-1).clamp(min=1e-30)
        self._result.error = float(errors.mean())
        return self._result, Streams(stream, wanted)

    def _map(self, function: Callable[..., torch.Tensor], *streams: Batches) -> Batches:
        return [function(*(x.to(self._device) for x in batch)).cpu() for batch in zip(*streams, strict=True)]

    def _calibration(self, *streams: Batches) -> Iterator[list[torch.Tensor]]:
        """Each batch but the held-out one, as [tokens, width]."""
        for batch in zip(*(stream[:-1] for stream in streams), strict=True):
            yield [x.to(self._device).flatten(0, 1) for x in batch]

    def _weight(self, name: str) -> torch.Tensor:
        return self._layer.get_parameter(f"{name}.weight")

    def _through_norm(self, norm: str, names: Sequence[str], stream: Batches, original: Batches) -> Batches:
        """Quantizes the matrices that read the stream, and returns their inputs."""
        inputs = self._map(lambda x: self._layer.run(norm, x), stream)
        if not self._method.is_calibrated:
            self._round(names)
            return inputs
        weight = torch.cat([self._weight(name) for name in names])
        hessian = Hessian(weight.shape[1], self._device)
        for (x,) in self._calibration(inputs):
            hessian.add(x)
        moments = hessian.total()
        if self._method.corrects_drift:
            drift = torch.zeros_like(moments)
            for x, before_norm in self._calibration(inputs, original):
                drift.addmm_((self._layer.run(norm, before_norm) - x).T, x)
            weight = aim_at_original(weight, moments, weight @ drift, self._tokens)
        self._solve(names, norm, weight, moments)
        return inputs

    def _into_stream(self, name: str, source: str, inputs: Batches, stream: Batches, wanted: Batches) -> Batches:
        """Quantizes a matrix that adds to the stream, and returns the new stream."""
        if self._method.is_calibrated:
            weight = self._weight(name)
            hessian, drift = Hessian(weight.shape[1], self._device), torch.zeros_like(weight)
            for x, before, *after in self._calibration(inputs, stream, *[wanted] * self._method.corrects_drift):
                # Later layers see the stream through a norm, so an error counts relative to its token's size.
                size = (after[0] if after else before).norm(dim=1, keepdim=True).clamp(min=1e-6)
                relative = (size.median() / size).clamp(max=4)
                weighted = x * relative
                hessian.add(weighted)
                if after:
                    drift.addmm_(((after[0] - before - self._layer.run(name, x)) * relative).T, weighted)
            moments = hessian.total()
            if self._method.corrects_drift:
                weight = aim_at_original(weight, moments, drift, self._tokens)
            self._solve([name], source, weight, moments)
        else:
            self._round([name])
        return self._map(lambda x, before: before + self._layer.run(name, x), inputs, stream)

    def _round(self, names: Sequence[str]) -> None:
        for name in names if self._scheme else ():
            assert self._scheme
            self._keep(name, round_to_nearest(self._weight(name), self._scheme), 1.0)

    def _solve(self, names: Sequence[str], source: str, weight: torch.Tensor, hessian: torch.Tensor) -> None:
        assert self._scheme
        rows = [len(self._weight(name)) for name in names]
        damping = fitting_damping(len(hessian), self._tokens) if self._damping is None else self._damping
        solver = Solver(weight, hessian, self._scheme, self._method, damping)
        if solver.raised_damping:
            self._result.raised_damping = max(self._result.raised_damping or 0, solver.raised_damping)
        scales: torch.Tensor | float = 1.0
        if self._method.scales_inputs:
            sources = self._sources(source)
            scales = self._fold(source, solver.search_scales(sources, rows))[sources]
            solver.rescale(scales)
        matrix = solver.solve()
        parts = (tensor.split(rows) for tensor in (matrix.codes, matrix.scales, matrix.zeros))
        for name, *part in zip(names, *parts, strict=True):
            self._keep(name, self._scheme.matrix(*part), scales)

    def _keep(self, name: str, matrix: QuantizedMatrix, input_scales: torch.Tensor | float) -> None:
        self._weight(name).copy_(matrix.dequantize() / input_scales)
        self._result.matrices[name] = matrix
        del self._result.plain[f"{name}.weight"]

    def _sources(self, source: str) -> torch.Tensor:
        """For each input of the next matrix, the output of `source` that it is proportional to."""
        outputs = torch.arange(len(self._weight(source)), device=self._device)
        if source != VALUE:
            return outputs
        shape = self._layer.shape
        group = shape.matrices[QUERY].outputs // len(outputs)
        return outputs.view(-1, shape.head_dim).repeat_interleave(group, dim=0).flatten()

    def _fold(self, source: str, scales: torch.Tensor) -> torch.Tensor:
        """Divides the stored outputs of `source` by `scales`. Returns the scales that rounding left in effect."""
        plain, matrices = self._result.plain, self._result.matrices
        if source not in matrices:
            before = self._weight(source)
            after = plain[f"{source}.weight"] = (before / scales).to(plain[f"{source}.weight"].dtype)
            effective = before / after
            return effective.where(effective.isfinite() & (effective > 0), scales)
        assert self._scheme
        matrices[source] = replace(
            matrices[source], scales=self._scheme.storable(matrices[source].scales / scales[:, None])
        )
        if (bias := f"{source}.bias") in plain:
            plain[bias] = (self._layer.get_parameter(bias) / scales).to(plain[bias].dtype)
        if source == VALUE:
            self._value_scales = scales
        return scales
