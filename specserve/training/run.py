"""The whole of a training. Whatever can be refused is refused before the slow part."""

import gc
import logging
import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from specserve.checkpoint.drafter_record import RECORD_FILE, RECORD_VERSION, sampled_digest
from specserve.checkpoint.folder import WORK_FOLDER
from specserve.checkpoint.workspace import Workspace, open_workspace
from specserve.checkpoint.writing import write_json
from specserve.config.checks import refuse_unknown, text
from specserve.config.engine import EngineConfig
from specserve.config.setting import declared
from specserve.errors import ConfigError, TrainingError
from specserve.models.checkpoint import Checkpoint
from specserve.startup.model_plan import ModelPlan
from specserve.training.budget import Budget, generating_share
from specserve.training.generation import Generator, Lengths
from specserve.training.machine import Machine
from specserve.training.progress import Progress, displaying
from specserve.training.prompts import GivenPrompts, OwnPrompts, Prompts
from specserve.training.replies import Reply, token_masses
from specserve.training.result import TrainDraftResult
from specserve.training.rounds import Rounds, expected_tokens
from specserve.training.settings import ENGINE_SETTINGS, TARGET_SETTINGS, TrainingSettings, duration_text
from specserve.training.speedup import measure_speeds
from specserve.training.starting_point import NewHead, default_start, starting_point
from specserve.training.trainer import Trainer

logger = logging.getLogger(__name__)

SUBFOLDER = "drafter"  # for an `out` that is the model's own folder
_READING_SHARE = 0.05  # of the time, at most
_LEAST_REPLACING_SPEEDUP = 0.95  # a short timing is this uncertain
_WEIGHT_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf")


