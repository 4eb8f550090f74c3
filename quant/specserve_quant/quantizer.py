"""Takes a model through quantization layer by layer, saving its progress after each."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch

from specserve.checkpoint.scheme import round_to_nearest
from specserve.errors import QuantizationError
from specserve.models.naming import HEAD
from specserve_kernels.quantized import QuantizedMatrix
from specserve_quant.layer import CalibrationLayer
from specserve_quant.layer_pass import LayerPass
from specserve_quant.layer_weights import layer_prefix
from specserve_quant.ledger import LayerResult, Ledger
from specserve_quant.methods.hessian import hessian_of
from specserve_quant.methods.solver import Solver, fitting_damping
from specserve_quant.output_gradients import OutputGradients
from specserve_quant.stored_model import StoredModel
from specserve_quant.streams import Batches, Stream, Streams
from specserve_quant.whole_model import dense, summed_kl

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}


@dataclass(frozen=True)
class LayerReport:
    error: float
    raised_damping: float | None


class Quantizer:
    def __init__(self, stored: StoredModel, gradients: OutputGradients | None = None) -> None:
        """`gradients` must have been measured on the calibration tokens of `run`."""
        self.stored, self._job, self._source, self._gradients = stored, stored.job, stored.source, gradients

    def run(self, calibration: torch.Tensor, held_out: torch.Tensor) -> Iterator[LayerReport]:
        """Tokens are [windows, positions]. Yields a report for each layer that an earlier run has not done."""
        windows = max(1, _BATCH_TOKENS[self._source.ops.device.type] // max(1, calibration.shape[1]))
        tokens = [batch for batch in (*calibration.split(windows), held_out) if len(batch)]
        stored, reports = self.stored, self.reports()
        streams = self._streams() if reports else self._embed(tokens)
        for index in range(len(reports), len(self._source.config.layers)):
            try:
                result, streams = self._quantize_layer(index, tokens, streams)
            except QuantizationError as error:
                raise QuantizationError(f"cannot quantize {layer_prefix(index)}: {error}") from error
            if self._job.keeps_noise:
                stored.save(f"noise-{index}", result.noise)
            stored.save_layer(index, result)
            reports.append(LayerReport(result.error, result.raised_damping))
            stored.save("streams", streams.tensors(), [*map(asdict, reports)])
            yield reports[-1]
        if self._job.quantizes_head and "head" not in stored:
            head = self._quantize_head(streams.quantized.residual[:-1])
            if self._job.keeps_noise:
                stored.save("noise-head", {HEAD: (head.dequantize().cpu() - self._source.head).bfloat16()})
            stored.save_head(head)

    def reports(self) -> list[LayerReport]:
        """Of the layers that are done."""
        return [LayerReport(**report) for report in self.stored.load("streams")[1]] if "streams" in self.stored else []

    def divergence(self) -> float:
        """After `run`: the mean KL of the quantized model from the original on the held-out text, in nats."""
        source, streams = self._source, self._streams()
        wanted, actual = (
            source.head_inputs(stream.residual[-1].flatten(0, 1)) for stream in (streams.original, streams.quantized)
        )
        return summed_kl(source, wanted, source.head, actual, dense(self.stored.head())) / len(wanted)

    def _quantize_layer(self, index: int, tokens: Batches, streams: Streams) -> tuple[LayerResult, Streams]:
        """The layer's FP32 weights are freed on return, before the next layer's are loaded."""
        job, layer = self._job, CalibrationLayer(self._source, index)
        gradients = self._gradients.of_layer(index) if self._gradients else None
        ledger = Ledger(layer, job.layer_schemes(index), job.method, job.damping, job.keeps_noise, gradients)
        return LayerPass(ledger).run(tokens, streams)

    def _quantize_head(self, stream: Batches) -> QuantizedMatrix:
        """Its inputs are not scaled, since an MTP layer or a draft head may feed it from a norm of its own."""
        job, source = self._job, self._source
        head, scheme = source.head.to(source.ops.device, torch.float32), job.scheme_of(HEAD)
        if not job.method.is_calibrated:
            return round_to_nearest(head, scheme)
        hessian = hessian_of(source.head_inputs(batch.flatten(0, 1)) for batch in stream)
        tokens = sum(batch.shape[:2].numel() for batch in stream)
        damping = fitting_damping(len(hessian), tokens) if job.damping is None else job.damping
        return Solver(head, hessian, scheme, job.method, damping).solve()

    def _embed(self, tokens: Batches) -> Streams:
        batches = [*map(self._source.embed, tokens)]
        original = batches if self._job.method.corrects_drift else batches[-1:]
        return Streams(Stream(batches), Stream([batch.clone() for batch in original]))

    def _streams(self) -> Streams:
        return Streams.of_tensors(self.stored.load("streams")[0])
