"""The figures of a result as plain text in rows, which every format lays out in its own way."""

from itertools import takewhile
from typing import NamedTuple

from specserve.config.limits import size_text
from specserve_eval.results import (
    CUT_OFF_UNIT,
    SAME_RESULT,
    ChangedAnswer,
    Comparison,
    Estimate,
    GateResult,
    GuardResult,
    TaskResult,
    VariantResult,
)
from specserve_eval.rule import POOLED

INTERVALS = "Accuracy is in points. Brackets hold 92% intervals, which are those of the gate's final test."
_NOTHING = "-"
_UNLABELLED_HEADINGS = ["Task", "Prompts", "Changed", "Share, %", "Limit, %", "Verdict"]
_SHOWN_ITEMS, _SHOWN_CHARACTERS = 5, 160


class Table(NamedTuple):
    title: str
    headings: list[str]
    rows: list[list[str]]

    def without_empty_columns(self) -> "Table":
        kept = [index for index in range(len(self.headings)) if any(row[index] != _NOTHING for row in self.rows)]
        return Table(self.title, [self.headings[i] for i in kept], [[row[i] for i in kept] for row in self.rows])


def of_gate(result: GateResult) -> list[Table]:
    headings = ["Task", "Items", "Baseline", "Candidate", "Difference", "Margin", "Gained, lost", "Recovery", "Verdict"]
    accuracy = [
        [
            task.name,
            _items(task),
            _figure(task.baseline.value if task.baseline else None, ".2f"),
            _figure(task.candidate.value, ".2f") if task.baseline else _estimate(task.candidate, ".2f"),
            _estimate(task.difference, "+.2f"),
            _figure(task.margin, "g"),
            _flips(task),
            _figure(task.recovery, ".1%"),
            task.verdict or _NOTHING,
        ]
        for task in result.tasks
        if task.candidate and task.metric != SAME_RESULT
    ]
    unlabelled = [
        [task.name, _items(task), f"{task.lost}", _changed_percent(task), _figure(task.margin, "g"), task.verdict]
        for task in result.tasks
        if task.verdict and task.metric == SAME_RESULT
    ]
    others = [
        [f"{task.name}: {metric}", *(_figure(task.metrics.get(role, {}).get(metric), ".5g") for role in _ROLES)]
        for task in result.tasks
        for metric in task.metrics.get("candidate", ())
        if not (task.candidate and metric == task.metric)
    ]
    others += [
        [f"{task.name}: replies cut off", *(_figure(task.cut_off.get(role), "d") for role in _ROLES)]
        for task in result.tasks
        if task.cut_off
    ]
    if result.perplexity:
        others.append(["guard passages: perplexity", *(_figure(result.perplexity[role], ".5g") for role in _ROLES)])
    guards = [
        [guard.name, guard_figure(guard), guard.unit, f"{guard.limit:g}", guard.verdict] for guard in result.guards
    ]
    return _filled(
        Table("Accuracy", headings, accuracy),
        Table("Results that differ from the baseline's", _UNLABELLED_HEADINGS, unlabelled),
        Table("Guards", ["Guard", "Measured", "Unit", "Limit", "Verdict"], guards),
        Table("Other metrics", ["Metric", "Baseline", "Candidate"], others),
    )


def of_comparison(comparison: Comparison) -> list[Table]:
    baseline, variants = comparison.baseline, comparison.variants
    gates = [gate for variant in variants if (gate := variant.gate)]
    overview = [[baseline.name, "baseline", _NOTHING, _figure(gates[0].perplexity["baseline"], ".4g"), _NOTHING]]
    overview += [
        [
            variant.name,
            gate.verdict,
            guard_figure(gate.guards[0]),
            _figure(gate.perplexity["candidate"], ".4g"),
            _estimate(gate.guards[1].estimate, "+z.0f"),
        ]
        for variant, gate in zip(variants, gates, strict=True)
    ]
    for row, model in zip(overview, (baseline, *variants), strict=True):
        row += [size_text(model.weight_bytes), f"{model.kv_bytes_per_token / 1024:g} KiB"]
    headings = ["Model", "Verdict", "KL, nats a token", "Perplexity", "Answer length, %", "Weights", "KV a token"]
    if "guard_text" in gates[0].plan:
        headings.insert(3, gates[0].guards[2].name)
        for row, figure in zip(overview, [_NOTHING, *(guard_figure(gate.guards[2]) for gate in gates)], strict=True):
            row.insert(3, figure)
    by_task = zip(*(gate.tasks for gate in gates), strict=True)
    return _filled(
        Table("Overview", headings, overview),
        *(_task_table(comparison, results) for results in by_task),
        *(_speed_table(comparison, index) for index in range(len(baseline.speeds))),
    )


def conclusions(comparison: Comparison) -> list[str]:
    """Which variant is the fastest that passes."""
    if not any(comparison.fastest_passing.values()):
        return [f"No variant passes; keep {comparison.baseline.name}."]
    lines = []
    for index, (workload, name) in enumerate(comparison.fastest_passing.items()):
        ratio = _speed_ratio(next(one for one in comparison.variants if one.name == name), comparison.baseline, index)
        remark = "" if ratio >= 1 else f", so {comparison.baseline.name} is faster still"
        lines.append(f"Fastest that passes on {workload}: {name}, at {ratio:.2f}x the baseline's speed{remark}.")
    return lines


