"""The whole of a quantization. Whatever can be refused is refused before the slow part."""

import hashlib
import logging
import os
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from specserve import sample_text
from specserve.checkpoint import writing
from specserve.checkpoint.workspace import Workspace, open_workspace
from specserve.config.checks import text
from specserve.errors import ConfigError, QuantizationError
from specserve.files.samples import SourceKind, source_kind
from specserve.models.checkpoint import Checkpoint
from specserve.quantization import plan
from specserve.quantization.calibration import read_calibration
from specserve.quantization.own_text import write_calibration
from specserve.quantization.recipe import Recipe
from specserve.quantization.record import RECORD_FILE, RECORD_VERSION, QuantizeResult
from specserve_quant.methods.solver import METHODS
from specserve_quant.quantizer import Job, LayerReport, Quantizer
from specserve_quant.source_model import SourceModel

logger = logging.getLogger(__name__)

_HELD_OUT_LENGTH = 256
_NO_TOKENS = torch.empty(0, 0, dtype=torch.long)


@torch.no_grad()
def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    recipe: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    overwrite: bool = False,
    use_tqdm: bool = True,
    **settings: Any,
) -> QuantizeResult:
    """Quantizes a hub id or a folder into the folder `out`. The settings are the flags of `specserve quantize`."""
    asked = Recipe.read(None if recipe is None else text("recipe", recipe), settings)
    folder = Path(text("out", out)).expanduser()
    checkpoint = Checkpoint(text("model", model), revision, vet=plan.require_unquantized)
    if folder.exists() and folder.samefile(checkpoint.folder):
        raise ConfigError("out is the model's own folder; choose another")
    chosen = plan.complete(asked, checkpoint)
    assert chosen.format and chosen.num_samples and chosen.seq_len
    held_out = held_out_tokens(checkpoint)
    quantizer = Quantizer(_job(chosen, checkpoint, max(chosen.seq_len, held_out.shape[1])))

    needs_text = METHODS[chosen.method].is_calibrated or chosen.calibrates_kv
    tokens, source = _NO_TOKENS, None
    if chosen.calibration:
        given = read_calibration(chosen.calibration, checkpoint, chosen.num_samples, chosen.seq_len)
        if needs_text:
            tokens, source = given, chosen.calibration
        else:
            logger.info("The method %s takes no calibration", chosen.method)
    weights = plan.weights_digest(checkpoint)
    decisive = asdict(chosen) | {"calibration": _digest(tokens), "model": weights, "version": version("specserve")}
    # A server may still be writing to the folder, so a resumed run goes on with the tokens that it began with.
    is_traffic = source is not None and source_kind(source) is SourceKind.TRAFFIC
    if is_traffic:
        decisive["calibration"] = str(Path(str(source)).expanduser().resolve())

    with open_workspace(folder, decisive, overwrite, QuantizationError) as workspace:
        if needs_text and (source is None or is_traffic):
            if "text" not in workspace:
                if source is None:
                    tokens, source = write_calibration(
                        checkpoint, chosen.num_samples, chosen.seq_len, chosen.seed, chosen.device
                    )
                workspace.save("text", {"tokens": tokens}, source)
            saved, source = workspace.load("text")
            tokens = saved["tokens"]
        logger.info(
            "Quantizing %s by %s on %s: format %s, group size %d, %d x %d calibration tokens",
            *(checkpoint.name, chosen.method, chosen.device, chosen.format, chosen.group_size, *tokens.shape),
        )
        reports = _run_layers(quantizer, workspace, tokens, held_out, len(checkpoint.model_config.layers), use_tqdm)

        workspace.clear_staging()
        result = QuantizeResult(
            path=folder,
            method=chosen.method,
            format=chosen.format,
            size_bytes=writing.write_weights(workspace.staging, quantizer.tensors(workspace)),
            original_size_bytes=sum(checkpoint.tensors.view(name).nbytes for name in checkpoint.tensors),
            kl=quantizer.divergence(workspace),
            layer_errors=[report.error for report in reports],
        )
        writing.write_settings(checkpoint.folder, workspace.staging, quantizer.config())
        record = {
            "version": RECORD_VERSION,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "made_with": {package: version(package) for package in ("specserve", "torch")},
            "source": {
                "model": checkpoint.portable_name,
                # The hub's cache names a folder by its commit.
                "revision": None if checkpoint.is_local else checkpoint.folder.name,
                "sha256": weights,
                "size_bytes": result.original_size_bytes,
            },
            "recipe": asdict(chosen),
            "calibration": source and {"source": source, "shape": tokens.shape, "sha256": _digest(tokens)},
            "size_bytes": result.size_bytes,
            "kl": result.kl,
            "layers": [*map(asdict, reports)],
        }
        writing.write_json(workspace.staging / RECORD_FILE, record)
        workspace.publish()
    return result


def _job(recipe: Recipe, checkpoint: Checkpoint, positions: int) -> Job:
    return Job(
        source=SourceModel(checkpoint.tensors, checkpoint.model_config, checkpoint.naming, positions, recipe.device),
        method=METHODS[recipe.method],
        scheme=plan.scheme_of(recipe, checkpoint),
        format=str(recipe.format),
        calibrates_kv=recipe.calibrates_kv,
        damping=recipe.damping,
    )


def held_out_tokens(checkpoint: Checkpoint) -> torch.Tensor:
    texts = [checkpoint.tokenizer.encode(text, add_special_tokens=True) for text in sample_text.read().held_out]
    texts = [[token for token in text if token < checkpoint.num_tokens] for text in texts]
    length = min(_HELD_OUT_LENGTH, checkpoint.model_config.rope.max_positions, *map(len, texts))
    return torch.tensor([text[:length] for text in texts])


def _digest(tokens: torch.Tensor) -> str:
    return hashlib.sha256(tokens.numpy().astype("<i4").tobytes()).hexdigest()


def _run_layers(
    quantizer: Quantizer,
    workspace: Workspace,
    tokens: torch.Tensor,
    held_out: torch.Tensor,
    layers: int,
    show_progress: bool,
) -> list[LayerReport]:
    if done := quantizer.layers_done(workspace):
        logger.info("Resuming after %d of %d layers", done, layers)
    reports: list[LayerReport] = []
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), disable=not show_progress, speed_estimate_period=3600) as bar:
        task = bar.add_task("Quantizing", total=layers, completed=done)
        for report in quantizer.run(workspace, tokens, held_out):
            reports.append(report)
            if len(reports) > done:
                bar.advance(task)
                raised = f", damping raised to {report.raised_damping:g}" if report.raised_damping else ""
                if show_progress:
                    bar.console.print(
                        f"Layer {len(reports)}/{layers}: error {report.error:.2%}{raised}", highlight=False
                    )
    return reports
