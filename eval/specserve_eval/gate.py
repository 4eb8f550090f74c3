"""The whole of a gate run. Whatever can be refused is refused before the slow part."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from specserve.checkpoint.folder import read_json
from specserve.config.checks import text
from specserve.config.engine import EngineConfig
from specserve.errors import CheckpointError, ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.quantization.record import RECORD_FILE as QUANTIZATION_RECORD
from specserve.server.settings import ChatSettings, split_chat_settings
from specserve_eval import record as records
from specserve_eval.baseline import as_baseline, origin
from specserve_eval.front_end import FrontEnd
from specserve_eval.guards import Guards
from specserve_eval.own_text import OwnText
from specserve_eval.plan import Plan, check_requests, default_context
from specserve_eval.results import GateResult
from specserve_eval.settings import GateSettings
from specserve_eval.stage import Stage
from specserve_eval.store import Store
from specserve_eval.subject import Subject
from specserve_eval.tasks import load_tasks
from specserve_eval.trial import Trial, check_comparable, score_alone

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
_REPEATED_FLAGS = ("tasks", "data_dir", "margin", "max_items", "guard_text", "max_changed", "max_tokens")


def evaluate(
    candidate: Location,
    baseline: Location | None = None,
    *,
    gate: Location | None = None,
    record: Location | None = None,
    baseline_revision: str | None = None,
    use_cache: bool = True,
    use_tqdm: bool = True,
    **settings: Any,
) -> GateResult:
    """Judges a hub id or a folder against a baseline. The settings are a gate file's keys, and flags of `serve`."""
    terms, config, chat = split_settings(candidate, gate, settings)
    if baseline_revision and baseline is None:
        raise ConfigError("baseline_revision needs a baseline")
    with workbench(terms, chat, use_cache, use_tqdm) as (stage, store):
        tested = Subject("candidate", config, stage, store)
        if baseline is None:
            reference_config = origin(config, tested.plan.checkpoint)
        else:
            reference_config = as_baseline(config, text("baseline", baseline), baseline_revision)
        if reference_config is None:
            return score_alone(Plan.make(terms, [tested]), tested)

        reference = Subject("baseline", reference_config, stage, store)
        logger.info("Judging %s against %s", tested.identity.model, reference.identity.model)
        check_comparable(tested, reference)
        _warn_of_calibration(terms, tested.plan.checkpoint)
        path = records.record_path(config.model, record)
        records.check_writable(path)
        plan = announced(Plan.make(terms, [reference, tested])).screened(reference)
        flags = _flags(reference_config, gate, settings)
        records.note_start(path, flags, plan.describe(tested, reference), tested.identity, reference.identity)
        result = Trial(plan, Guards(plan, reference), reference, tested).run(may_stop_early=True)
    records.note_result(path, flags, result)
    return replace(result, record=str(path), earlier=records.earlier_verdicts(path, result))


def _flags(baseline: EngineConfig, gate: Location | None, settings: Mapping[str, Any]) -> list[str]:
    """The words of `specserve eval` that ask for this baseline and this gate again, as far as flags can."""
    # One that has an adapter, or an adapter's prompts, cannot be named. It is found again in the same way.
    is_plain = not (baseline.lora_modules or baseline.tokenizer or baseline.chat_template)
    named = {"baseline": baseline.model, "baseline_revision": baseline.revision} if is_plain else {}
    asked: dict[str, Any] = {**named, "gate": gate}
    asked |= {name: settings.get(name) for name in _REPEATED_FLAGS}
    words = []
    for name, value in asked.items():
        for entry in value if isinstance(value, list | tuple) else [value]:
            if entry is not None:
                words += [f"--{name.replace('_', '-')}", str(entry["name"] if isinstance(entry, Mapping) else entry)]
    return words


def check_gate(
    model: str, revision: str | None, gate: str, settings: Mapping[str, Any], chosen_on: str | None = None
) -> None:
    """Raises now what a gate on a variant of this model would raise about its settings, tasks and text.

    `chosen_on` is the text by which the variant will be chosen among others.
    """
    (terms, _, chat), checkpoint = split_settings(model, gate, settings), Checkpoint(model, revision)
    if chosen_on and _is_a_task(chosen_on, terms):
        raise ConfigError(
            f"{chosen_on} is both the calibration text and a task, so the variant would be chosen on the items that "
            "judge it; calibrate on other text"
        )
    tasks = load_tasks(
        terms.all_tasks, terms.data_dir, checkpoint.tokenizer.has_chat_template, max_tokens=terms.max_tokens
    )
    context = default_context(terms, checkpoint.model_config.rope.max_positions)
    check_requests(tasks, terms, FrontEnd(checkpoint, chat, context))
    if terms.guard_text:
        OwnText.read(terms.guard_text, terms.guard_samples, checkpoint, context, chat)


def _is_a_task(source: str, terms: GateSettings) -> bool:
    paths = [Path(name).expanduser() for name in (source, *(spec.name for spec in terms.all_tasks))]
    return paths[0].exists() and any(path.exists() and path.samefile(paths[0]) for path in paths[1:])


def _warn_of_calibration(terms: GateSettings, checkpoint: Checkpoint) -> None:
    path = checkpoint.folder / QUANTIZATION_RECORD
    with suppress(CheckpointError):  # with --baseline, the record is not needed
        match read_json(path) if path.exists() else None:
            case {"calibration": {"source": str(source)}} if _is_a_task(source, terms):
                logger.warning("The candidate was calibrated on %s, so that task flatters it", source)


def split_settings(
    model: Location, gate: Location | None, settings: Mapping[str, Any]
) -> tuple[GateSettings, EngineConfig, ChatSettings]:
    chat, others = split_chat_settings(settings)
    own = {name: value for name, value in others.items() if name in GateSettings.names()}
    engine = {name: value for name, value in others.items() if name not in own}
    return GateSettings.read(gate, own), EngineConfig.from_settings({**engine, "model": model}), chat


def announced(plan: Plan) -> Plan:
    for line in plan.outlook():
        logger.info("%s", line)
    return plan


@contextmanager
def workbench(
    terms: GateSettings, chat: ChatSettings, use_cache: bool, show_progress: bool
) -> Iterator[tuple[Stage, Store]]:
    stage = Stage(show_progress, chat)
    has_own_text = terms.guard_text is not None or any(
        Path(spec.name).expanduser().exists() for spec in terms.all_tasks
    )
    with Store(on_disk=use_cache, is_private=has_own_text) as store:
        try:
            yield stage, store
        finally:
            stage.clear()
