"""The whole of a quantization. Whatever can be refused is refused before the slow part."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from specserve.checkpoint import writing
from specserve.checkpoint.workspace import Workspace, open_workspace
from specserve.config.checks import text
from specserve.config.limits import size_text
from specserve.errors import ConfigError, QuantizationError
from specserve.models.checkpoint import Checkpoint
from specserve.process import host
from specserve.quantization import plan
from specserve.quantization.passes import Passes, validation_kl
from specserve.quantization.recipe import Recipe
from specserve.quantization.record import RECORD_FILE, RECORD_VERSION, QuantizeResult
from specserve.quantization.texts import Texts, TextSource, digest, held_out_tokens
from specserve_quant.bit_widths import size_in_4_bits
from specserve_quant.job import Job
from specserve_quant.methods.solver import METHODS
from specserve_quant.output_gradients import fisher_bytes
from specserve_quant.quantizer import Quantizer
from specserve_quant.source_model import SourceModel

logger = logging.getLogger(__name__)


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
    if folder.exists() and any(map(folder.samefile, (checkpoint.folder, checkpoint.config_folder))):
        raise ConfigError("out is the model's own folder; choose another")
    chosen = plan.complete(asked, checkpoint)
    with _torch_threads(chosen.threads):
        job, text_source = _job(chosen, checkpoint), TextSource(chosen, checkpoint)
        weights = plan.weights_digest(checkpoint)
        inputs = {"calibration": text_source.identity, "model": weights, "version": version("specserve")}
        with open_workspace(folder, chosen.decisive_settings() | inputs, overwrite, QuantizationError) as workspace:
            texts = text_source.texts(workspace)
            logger.info(
                "Quantizing %s by %s on %s: format %s, group size %d, %d x %d calibration tokens",
                *(checkpoint.name, chosen.method, chosen.device, chosen.format, chosen.group_size),
                *texts.calibration.shape,
            )
            quantizer = Passes(job, chosen, workspace, texts, use_tqdm).run()
            result = _stage(quantizer, chosen, checkpoint, workspace)
            record = _record(quantizer, result, chosen, checkpoint, weights, texts)
            writing.write_json(workspace.staging / RECORD_FILE, record)
            workspace.publish()
    return result


@contextmanager
def _torch_threads(asked: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(asked or min(before, host.usable_cores()))
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _job(recipe: Recipe, checkpoint: Checkpoint) -> Job:
    assert recipe.seq_len
    positions = max(recipe.seq_len, held_out_tokens(checkpoint).shape[1])
    source = SourceModel(checkpoint.tensors, checkpoint.model_config, checkpoint.naming, positions, recipe.device)
    job = Job(
        source=source,
        method=METHODS[recipe.method],
        scheme=plan.scheme_of(recipe, checkpoint),
        format=str(recipe.format),
        calibrates_kv=recipe.calibrates_kv,
        damping=recipe.damping,
        quantizes_head=recipe.has_target and source.has_own_head,
    )
    if recipe.max_size and recipe.max_size < (least := size_in_4_bits(job)):
        raise ConfigError(
            f"max_size is {size_text(recipe.max_size)}, but 4 bits take {size_text(least)} ({least} bytes)"
        )
    if recipe.effort == "high" and (needed := fisher_bytes(source.config)) > (free := host.available_memory()):
        raise ConfigError(f"effort high needs over {size_text(needed)} of memory here, and {size_text(free)} are free")
    return job


def _stage(quantizer: Quantizer, recipe: Recipe, checkpoint: Checkpoint, workspace: Workspace) -> QuantizeResult:
    job = quantizer.stored.job
    workspace.clear_staging()
    size = writing.write_weights(workspace.staging, quantizer.stored.tensors())
    unties_head = checkpoint.model_config.tied_head and job.source.has_own_head  # as an adapter may
    writing.write_settings(
        checkpoint.config_folder, checkpoint.tokenizer.source, workspace.staging, job.config(), unties_head
    )
    return QuantizeResult(
        path=workspace.out,
        method=recipe.method,
        format=job.format,
        size_bytes=size,
        original_size_bytes=sum(map(checkpoint.tensors.nbytes, checkpoint.tensors)),
        kl=quantizer.divergence(),
        layer_errors=[report.error for report in quantizer.reports()],
        matrices_in_8_bits=sorted(map(checkpoint.naming, job.in_8_bits)),
        validation_kl=validation_kl(quantizer.stored),
    )


def _record(
    quantizer: Quantizer, result: QuantizeResult, recipe: Recipe, checkpoint: Checkpoint, weights: str, texts: Texts
) -> dict[str, Any]:
    tokens = texts.calibration
    choice = {"matrices_in_8_bits": result.matrices_in_8_bits, "validation_kl": result.validation_kl}
    return {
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
        "recipe": recipe.decisive_settings(),
        "calibration": texts.source and {"source": texts.source, "shape": tokens.shape, "sha256": digest(tokens)},
        "size_bytes": result.size_bytes,
        "kl": result.kl,
        "layers": [*map(asdict, quantizer.reports())],
        **(choice if recipe.has_target else {}),
    }
