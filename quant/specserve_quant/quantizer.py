"""Takes a model through quantization layer by layer, saving its progress after each."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from specserve.checkpoint.formats import WRITERS, compressed_tensors
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.workspace import Workspace
from specserve.errors import QuantizationError
from specserve.models.naming import HEAD
from specserve_quant import stored_form
from specserve_quant.layer import CalibrationLayer
from specserve_quant.layer_pass import LayerPass
from specserve_quant.layer_weights import layer_prefix
from specserve_quant.ledger import LayerResult, Ledger
from specserve_quant.methods.solver import Method
from specserve_quant.source_model import SourceModel
from specserve_quant.streams import Batches, Stream, Streams

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_LOGIT_ROWS = 256


@dataclass(frozen=True)
class Job:
    source: SourceModel
    method: Method
    scheme: Scheme | None  # None leaves the weights as they are
    format: str
    calibrates_kv: bool
    damping: float | None  # None fits it to each matrix


@dataclass(frozen=True)
class LayerReport:
    error: float
    raised_damping: float | None


class Quantizer:
    def __init__(self, job: Job) -> None:
        self._job, self._source = job, job.source

    def run(self, workspace: Workspace, calibration: torch.Tensor, held_out: torch.Tensor) -> Iterator[LayerReport]:
        """Tokens are [windows, positions]. Yields a report for each layer, those of an earlier run first."""
        windows = max(1, _BATCH_TOKENS[self._source.ops.device.type] // max(1, calibration.shape[1]))
        tokens = [batch for batch in (*calibration.split(windows), held_out) if len(batch)]
        streams, reports = self._resume(workspace) if "streams" in workspace else (self._embed(tokens), [])
        yield from reports
        for index in range(len(reports), len(self._source.config.layers)):
            try:
                result, streams = self._quantize_layer(index, tokens, streams)
            except QuantizationError as error:
                raise QuantizationError(f"cannot quantize {layer_prefix(index)}: {error}") from error
            workspace.save(f"layer-{index}", self._stored(index, result))
            reports.append(LayerReport(result.error, result.raised_damping))
            workspace.save("streams", streams.tensors(), [*map(asdict, reports)])
            yield reports[-1]

    def layers_done(self, workspace: Workspace) -> int:
        return len(workspace.load("streams")[1]) if "streams" in workspace else 0

    def divergence(self, workspace: Workspace) -> float:
        """After `run`: the mean KL of the quantized model from the original on the held-out text, in nats."""
        streams, logprobs = self._resume(workspace)[0], self._source.logprobs
        original, quantized = (stream.residual[-1].flatten(0, 1) for stream in (streams.original, streams.quantized))
        total = sum(
            float(torch.nn.functional.kl_div(logprobs(actual), logprobs(wanted), reduction="sum", log_target=True))
            for wanted, actual in zip(original.split(_LOGIT_ROWS), quantized.split(_LOGIT_ROWS), strict=True)
        )
        return total / len(original)

    def tensors(self, workspace: Workspace) -> Iterator[tuple[str, torch.Tensor]]:
        """After `run`: the whole checkpoint."""
        yield from self._source.tensors_before_layers()
        for index in range(len(self._source.config.layers)):
            yield from workspace.load(f"layer-{index}")[0].items()
        yield from self._source.tensors_after_layers()

    def config(self) -> dict[str, Any]:
        job, writer = self._job, WRITERS[self._job.format]
        config = writer.config(job.scheme) if job.scheme else compressed_tensors.config(None)
        plain = stored_form.plain_modules(self._source.config, self._source.naming)
        if plain != [HEAD]:  # which every format leaves alone as it is
            config |= writer.skipping(plain)
        return config | ({"kv_cache_scheme": compressed_tensors.KV_CACHE_SCHEME} if job.calibrates_kv else {})

    def _quantize_layer(self, index: int, tokens: Batches, streams: Streams) -> tuple[LayerResult, Streams]:
        """The layer's FP32 weights are freed on return, before the next layer's are loaded."""
        job = self._job
        ledger = Ledger(CalibrationLayer(job.source, index), job.scheme, job.method, job.damping)
        return LayerPass(ledger).run(tokens, streams)

    def _embed(self, tokens: Batches) -> Streams:
        batches = [*map(self._source.embed, tokens)]
        original = batches if self._job.method.corrects_drift else batches[-1:]
        return Streams(Stream(batches), Stream([batch.clone() for batch in original]))

    def _resume(self, workspace: Workspace) -> tuple[Streams, list[LayerReport]]:
        tensors, reports = workspace.load("streams")
        return Streams.of_tensors(tensors), [LayerReport(**report) for report in reports]

    def _stored(self, index: int, result: LayerResult) -> dict[str, torch.Tensor]:
        job, naming = self._job, self._source.naming
        new = dict(stored_form.kv_scales(result) if job.calibrates_kv else ())
        if job.scheme:
            new |= stored_form.layer_tensors(result, naming, WRITERS[job.format], job.scheme)
        kept = {} if job.scheme else self._source.layer_tensors(index)
        return kept | {naming(f"{layer_prefix(index)}.{name}"): tensor for name, tensor in new.items()}
