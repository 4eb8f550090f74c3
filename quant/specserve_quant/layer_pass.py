"""Quantizes one layer, matrix after matrix, while it carries the activations of two models through it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from specserve.models import layer_shape as parts
from specserve.models.layer_shape import ATTENTION_NORM, MLP_NORM, OUTPUT, VALUE
from specserve.models.layers.mla import MLAConfig
from specserve_quant.expert_pass import quantize_experts
from specserve_quant.ledger import LayerResult, Ledger
from specserve_quant.methods.hessian import Hessian, hessian_of
from specserve_quant.methods.solver import aim_at_original

# Activations rest in host memory, and visit the device a batch at a time.
Batches = list[torch.Tensor]


@dataclass
class Streams:
    """The residual stream between two layers. The last batch is the held-out text, and the others calibrate."""

    quantized: Batches
    original: Batches  # of the held-out batch alone, unless the method corrects drift


@dataclass(frozen=True)
class _Output:
    """A matrix that adds to the residual stream."""

    name: str
    source: str | None  # the matrix whose outputs its inputs are proportional to
    norm: str  # of its outputs, if the layer has such a norm
    add: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # from its inputs and the stream to the new stream


class LayerPass:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._layer, self._method = ledger, ledger.layer, ledger.method
        self._device, self._tokens = ledger.layer.device, 0

    def run(self, streams: Streams) -> tuple[LayerResult, Streams]:
        layer, result = self._layer, self._ledger.result
        self._tokens = sum(batch.shape[:2].numel() for batch in streams.quantized[:-1])
        midway = self._map(layer.after_attention, streams.original)
        wanted = self._map(layer.after_mlp, midway)
        stream = self._mlp(self._attention(streams, midway), midway, wanted)
        # By token, or the few whose activations are a hundred times larger would be all that it shows.
        errors = (stream[-1] - wanted[-1]).norm(dim=-1) / wanted[-1].norm(dim=-1).clamp(min=1e-30)
        result.error = float(errors.mean())
        return result, Streams(stream, wanted)

    def _attention(self, streams: Streams, wanted: Batches) -> Batches:
        layer, peaks = self._layer, []
        latent = layer.shape.mixer if isinstance(layer.shape.mixer, MLAConfig) else None

        def attend(stream: torch.Tensor) -> torch.Tensor:
            output_inputs, keys, values = layer.attend(stream)
            peaks.append([heads.abs().amax(dim=(0, 2)).flatten() for heads in (keys, values)])
            return output_inputs

        before = streams.quantized
        self._through_norm(ATTENTION_NORM, layer.shape.attention_readers, before, streams.original)
        if latent:
            self._solve_alone(parts.LATENT_UP, parts.LATENT_NORM, self._map(layer.latent, before))
        if latent and latent.query_rank:
            self._solve_alone(parts.QUERY_UP, parts.LOW_QUERY_NORM, self._map(layer.low_query, before))
        source = None if latent else VALUE
        output = _Output(OUTPUT, source, parts.ATTENTION_OUTPUT_NORM, layer.add_attention_output)
        stream = self._into_stream(output, self._map(attend, before), before, wanted)
        keys, values = (torch.stack(kind).amax(dim=0) for kind in zip(*peaks, strict=True))
        values = values / self._ledger.folded.get(source or parts.LATENT_NORM, 1.0)
        self._ledger.result.kv_peaks = float(keys.max()), float(values.max())
        return stream

    def _mlp(self, stream: Batches, original: Batches, wanted: Batches) -> Batches:
        layer = self._layer
        if layer.shape.experts:
            quantize_experts(self._ledger, torch.cat([x.flatten(0, 1) for x in stream[:-1]] or [torch.empty(0)]))
            return self._map(layer.after_mlp, stream)
        names = parts.DENSE
        self._through_norm(MLP_NORM, names[:2], stream, original)
        output = _Output(names.down, names.up, parts.MLP_OUTPUT_NORM, layer.add_mlp_output)
        return self._into_stream(output, self._map(lambda x: layer.activate(names, x), stream), stream, wanted)

    def _map(self, function: Callable[..., torch.Tensor], *streams: Batches) -> Batches:
        return [function(*(x.to(self._device) for x in batch)).cpu() for batch in zip(*streams, strict=True)]

    def _calibration(self, *streams: Batches) -> Iterator[list[torch.Tensor]]:
        """Each batch but the held-out one, as [tokens, width]."""
        for batch in zip(*(stream[:-1] for stream in streams), strict=True):
            yield [x.to(self._device).flatten(0, 1) for x in batch]

    def _hessian(self, inputs: Batches) -> torch.Tensor:
        return hessian_of(x for (x,) in self._calibration(inputs))

    def _solve_alone(self, name: str, source: str | None, inputs: Batches) -> None:
        if self._method.is_calibrated:
            self._ledger.solve([name], source, self._layer.weight(name), self._hessian(inputs), self._tokens)
        else:
            self._ledger.round([name])

    def _through_norm(self, norm: str, names: Sequence[str], stream: Batches, original: Batches) -> None:
        """Quantizes the matrices that read the stream."""
        if not self._method.is_calibrated:
            self._ledger.round(names)
            return
        weight = self._ledger.stacked(names)
        moments = hessian_of(self._layer.normalize(norm, x) for (x,) in self._calibration(stream))
        if self._method.corrects_drift:
            drift = torch.zeros_like(moments)
            for batch in self._calibration(stream, original):
                actual, wanted = (self._layer.normalize(norm, x) for x in batch)
                drift.addmm_((wanted - actual).T, actual)
            weight = aim_at_original(weight, moments, weight @ drift, self._tokens)
        self._ledger.solve(names, norm, weight, moments, self._tokens)

    def _into_stream(self, output: _Output, inputs: Batches, stream: Batches, wanted: Batches) -> Batches:
        """Quantizes a matrix that adds to the stream, and returns the new stream."""
        layer, name, source = self._layer, output.name, output.source
        # Behind a norm of its own, the stream is not linear in it.
        if self._method.is_calibrated and output.norm not in layer.shape.norms:
            weight = layer.weight(name)
            hessian, drift = Hessian(weight.shape[1], self._device), torch.zeros_like(weight)
            for x, before, *after in self._calibration(inputs, stream, *[wanted] * self._method.corrects_drift):
                # Later layers see the stream through a norm, so an error counts relative to its token's size.
                size = (after[0] if after else before).norm(dim=1, keepdim=True).clamp(min=1e-6)
                relative = (size.median() / size).clamp(max=4)
                weighted = x * relative
                hessian.add(weighted)
                if after:
                    drift.addmm_(((after[0] - output.add(x, before)) * relative).T, weighted)
            moments = hessian.total()
            if self._method.corrects_drift:
                weight = aim_at_original(weight, moments, drift, self._tokens)
            self._ledger.solve([name], source, weight, moments, self._tokens)
        else:
            self._solve_alone(name, source, inputs)
        return self._map(output.add, inputs, stream)
