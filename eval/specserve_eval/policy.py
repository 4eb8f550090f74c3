"""The gate that a server demands. A run meets it if its plan is at least as strict in every respect."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specserve.files.traffic import is_traffic
from specserve.models.checkpoint import Checkpoint
from specserve.server.settings import ChatSettings
from specserve_eval.own_text import OwnText
from specserve_eval.record import Run
from specserve_eval.results import Verdict
from specserve_eval.rule import POOLED, Rule
from specserve_eval.settings import DEFINITION_SUFFIXES, RETRIEVAL, ROW_SUFFIXES, GateSettings, TaskSpec
from specserve_eval.statistics import Tally

if TYPE_CHECKING:
    from specserve_eval.tasks.task import Task

_UPPER_LIMITS = ("max_kl", "max_length_change", "max_cut_off", "max_changed", "retrieval_margin")


@dataclass(frozen=True)
class _Demand:
    name: str
    spec: TaskSpec
    source: str = "name"
    task: "Task | None" = None  # if its data is at hand, so that it can be known by its content


class Policy:
    def __init__(self, gate: str, checkpoint: Checkpoint, chat: ChatSettings, context: int) -> None:
        """`context` is what the model will be served with."""
        self.name, self.settings = gate, GateSettings.read(gate, {})
        self._checkpoint, self._chat, self._context = checkpoint, chat, context
        self._demands = [*map(self._demand, self.settings.all_tasks)]

    def shortfalls(self, run: Run) -> list[str]:
        """In words. There are none if the run's plan is strict enough, whatever its verdict."""
        plan, settings = run["plan"], self.settings
        found = [*self._of_guards(plan), *(line for demand in self._demands for line in self._of_task(demand, run))]
        labelled = [name for name, entry in plan["tasks"].items() if not entry.get("unlabelled")]
        if labelled and plan["margin"] > settings.margin:
            found.insert(0, f"its margin is {plan['margin']:g} points, not {settings.margin:g}")
        if not found and not self._holds_without_other_tasks(run):
            found.append(f"its further tasks share the margin, so a loss on those of {self.name} could be hidden")
        return found

    def _of_guards(self, plan: Mapping[str, Any]) -> Iterator[str]:
        settings = self.settings
        for name in _UPPER_LIMITS:  # a plan states only the limits that it has a use for
            if plan.get(name, 0) > getattr(settings, name):
                yield f"its {name} is {plan[name]:g}, not {getattr(settings, name):g}"
        least = {
            "guard_prompts": settings.guard_prompts,
            "guard_samples": settings.guard_samples if "guard_samples" in plan else 0,
            "long_document_tokens": min(settings.long_document_tokens, self._context),
        }
        for name, wanted in least.items():
            if plan.get(name, 0) < wanted:
                yield f"its {name} is {plan.get(name, 0)}, not {wanted}"
        if settings.guard_text and (fault := self._of_guard_text(settings.guard_text, plan)):
            yield fault

    def _of_guard_text(self, source: str, plan: Mapping[str, Any]) -> str | None:
        if not (judged := plan.get("guard_text")):
            return "it has no guard_text"
        count = plan.get("guard_samples", self.settings.guard_samples)
        wanted = OwnText.read(source, count, self._checkpoint, plan["context"], self._chat).describe()
        if is_traffic(Path(source).expanduser()):  # it changes all the time
            enough = min(wanted["samples"], self.settings.guard_samples)
            return (
                None if judged["samples"] >= enough else f"its guard_text has {judged['samples']} texts, not {enough}"
            )
        return None if judged == wanted else f"its guard_text is not {source}"

    def _demand(self, spec: TaskSpec) -> _Demand:
        path, settings = Path(spec.name).expanduser(), self.settings
        if is_traffic(path):
            return _Demand(path.absolute().name, spec, "traffic")
        is_file = path.is_file() or path.suffix.lower() in (*ROW_SUFFIXES, *DEFINITION_SUFFIXES)
        has_data = (
            settings.data_dir and Path(settings.data_dir).expanduser().is_dir() and spec.name.lower() != RETRIEVAL
        )
        if not (is_file or has_data):
            return _Demand(spec.name, spec)
        from specserve_eval.tasks import load_tasks  # lm-eval takes seconds to import

        can_chat, data_dir = self._checkpoint.tokenizer.has_chat_template, settings.data_dir if has_data else None
        (task,) = load_tasks([spec], data_dir, can_chat, max_tokens=settings.max_tokens)
        return _Demand(task.name, spec, task.source, task)

    def _of_task(self, demand: _Demand, run: Run) -> Iterator[str]:
        plan, spec, entries = run["plan"], demand.spec, run["plan"]["tasks"]
        if spec in self.settings.optional_tasks:
            if "left_out_tasks" not in plan and demand.name.lower() in map(str.lower, plan.get("left_out", ())):
                return  # the first release did not record how it was tried
            entries = entries | plan.get("left_out_tasks", {})
        if (name := _name_in(entries, demand)) is None:
            yield f"it lacks the task {demand.name}"
            return
        entry = entries[name]
        if name == RETRIEVAL and "retrieval_margin" in plan and spec not in self.settings.optional_tasks:
            yield f"it has {name} only as an optional task, with a wider margin"
        if not _is_the_same(demand, entry):
            yield f"its task {name} has other items or settings"
        if usual := entry.get("usual_max_tokens"):  # more would only cut off fewer replies
            given, least = (
                entry["options"].get("max_tokens", usual),
                spec.max_tokens or self.settings.max_tokens or usual,
            )
            if given < least:
                yield f"its max_tokens in {name} is {given}, not {least}"
        # The first release did not record how many items there were.
        available = entry.get("available", math.inf if "--max-items" in run["flags"] else entry["items"])
        wanted = min(available, spec.max_items or math.inf, self.settings.max_items or math.inf)
        if entry["items"] < wanted:
            yield f"it has only {entry['items']} items of {name}"

    def _holds_without_other_tasks(self, run: Run) -> bool:
        """Among several tasks each has twice the margin, so an easy further task could hide a loss."""
        plan, parts = run["plan"], run["candidate"]["parts"]
        results = {task["name"]: task for task in run.get("tasks", ()) if task["verdict"] and task["name"] != POOLED}
        labelled = {name for name in results if not plan["tasks"][name].get("unlabelled")}
        own = {_name_in(plan["tasks"], demand) for demand in self._demands}
        if "kv_compression" in parts or "float8" in parts.get("kv_cache_dtype", ""):  # every gate adds it then
            own.add(RETRIEVAL)
        demanded = sorted(labelled & own)
        if labelled <= own or not demanded or 2 * plan["margin"] <= self.settings.margin:
            return True
        tallies = {name: Tally(*(results[name][key] for key in ("items", "gained", "lost"))) for name in demanded}
        is_whole = all(results[name]["items"] == results[name]["planned_items"] for name in demanded)
        least = {RETRIEVAL: plan.get("retrieval_margin", 0) / 100}
        return Rule(demanded, self.settings.margin / 100, least_margins=least).look(tallies, is_whole) == Verdict.PASS


def _has_content(demand: _Demand, entry: Mapping[str, Any]) -> bool:
    task = demand.task
    return bool(task and (entry["sha256"] == task.digest or entry.get("content_sha256") == task.content_digest))


def _name_in(entries: Mapping[str, Any], demand: _Demand) -> str | None:
    by_content = (name for name, entry in entries.items() if _has_content(demand, entry))
    return next(by_content, None) or next((name for name in entries if name.lower() == demand.name.lower()), None)


def _is_the_same(demand: _Demand, entry: Mapping[str, Any]) -> bool:
    if demand.task:
        return _has_content(demand, entry)
    options = demand.spec.options() | {"max_tokens": None}
    if "options" not in entry:  # a run of the first release
        return all(str(entry.get(key, value)).lower() == str(value).lower() for key, value in options.items())
    return bool(entry["source"] == demand.source and entry["options"] | {"max_tokens": None} == options)
