"""Quantizes one layer, matrix after matrix, while it carries the activations of two models through it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from specserve.models import layer_shape as parts
from specserve.models.layer_shape import ATTENTION_NORM, MLP_NORM
from specserve.models.layers import per_layer_inputs
from specserve_quant.expert_pass import quantize_experts
from specserve_quant.layer import Stage
from specserve_quant.ledger import LayerResult, Ledger
from specserve_quant.methods.hessian import Hessian, hessian_of
from specserve_quant.methods.solver import aim_at_original
from specserve_quant.streams import Batches, Stream, Streams


@dataclass(frozen=True)
class _Output:
    """A matrix that adds to the residual stream."""

    name: str
    norm: str  # of its outputs, if the layer has such a norm
    add: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # from its inputs and the stream to the new stream


@dataclass(frozen=True)
class _Mixing:
    output_inputs: Batches
    lent_kv: dict[int, Batches]  # for the layers after this one
    kv_peaks: list[torch.Tensor]  # of each channel of the keys, and of the values; empty for a recurrent layer


class LayerPass:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._layer, self._method = ledger, ledger.layer, ledger.method
        self._device, self._tokens = ledger.layer.device, 0

    def run(self, tokens: Batches, streams: Streams) -> tuple[LayerResult, Streams]:
        layer, result = self._layer, self._ledger.result
        self._tokens = sum(batch.numel() for batch in tokens[:-1])
        # The original goes first, since the layer's weights are overwritten as they are quantized.
        midway = self._after_mixer(streams.original)
        after_mlp = self._map(layer.after_mlp, midway.residual)
        wanted = self._map(layer.finish, tokens[-len(after_mlp) :], after_mlp)

        mixed = self._mixer(streams, midway.residual)
        stream = self._finish(tokens, self._mlp(mixed.residual, midway.residual, after_mlp))
        # By token, or the few whose activations are a hundred times larger would be all that it shows.
        errors = (stream[-1] - wanted[-1]).norm(dim=-1) / wanted[-1].norm(dim=-1).clamp(min=1e-30)
        result.error = float(errors.mean())
        return result, Streams(Stream(stream, mixed.lent_kv), Stream(wanted, midway.lent_kv))

    def _mix(self, stream: Stream) -> _Mixing:
        layer, peaks = self._layer, []
        lent: Batches = []

        def mix(residual: torch.Tensor, borrowed: torch.Tensor | None = None) -> torch.Tensor:
            output_inputs, cache = layer.mix(residual, borrowed)
            if cache:
                peaks.append(layer.kv_peaks(cache))
                lent.extend([cache.data.cpu()] if layer.lends_kv else [])
            return output_inputs

        borrowed = [] if layer.kv_lender is None else [stream.lent_kv[layer.kv_lender]]
        output_inputs = self._map(mix, stream.residual, *borrowed)
        return _Mixing(
            output_inputs,
            stream.lent_kv | ({layer.index: lent} if lent else {}),
            [torch.stack(kind).amax(dim=0) for kind in zip(*peaks, strict=True)],
        )

    def _after_mixer(self, stream: Stream) -> Stream:
        mixing = self._mix(stream)
        return Stream(self._map(self._layer.add_mixer_output, mixing.output_inputs, stream.residual), mixing.lent_kv)

    def _mixer(self, streams: Streams, wanted: Batches) -> Stream:
        layer, shape, before = self._layer, self._layer.shape, streams.quantized.residual
        readers = [name for name in shape.mixer.readers if name in shape.matrices]
        self._through_norm(ATTENTION_NORM, readers, before, streams.original.residual)
        for name, inputs_of in layer.inner_inputs().items():
            self._solve_alone(name, self._map(inputs_of, before))
        mixing = self._mix(streams.quantized)
        output = _Output(shape.mixer.output, parts.ATTENTION_OUTPUT_NORM, layer.add_mixer_output)
        stream = self._into_stream(output, mixing.output_inputs, before, wanted)
        if mixing.kv_peaks:
            (keys, values), folded = mixing.kv_peaks, self._ledger.folded
            values = values / folded.get(parts.VALUE, folded.get(parts.LATENT_NORM, 1.0))
            self._ledger.result.kv_peaks = float(keys.max()), float(values.max())
        return Stream(stream, mixing.lent_kv)

    def _mlp(self, stream: Batches, original: Batches, wanted: Batches) -> Batches:
        layer = self._layer
        if layer.shape.experts:
            quantize_experts(self._ledger, torch.cat([x.flatten(0, 1) for x in stream[:-1]] or [torch.empty(0)]))
            return self._map(layer.after_mlp, stream)
        names = parts.DENSE
        self._through_norm(MLP_NORM, names[:2], stream, original)
        output = _Output(names.down, parts.MLP_OUTPUT_NORM, layer.add_mlp_output)
        return self._into_stream(output, self._map(lambda x: layer.activate(names, x), stream), stream, wanted)

    def _finish(self, tokens: Batches, stream: Batches) -> Batches:
        layer = self._layer
        if per_layer_inputs.GATE in layer.shape.matrices:
            self._solve_alone(per_layer_inputs.GATE, stream)
            self._solve_alone(per_layer_inputs.OUTPUT, self._map(layer.gate_per_layer_input, tokens, stream))
        return self._map(layer.finish, tokens, stream)

    def _map(self, function: Callable[..., torch.Tensor], *streams: Batches) -> Batches:
        return [function(*(x.to(self._device) for x in batch)).cpu() for batch in zip(*streams, strict=True)]

    def _calibration(self, *streams: Batches) -> Iterator[list[torch.Tensor]]:
        """Each batch but the held-out one, as [tokens, width]."""
        for batch in zip(*(stream[:-1] for stream in streams), strict=True):
            yield [x.to(self._device).flatten(0, 1) for x in batch]

    def _token_scales(self, names: Sequence[str], stream: Batches) -> Batches | None:
        """For each batch of `stream`, factors on the inputs by which each token counts as much as it matters."""
        if (weights := self._ledger.gradients.token_weights(names)) is None:
            return None
        scales = weights.sqrt().split([batch.shape[:2].numel() for batch in stream[:-1]])
        return [*(own.view(*batch.shape[:2], 1) for own, batch in zip(scales, stream, strict=False)), torch.empty(0)]

    def _weighted(self, names: Sequence[str], inputs: Stage, stream: Batches) -> Iterator[torch.Tensor]:
        scales = self._token_scales(names, stream)
        for x, *scale in self._calibration(stream, *[scales] if scales else []):
            yield inputs(x) * scale[0] if scale else inputs(x)

    def _solve_alone(self, name: str, inputs: Batches) -> None:
        if self._method.is_calibrated:
            hessian = hessian_of(self._weighted([name], lambda x: x, inputs))
            self._ledger.solve([name], self._layer.weight(name), hessian, self._tokens)
        else:
            self._ledger.round([name])

    def _through_norm(self, norm: str, names: Sequence[str], stream: Batches, original: Batches) -> None:
        """Quantizes the matrices that read the stream."""
        if not self._method.is_calibrated:
            self._ledger.round(names)
            return
        weight = self._ledger.stacked(names)
        normalized = partial(self._weighted, names, partial(self._layer.normalize, norm))
        moments = hessian_of(normalized(stream))
        if self._method.corrects_drift:
            drift = torch.zeros_like(moments)
            for actual, wanted in zip(normalized(stream), normalized(original), strict=True):
                drift.addmm_((wanted - actual).T, actual)
            weight = aim_at_original(weight, moments, weight @ drift, self._tokens)
        self._ledger.solve(names, weight, moments, self._tokens)

    def _into_stream(self, output: _Output, inputs: Batches, stream: Batches, wanted: Batches) -> Batches:
        """Quantizes a matrix that adds to the stream, and returns the new stream."""
        layer, name = self._layer, output.name
        # Behind a norm of its own, the stream is not linear in it.
        if self._method.is_calibrated and output.norm not in layer.shape.norms:
            weight = layer.weight(name)
            hessian, drift = Hessian(weight.shape[1], self._device), torch.zeros_like(weight)
            batches = self._calibration(inputs, stream, *[wanted] * self._method.corrects_drift)
            scales = self._token_scales([name], stream)
            for number, (x, before, *after) in enumerate(batches):
                # Later layers see the stream through a norm, so an error counts relative to its token's size.
                size = (after[0] if after else before).norm(dim=1, keepdim=True).clamp(min=1e-6)
                relative = (size.median() / size).clamp(max=4)
                if scales:  # the gradients show that too, so the two share the weight
                    relative = relative.sqrt() * scales[number].to(self._device).flatten(0, 1)
                weighted = x * relative
                hessian.add(weighted)
                if after:
                    drift.addmm_(((after[0] - output.add(x, before)) * relative).T, weighted)
            moments = hessian.total()
            if self._method.corrects_drift:
                weight = aim_at_original(weight, moments, drift, self._tokens)
            self._ledger.solve([name], weight, moments, self._tokens)
        else:
            self._solve_alone(name, inputs)
        return self._map(output.add, inputs, stream)
