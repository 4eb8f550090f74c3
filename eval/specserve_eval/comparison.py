"""A baseline and its variants on the same items and the same workloads."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from specserve.bench.prompt_file import read_prompts
from specserve.bench.workloads import PROMPT_FILE_MAX_TOKENS, Workload, standard_workload
from specserve.config.checks import integer, number
from specserve.errors import ConfigError, GateError
from specserve.process import host
from specserve_eval import findings
from specserve_eval.baseline import as_baseline
from specserve_eval.gate import Location, announced, split_settings, workbench
from specserve_eval.guards import Guards
from specserve_eval.plan import Plan
from specserve_eval.record import earlier_verdicts, record_path
from specserve_eval.results import Comparison, GateResult, VariantResult, Verdict
from specserve_eval.speed import time_in_turns
from specserve_eval.subject import Item, Subject
from specserve_eval.trial import Trial, check_comparable
from specserve_eval.variant_names import Variant, read_variant, short_name

logger = logging.getLogger(__name__)

MAX_VARIANTS = 8
DEFAULT_WORKLOADS = ("chat", "load")


def compare(
    baseline: Location,
    variants: Sequence[Variant] | Variant,
    *,
    gate: Location | None = None,
    workloads: Sequence[str] | str | None = None,
    prompts: Location | None = None,
    rounds: int = 3,
    hourly_price: float | None = None,
    use_cache: bool = True,
    use_tqdm: bool = True,
    **settings: Any,
) -> Comparison:
    """The settings are a gate file's keys, and the engine flags. Those that change numbers spare the baseline."""
    terms, shared, chat = split_settings(baseline, gate, settings)
    listed = list(variants) if isinstance(variants, list | tuple) else [variants]
    if not 1 <= len(listed) <= MAX_VARIANTS:
        raise ConfigError(f"compare takes from 1 to {MAX_VARIANTS} variants, got {len(listed)}")
    named = [(short_name(shared.model), as_baseline(shared, shared.model, shared.revision))]
    named += [read_variant(variant, shared) for variant in listed]  # type: ignore[arg-type]
    timed = _workloads(workloads, prompts)
    rounds = integer("rounds", rounds, 1, 100)
    price = None if hourly_price is None else number("hourly_price", hourly_price, 0, 1e9)

    with workbench(terms, chat, use_cache, use_tqdm) as (stage, store):
        names = _distinct([name for name, _ in named])
        subjects = [Subject(name, config, stage, store) for name, (_, config) in zip(names, named, strict=True)]
        reference, *tested = subjects
        for subject in tested:
            check_comparable(subject, reference)
        plan = announced(Plan.make(terms, subjects))
        # First, since it is the short part: a setting or a workload that does not fit shows before hours have passed.
        results = [
            VariantResult(subject.name, weight_bytes, subject.plan.kv_bytes_per_token() * subject.plan.ranks, speeds)
            for subject, (weight_bytes, speeds) in zip(
                subjects, time_in_turns(subjects, timed, rounds, price), strict=True
            )
        ]
        plan = plan.screened(reference)
        guards = Guards(plan, reference)
        for task in plan.tasks:
            for batch in plan.in_batches(plan.items(task)):
                reference.score(batch, plan.total)
        changed: list[list[Item]] = []
        for index, subject in enumerate(tested, 1):
            trial = Trial(plan, guards, reference, subject)
            judged = _with_earlier_verdicts(trial.run(may_stop_early=False), named[index][1].model)
            results[index] = replace(results[index], gate=judged)
            changed.append(findings.changed_items(trial.paired, reference, subject))
            subject.write_answers(changed[-1])
        reference.write_answers([item for items in changed for item in items])  # last, to load it once at most
        for index, (subject, items) in enumerate(zip(tested, changed, strict=True), 1):
            results[index] = replace(results[index], changed=findings.changed_answers(items, reference, subject))

    fastest = {workload.name: _fastest_passing(results, index) for index, workload in enumerate(timed)}
    machine = f"{reference.identity.backend}, {shared.threads or host.usable_cores()} threads"
    return Comparison(results[0], results[1:], fastest, machine, datetime.now(UTC).isoformat(timespec="seconds"))


def _with_earlier_verdicts(result: GateResult, model: str) -> GateResult:
    try:
        return replace(result, earlier=earlier_verdicts(record_path(model, None), result))
    except GateError as error:  # a comparison needs no record, and has taken long
        logger.warning("%s", error)
        return result


def _workloads(names: Sequence[str] | str | None, prompts: Location | None) -> list[Workload]:
    given = [names] if isinstance(names, str) else names or ()
    asked = dict.fromkeys(name.strip().lower() for entry in given for name in entry.split(","))
    workloads = [standard_workload(name) for name in asked or (() if prompts else DEFAULT_WORKLOADS)]
    if prompts:
        path = Path(prompts).expanduser()
        workloads.append(Workload(path.name, read_prompts(path), PROMPT_FILE_MAX_TOKENS, 1))
    return workloads


def _distinct(names: list[str]) -> list[str]:
    distinct: list[str] = []
    for name in names:
        numbered = (name if count == 1 else f"{name} ({count})" for count in range(1, len(names) + 1))
        distinct.append(next(option for option in numbered if option not in distinct))
    return distinct


def _fastest_passing(results: list[VariantResult], workload: int) -> str | None:
    passing = [result for result in results if result.gate and result.gate.verdict == Verdict.PASS]
    return max(passing, key=lambda result: result.speeds[workload].tokens_per_second).name if passing else None