def context(result: GateResult) -> list[str]:
    lines = [f"Left out {name}: {why}." for name, why in result.plan["left_out"].items()]
    refused = {name: entry.get("refused") for name, entry in result.plan["tasks"].items()}
    lines += [
        f"Left out {count} requests of {name} that the model cannot take." for name, count in refused.items() if count
    ]
    return [*lines, *(["It stopped early."] if result.stopped_early else [])]


def notes(result: GateResult, quotes_traffic: bool) -> dict[str, list[str]]:
    """Lines of plain text under their headings."""
    lost = sum(task.lost or 0 for task in result.tasks if task.name != POOLED)
    private = [name for name, entry in result.plan["tasks"].items() if entry.get("source") == "traffic"]
    shown = [item for item in result.lost_items if quotes_traffic or item.task not in private][:_SHOWN_ITEMS]
    sections = {
        "Why each guard held or tripped": [guard.explanation for guard in result.guards if guard.explanation],
        f"Lost items ({len(shown)} of {lost})": [*map(_lost_item, shown)],
        "Earlier verdicts on these weights": [earlier.summary for earlier in result.earlier],
    }
    return {heading: lines for heading, lines in sections.items() if lines}


def _lost_item(item: ChangedAnswer) -> str:
    """A prompt has its question at its end. As literals, texts bring no control character to a terminal."""
    prompt = item.prompt if len(item.prompt) <= _SHOWN_CHARACTERS else f"...{item.prompt[-_SHOWN_CHARACTERS:]}"
    before, after = _where_they_differ(item.baseline, item.candidate)
    expected = f" Expected: {item.expected[:_SHOWN_CHARACTERS]!r}." if item.expected else ""
    return f"{item.task}: {prompt!r}.{expected} Baseline: {before!r}. Candidate: {after!r}."


def _where_they_differ(*texts: str) -> list[str]:
    shared = sum(1 for _ in takewhile(lambda pair: len(set(pair)) == 1, zip(*texts, strict=False)))
    start = max(0, shared - _SHOWN_CHARACTERS // 2)
    end = start + _SHOWN_CHARACTERS
    return [("..." if start else "") + text[start:end] + ("..." if len(text) > end else "") for text in texts]


def guard_figure(guard: GuardResult) -> str:
    if guard.unit == CUT_OFF_UNIT:
        return f"{guard.estimate.value:.1f}"
    return _estimate(guard.estimate, "+.1f" if guard.unit.startswith("%") else ".4f")


_ROLES = ("baseline", "candidate")


def _task_table(comparison: Comparison, results: tuple[TaskResult, ...]) -> Table:
    first = results[0]
    title = f"{first.name}: {first.metric} on {first.items} items"
    names = [comparison.baseline.name, *(variant.name for variant in comparison.variants)]
    if first.candidate is None:
        values = [first.metrics["baseline"], *(result.metrics["candidate"] for result in results)]
        rows = [[_figure(value, ".5g") for value in own.values()] for own in values]
        headings = ["Model", *values[0]]
    else:
        title += f", in points, margin {first.margin:g}"
        rows = [[_estimate(first.baseline, ".1f"), *[_NOTHING] * 4]]
        rows += [
            [
                _estimate(result.candidate, ".1f"),
                _estimate(result.difference, "+.1f"),
                _flips(result),
                _figure(result.recovery, ".1%"),
                result.verdict or _NOTHING,
            ]
            for result in results
        ]
        headings = ["Model", "Accuracy", "Difference", "Gained, lost", "Recovery", "Verdict"]
    return Table(title, headings, [[name, *row] for name, row in zip(names, rows, strict=True)])


def _speed_table(comparison: Comparison, index: int) -> Table:
    rows = [
        [
            model.name,
            f"{(speed := model.speeds[index]).tokens_per_second:.1f}",
            f"{min(speed.rounds):.1f} to {max(speed.rounds):.1f}" if len(speed.rounds) > 1 else _NOTHING,
            f"{_speed_ratio(model, comparison.baseline, index):.2f}x",
            f"{speed.ttft_p50:.3f} s",
            f"{speed.latency_p99:.2f} s",
            _figure(speed.draft_acceptance, ".0%"),
            _figure(speed.cost_per_million_tokens, ".3g"),
        ]
        for model in (comparison.baseline, *comparison.variants)
    ]
    headings = [
        "Model",
        "Tokens/s",
        "Rounds, tokens/s",
        "Speed",
        "TTFT P50",
        "Latency P99",
        "Drafts accepted",
        "Cost of 1M tokens",
    ]
    return Table(f"Speed on {comparison.baseline.speeds[index].workload}", headings, rows)


def _speed_ratio(model: VariantResult, baseline: VariantResult, index: int) -> float:
    return model.speeds[index].tokens_per_second / baseline.speeds[index].tokens_per_second


def _filled(*tables: Table) -> list[Table]:
    return [table.without_empty_columns() for table in tables if table.rows]


def _figure(value: float | None, spec: str) -> str:
    return _NOTHING if value is None else format(value, spec)


def _estimate(estimate: Estimate | None, spec: str) -> str:
    return _NOTHING if estimate is None else f"{estimate.value:{spec}} [{estimate.low:{spec}}, {estimate.high:{spec}}]"


def _flips(task: TaskResult) -> str:
    return _NOTHING if task.gained is None else f"{task.gained}, {task.lost}"


def _items(task: TaskResult) -> str:
    return f"{task.items}" if task.items == task.planned_items else f"{task.items} of {task.planned_items}"


def _changed_percent(task: TaskResult) -> str:
    same = task.candidate
    return _estimate(same and Estimate(100 - same.value, 100 - same.high, 100 - same.low), ".1f")
