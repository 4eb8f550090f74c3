"""Takes a model through quantization layer by layer, saving its progress after each."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from specserve.checkpoint.formats import WRITERS, compressed_tensors
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.tensors import TensorReader
from specserve.errors import QuantizationError
from specserve.models.config import ModelConfig
from specserve.models.naming import EMBEDDING, FINAL_NORM, FUSED_PARTS, HEAD, Naming
from specserve_kernels.quantized import FLOAT8
from specserve_quant.layer import CalibrationLayer
from specserve_quant.layer_pass import LayerPass, Streams
from specserve_quant.layer_weights import layer_prefix, read_layer
from specserve_quant.ledger import LayerResult, Ledger
from specserve_quant.methods.solver import Method
from specserve_quant.workspace import Workspace

_BATCH_TOKENS = {"cpu": 1024, "cuda": 8192}
_LOGIT_ROWS = 256
_HEAD_ROWS = 8192


@dataclass(frozen=True)
class Job:
    tensors: TensorReader
    model: ModelConfig
    naming: Naming
    rope_tables: Sequence[torch.Tensor]  # for each layer, on the device to work on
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
        """Checks every tensor now, so that none can end the run hours in."""
        self._job, tensors = job, job.tensors
        self._device = job.rope_tables[0].device
        for index in range(len(job.model.layers)):
            read_layer(tensors, job.model, job.naming, index)
        self._hidden = hidden = job.model.hidden_size
        embedding, self._final_norm, head = (f"{job.naming(name)}.weight" for name in (EMBEDDING, FINAL_NORM, HEAD))
        self._embedding = head if job.model.tied_head and embedding not in tensors else embedding
        self._head = head if head in tensors or not job.model.tied_head else embedding
        for name in (self._embedding, self._head):
            tensors.read(name, job.model.vocab_size, hidden)
        tensors.read(self._final_norm, hidden)
        tensors.unread.difference_update(job.naming.foreign_in(tensors))
        tensors.refuse_unread()
        for name in tensors:
            if not all(extreme.isfinite() for extreme in tensors.view(name).aminmax()):
                raise tensors.fault(name, "has values that are not finite")

    def run(self, workspace: Workspace, calibration: torch.Tensor, held_out: torch.Tensor) -> Iterator[LayerReport]:
        """Tokens are [windows, positions]. Yields a report for each layer, those of an earlier run first."""
        job = self._job
        streams, reports = (
            self._resume(workspace) if "streams" in workspace else (self._embed(calibration, held_out), [])
        )
        yield from reports
        for index in range(len(reports), len(job.model.layers)):
            prefix = layer_prefix(index)
            try:
                result, streams = self._quantize_layer(index, streams)
            except QuantizationError as error:
                raise QuantizationError(f"cannot quantize {prefix}: {error}") from error
            workspace.save(
                f"layer-{index}", {job.naming(f"{prefix}.{name}"): tensor for name, tensor in self._stored(result)}
            )
            reports.append(LayerReport(result.error, result.raised_damping))
            batches = {
                f"{kind}.{at}": batch for kind, stream in vars(streams).items() for at, batch in enumerate(stream)
            }
            workspace.save("streams", batches, [*map(asdict, reports)])
            yield reports[-1]

    def layers_done(self, workspace: Workspace) -> int:
        return len(workspace.load("streams")[1]) if "streams" in workspace else 0

    def divergence(self, workspace: Workspace) -> float:
        """After `run`: the mean KL of the quantized model from the original on the held-out text, in nats."""
        job, device = self._job, self._device
        streams, _ = self._resume(workspace)
        norm, head = job.tensors.view(self._final_norm).to(device, torch.float32), job.tensors.view(self._head)
        norm, eps = norm + job.model.norm_offset, job.model.norm_eps

        def logprobs(stream: torch.Tensor) -> torch.Tensor:
            x = torch.nn.functional.rms_norm(stream.to(device), [self._hidden], norm, eps)
            return torch.cat([x @ rows.to(device, x.dtype).T for rows in head.split(_HEAD_ROWS)], dim=1).log_softmax(1)

        original, quantized = (stream[-1].flatten(0, 1) for stream in (streams.original, streams.quantized))
        total = sum(
            float(torch.nn.functional.kl_div(logprobs(actual), logprobs(wanted), reduction="sum", log_target=True))
            for wanted, actual in zip(original.split(_LOGIT_ROWS), quantized.split(_LOGIT_ROWS), strict=True)
        )
        return total / len(original)

    def tensors(self, workspace: Workspace) -> Iterator[tuple[str, torch.Tensor]]:
        """After `run`: the whole checkpoint."""
        source, naming = self._job.tensors, self._job.naming
        yield f"{naming(EMBEDDING)}.weight", source.view(self._embedding)
        for index in range(len(self._job.model.layers)):
            yield from workspace.load(f"layer-{index}")[0].items()
        yield from ((name, source.view(name)) for name in (self._final_norm, *naming.foreign_in(source)))
        if not (self._job.model.tied_head and torch.equal(source.view(self._head), source.view(self._embedding))):
            yield self._head, source.view(self._head)

    def config(self) -> dict[str, Any]:
        job = self._job
        config = WRITERS[job.format].config(job.scheme) if job.scheme else compressed_tensors.config(None)
        routers = [
            job.naming(f"{layer_prefix(index)}.{name}")
            for index, shape in enumerate(job.model.layers)
            for name in shape.routers
        ]
        if plain := [*routers, *job.naming.foreign]:
            config |= WRITERS[job.format].skipping([job.naming(HEAD), *plain])
        return config | ({"kv_cache_scheme": compressed_tensors.KV_CACHE_SCHEME} if job.calibrates_kv else {})

    def _quantize_layer(self, index: int, streams: Streams) -> tuple[LayerResult, Streams]:
        """The layer's FP32 weights are freed on return, before the next layer's are loaded."""
        job = self._job
        layer = CalibrationLayer(job.tensors, job.model, job.naming, index, job.rope_tables[index])
        return LayerPass(Ledger(layer, job.scheme, job.method, job.damping)).run(streams)

    def _embed(self, calibration: torch.Tensor, held_out: torch.Tensor) -> Streams:
        table = self._job.tensors.view(self._embedding)
        windows = max(1, _BATCH_TOKENS[self._device.type] // max(1, calibration.shape[1]))
        batches = [
            table[tokens].float() * self._job.model.embedding_scale
            for tokens in (*calibration.split(windows), held_out)
            if len(tokens)
        ]
        original = batches if self._job.method.corrects_drift else batches[-1:]
        return Streams(batches, [batch.clone() for batch in original])

    def _resume(self, workspace: Workspace) -> tuple[Streams, list[LayerReport]]:
        batches, reports = workspace.load("streams")

        def stream(kind: str) -> list[torch.Tensor]:
            return [batches[f"{kind}.{at}"].clone() for at in range(sum(name.startswith(kind) for name in batches))]

        return Streams(stream("quantized"), stream("original")), [LayerReport(**report) for report in reports]

    def _stored(self, result: LayerResult) -> Iterator[tuple[str, torch.Tensor]]:
        job = self._job
        for name in job.naming.fused:
            _fuse(result, name)
        yield from result.plain.items()
        for name, matrix in result.matrices.items():
            assert job.scheme
            on_host = replace(matrix, codes=matrix.codes.cpu(), scales=matrix.scales.cpu(), zeros=matrix.zeros.cpu())
            for suffix, tensor in WRITERS[job.format].tensors(on_host, job.scheme).items():
                yield f"{name}.{suffix}", tensor
        if job.calibrates_kv:
            for kind, peak in zip("kv", result.kv_peaks, strict=True):
                yield f"self_attn.{kind}_scale", torch.tensor([max(peak, 1e-6) / torch.finfo(FLOAT8).max])


def _fuse(result: LayerResult, fused: str) -> None:
    names = FUSED_PARTS[fused]
    for kind in ("weight", "bias"):
        if f"{names[0]}.{kind}" in result.plain:
            result.plain[f"{fused}.{kind}"] = torch.cat([result.plain.pop(f"{name}.{kind}").cpu() for name in names])
    if names[0] in result.matrices:
        parts = [result.matrices.pop(name) for name in names]
        codes, scales, zeros = map(
            torch.cat, zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True)
        )
        result.matrices[fused] = replace(parts[0], codes=codes, scales=scales, zeros=zeros)