def train_draft(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    start_from: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    use_tqdm: bool = True,
    **settings: Any,
) -> TrainDraftResult:
    """Trains a drafter for a hub id or a folder into the folder `out`.

    `start_from` is the flag `--from` of `specserve train-draft`, and the settings are its other flags.
    """
    started = time.monotonic()
    asked, config = _read_settings(text("model", model), settings)
    named = None if start_from is None else text("from", start_from)
    target, machine = ModelPlan.for_target(config), Machine(config)
    checkpoint, lengths = target.checkpoint, Lengths.of(target.checkpoint.model_config, machine.is_gpu)
    folder = _output_folder(Path(text("out", out)).expanduser(), checkpoint)
    weights = sampled_digest(checkpoint.tensors)
    engine_settings = {name: getattr(config, name) for name in TARGET_SETTINGS}
    decisive = {
        "model": weights,
        "from": named,
        "version": version("specserve"),
        "data": asked.data,
        "seed": asked.seed,
        "device": machine.device.type,  # which sets the lengths
        **engine_settings,
    }

    with (
        machine.in_use(asked.seed) as accelerator,
        open_workspace(folder, decisive, overwrite, TrainingError) as workspace,
    ):
        resumed = Progress.read(workspace)
        progress = resumed or Progress(started_from=named or default_start(config, target))
        start = starting_point(progress.started_from, config, target, workspace)
        prompts = _prompts(asked, checkpoint, lengths, workspace)
        share = generating_share(
            checkpoint.model_config, start.model_config, start.rows_per_root, start.epochs, machine.is_mixed_precision
        )
        budget = Budget(asked.seconds, share, progress.spent, started)
        logger.info("%s for %s on %s, for %s", start.description, target, machine.name, duration_text(asked.seconds))
        if resumed:
            logger.info("Resuming after %s", duration_text(progress.spent.total))

        def start_trainer(replies: Sequence[Reply]) -> Trainer:
            source, to_head = start.source(replies, expected_tokens(progress, budget), machine)
            progress.memory = progress.memory or machine.free_memory()
            masses = token_masses(replies, checkpoint.model_config.vocab_size)
            return Trainer(source, accelerator, masses, progress.memory, to_head)

        with displaying(asked.seconds, use_tqdm) as display:
            start_generator = partial(Generator, config, start.hidden_layers, lengths, prompts)
            rounds = Rounds(
                *(workspace, progress, budget, display, prompts, asked.seed, int(asked.max_disk), start.epochs),
                *(start_generator, start_trainer),
            )
            workspace.clear_staging()
            rounds.run().write(workspace.staging)
            gc.collect()
            display.show("Measuring the speed", budget.spent())
            held_out = rounds.held_out_prompts()
            speeds = measure_speeds(config, target, workspace.staging, held_out, lengths.reply, budget.timing_seconds)

        result = TrainDraftResult(
            path=folder,
            kind=start.kind,
            started_from=None if isinstance(start, NewHead) else progress.started_from,
            generated_tokens=progress.generated_tokens,
            trained_tokens=progress.trained_tokens,
            acceptance=progress.curve[-1]["acceptance"],
            acceptance_before=progress.curve[0]["acceptance"],
            baseline=speeds.baseline,
            baseline_tokens_per_second=speeds.baseline_tokens_per_second,
            tokens_per_second=speeds.tokens_per_second,
        )
        baseline_source = speeds.baseline_source
        replaces_baseline = baseline_source is not None and folder.resolve() == Path(baseline_source).resolve()
        if replaces_baseline and result.speedup < _LEAST_REPLACING_SPEEDUP:
            raise TrainingError(
                f"the new drafter is slower than the one in {folder} ({result.speedup:.2f}x), which is therefore kept; "
                "repeat the command with a larger --time to train on"
            )
        record = {
            "version": RECORD_VERSION,
            "created": datetime.now(UTC).isoformat(timespec="seconds"),
            "made_with": {package: version(package) for package in ("specserve", "torch")},
            "target": {"model": checkpoint.portable_name, "sampled_sha256": weights, "settings": engine_settings},
            "data": asked.data,
            "seed": asked.seed,
            "machine": machine.name,
            "seconds": round(budget.spent().total),
            **{name: value for name, value in asdict(result).items() if name != "path"},
            "speedup": result.speedup,
            # Where it replaces the drafter that it was timed against, the server has no other that is better.
            "is_default": result.is_faster or replaces_baseline,
            "timed_prompts": speeds.num_prompts,
            "curve": progress.curve,
        }
        write_json(workspace.staging / RECORD_FILE, record)
        workspace.publish()
    return result


def _read_settings(model: str, settings: dict[str, Any]) -> tuple[TrainingSettings, EngineConfig]:
    own = list(declared(TrainingSettings))
    refuse_unknown("setting", settings, [*own, *ENGINE_SETTINGS])
    given = {name: value for name, value in settings.items() if value is not None}
    asked = TrainingSettings(**{name: given.pop(name) for name in own if name in given})
    return asked, EngineConfig.from_settings({"model": model, **given})


def _output_folder(out: Path, checkpoint: Checkpoint) -> Path:
    if out.exists() and out.samefile(checkpoint.folder):
        out /= SUBFOLDER
    # A run that was killed while it published has left weights, but no config.json.
    has_weights = any(any(out.glob(pattern)) for pattern in _WEIGHT_FILES) and not (out / WORK_FOLDER).exists()
    if (has_weights or (out / "config.json").exists()) and not (out / RECORD_FILE).exists():  # even with --overwrite
        raise ConfigError(f"{out} holds a model that train-draft has not written; choose another folder")
    return out


def _prompts(asked: TrainingSettings, checkpoint: Checkpoint, lengths: Lengths, workspace: Workspace) -> Prompts:
    """A resumed run keeps those that it has read, since a folder of traffic changes."""
    if asked.data is None:
        return OwnPrompts(checkpoint, lengths.prompt, asked.seed)
    if "prompts" not in workspace:
        read = GivenPrompts.read(asked.data, checkpoint, lengths.prompt, asked.seed, _READING_SHARE * asked.seconds)
        workspace.save("prompts", read.tensors())
    return GivenPrompts.from_tensors(workspace.load("prompts")[0])
