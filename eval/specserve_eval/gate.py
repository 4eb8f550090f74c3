"""The whole of a gate run. Whatever can be refused is refused before the slow part."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from specserve.config.checks import text
from specserve.config.engine import EngineConfig
from specserve.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve_eval import record as records
from specserve_eval.baseline import as_baseline, origin
from specserve_eval.guards import Guards
from specserve_eval.own_text import OwnText
from specserve_eval.plan import DEFAULT_CONTEXT, Plan
from specserve_eval.results import GateResult
from specserve_eval.settings import GateSettings
from specserve_eval.stage import Stage
from specserve_eval.store import Store
from specserve_eval.subject import Subject
from specserve_eval.tasks import load_tasks
from specserve_eval.trial import Trial, check_comparable, score_alone

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]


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
    """Judges a hub id or a folder against a baseline. The settings are a gate file's keys, and the engine flags."""
    terms, config = split_settings(candidate, gate, settings)
    if baseline_revision and baseline is None:
        raise ConfigError("baseline_revision needs a baseline")
    with workbench(terms, use_cache, use_tqdm) as (stage, store):
        tested = Subject("candidate", config, stage, store)
        if baseline is None:
            reference_config = origin(config, tested.plan.checkpoint)
        else:
            reference_config = as_baseline(config, text("baseline", baseline), baseline_revision)
        if reference_config is None:
            return score_alone(Plan.make(terms, [tested]), tested)

        logger.info("Judging %s against %s", config.model, reference_config.model)
        reference = Subject("baseline", reference_config, stage, store)
        check_comparable(tested, reference)
        path = records.record_path(config.model, record)
        records.check_writable(path)
        plan = announced(Plan.make(terms, [reference, tested])).screened(reference)
        flags = _flags(reference_config, gate, settings)
        records.note_start(path, flags, plan.describe(tested, reference), tested.identity, reference.identity)
        result = Trial(plan, Guards(plan, reference), reference, tested).run(may_stop_early=True)
    records.note_result(path, flags, result)
    return replace(result, record=str(path))


def _flags(baseline: EngineConfig, gate: Location | None, settings: Mapping[str, Any]) -> list[str]:
    """The words of `specserve eval` that ask for this baseline and this gate again, as far as flags can."""
    asked: dict[str, Any] = {"baseline": baseline.model, "baseline_revision": baseline.revision, "gate": gate}
    asked |= {name: settings.get(name) for name in ("tasks", "data_dir", "margin", "max_items", "guard_text")}
    words = []
    for name, value in asked.items():
        for entry in value if isinstance(value, list | tuple) else [value]:
            if entry is not None:
                words += [f"--{name.replace('_', '-')}", str(entry["name"] if isinstance(entry, Mapping) else entry)]
    return words


def check_gate(model: str, revision: str | None, gate: str, settings: Mapping[str, Any]) -> None:
    """Raises now what a gate on a variant of this model would raise about its settings, tasks and text."""
    terms, checkpoint = GateSettings.read(gate, settings), Checkpoint(model, revision)
    load_tasks([*terms.tasks, *terms.optional_tasks], terms.data_dir, checkpoint.tokenizer.has_chat_template)
    if terms.guard_text:
        OwnText.read(terms.guard_text, terms.guard_samples, checkpoint, DEFAULT_CONTEXT)


def split_settings(
    model: Location, gate: Location | None, settings: Mapping[str, Any]
) -> tuple[GateSettings, EngineConfig]:
    own = {name: value for name, value in settings.items() if name in GateSettings.names()}
    engine = {name: value for name, value in settings.items() if name not in own}
    return GateSettings.read(gate, own), EngineConfig.from_settings({**engine, "model": model})


def announced(plan: Plan) -> Plan:
    for line in plan.outlook():
        logger.info("%s", line)
    return plan


@contextmanager
def workbench(terms: GateSettings, use_cache: bool, show_progress: bool) -> Iterator[tuple[Stage, Store]]:
    stage = Stage(show_progress)
    with Store(on_disk=use_cache, is_private=terms.guard_text is not None) as store:
        try:
            yield stage, store
        finally:
            stage.clear()
