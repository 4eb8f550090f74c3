"""The settings of a gate. Flags, gate files and Python's keywords all follow from `GateSettings`' fields."""

import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self

from specserve.config.checks import boolean, choice, refuse_blank, refuse_unknown, text
from specserve.config.files import read_config
from specserve.config.setting import Setting, check_settings, declared, integer_in, number_in
from specserve.errors import ConfigError
from specserve.files.records import JSON_SUFFIXES
from specserve.files.traffic import is_traffic

MAX_TASKS = 64
MAX_GUARD_PROMPTS = 48
FEWEST_GUARD_SAMPLES = 4
MATCHES = ("contains", "exact", "last_number", "json", "tool_call")
RETRIEVAL, RETRIEVAL_ITEMS = "retrieval", 320  # the task that a lossy KV cache adds
ROW_SUFFIXES, DEFINITION_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES), (".yaml", ".yml")  # of tasks' files
_MOST_ITEMS = 10**7


def _trimmed(name: str, value: object) -> str:
    return text(name, value).strip()


def _task_name(name: str, value: object) -> str:
    return _trimmed(f"a task's {name}", value)


def _match(name: str, value: object) -> str:
    return choice(name, str(value).replace("-", "_"), MATCHES)


@dataclass
class TaskSpec:
    name: Annotated[str, Setting(_task_name)]  # of an lm-eval task, or the path of a file
    metric: Annotated[str | None, Setting(_trimmed)] = None
    filter: Annotated[str | None, Setting(_trimmed)] = None
    num_fewshot: Annotated[int | None, Setting(integer_in(0, 256))] = None
    max_items: Annotated[int | None, Setting(integer_in(1, _MOST_ITEMS))] = None
    chat: Annotated[bool | None, Setting(boolean)] = None
    match: Annotated[str | None, Setting(_match)] = None
    max_tokens: Annotated[int | None, Setting(integer_in(1, 2**20))] = None
    labels: Annotated[bool | None, Setting(boolean)] = None  # False ignores a file's answers

    def __post_init__(self) -> None:
        check_settings(self)

    def options(self) -> dict[str, Any]:
        """Those that are set, and that change how an item is asked or scored."""
        given = {name: value for name, value in vars(self).items() if name not in ("name", "max_items")}
        return {
            name: value.lower() if isinstance(value, str) else value
            for name, value in given.items()
            if value is not None
        }


def _task_specs(name: str, value: object) -> list[TaskSpec]:
    specs = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, TaskSpec):
            specs.append(entry)
        elif isinstance(entry, Mapping):
            refuse_unknown("setting of a task", entry, declared(TaskSpec))
            specs.append(TaskSpec(**{"name": "", **entry}))
        elif isinstance(entry, str | os.PathLike):
            names = [str(entry)] if os.path.exists(entry) else re.split("[,;]", str(entry))  # noqa: PTH110
            specs += [TaskSpec(task) for task in names if task.strip()]
        elif entry is not None:
            raise ConfigError(f"a task is a name, a path or a mapping with a name, got {reprlib.repr(entry)}")
    return specs


@dataclass
class GateSettings:
    """The defaults are in the preset `default`."""

    tasks: Annotated[
        list[TaskSpec],
        Setting(
            _task_specs,
            "A,B",
            "The tasks to evaluate: lm-eval task names, your own lm-eval YAML files, CSV or JSON Lines files of "
            "prompts or chats with or without answers, or a folder of recorded traffic.",
            repeatable=True,
        ),
    ]
    optional_tasks: Annotated[list[TaskSpec], Setting(_task_specs)]  # left out where the baseline is too weak for them
    margin: Annotated[
        float,
        Setting(
            number_in(0.01, 49, "points"),
            "POINTS",
            "The loss of accuracy, in percentage points, at which a variant fails. Default: the gate file's, or 2.",
        ),
    ]
    batch_items: Annotated[int, Setting(integer_in(1, 10**5))]
    max_kl: Annotated[float, Setting(number_in(0, 100))]
    max_length_change: Annotated[float, Setting(number_in(0, 10**4, "percent"))]
    guard_prompts: Annotated[int, Setting(integer_in(4, MAX_GUARD_PROMPTS))]
    long_document_tokens: Annotated[int, Setting(integer_in(64, 2**20))]
    max_items: Annotated[
        int | None,
        Setting(integer_in(1, _MOST_ITEMS), "N", "Evaluate at most this many items of each task, chosen at random."),
    ] = None
    data_dir: Annotated[
        str | None,
        Setting(text, "DIR", "Read the tasks from DIR/TASK/SPLIT.jsonl instead of downloading them from the hub."),
    ] = None
    guard_text: Annotated[
        str | None,
        Setting(
            text,
            "SOURCE",
            "Also hold the KL within its limit on your own text: a folder of recorded traffic, a text or JSON Lines "
            "file, or a hub data set.",
        ),
    ] = None
    guard_samples: Annotated[int, Setting(integer_in(FEWEST_GUARD_SAMPLES, 4096))] = 32  # of the user's own texts
    max_changed: Annotated[
        float,
        Setting(
            number_in(0.01, 99, "percent"),
            "PERCENT",
            "For prompts without answers: the share of replies with another result than the baseline's at which a "
            "variant fails.",
        ),
    ] = 10
    max_tokens: Annotated[
        int | None,
        Setting(
            integer_in(1, 2**20), "N", "The longest reply, reasoning included, in tasks that do not set their own."
        ),
    ] = None
    max_cut_off: Annotated[float, Setting(number_in(0, 100, "percent"))] = 20
    # Where retrieval is optional, it is there to catch a cache that forgets. Its few items can resolve no small loss.
    retrieval_margin: Annotated[float, Setting(number_in(0, 98, "points"))] = 10

    @property
    def all_tasks(self) -> list[TaskSpec]:
        return [*self.tasks, *self.optional_tasks]

    @classmethod
    def names(cls) -> list[str]:
        return list(declared(cls))

    @classmethod
    def read(cls, gate: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> Self:
        """`given` beats the file or preset `gate`, which beats the preset `default`."""
        refuse_unknown("setting", given, cls.names())
        stored = {} if gate is None else _read_file(text("gate", gate))
        settings: dict[str, Any] = {}
        for layer in (_read_file("default", is_preset=True), stored, given):
            if layer.get("tasks") is not None:
                settings["optional_tasks"] = []
            settings |= {name: value for name, value in layer.items() if value is not None}
        return cls(**settings)

    def __post_init__(self) -> None:
        check_settings(self)
        if not 1 <= len(self.tasks) + len(self.optional_tasks) <= MAX_TASKS:
            raise ConfigError(f"tasks must name from 1 to {MAX_TASKS} tasks")


def _read_file(name: str, is_preset: bool = False) -> dict[str, Any]:
    stored = read_config(name, "gate file", "configs/gates", only_bundled=is_preset)
    refuse_unknown("setting in the gate file", stored, GateSettings.names())
    refuse_blank(stored, ["guard_text"], name)
    folder = Path(name).expanduser().parent
    for key in ("tasks", "optional_tasks"):
        if stored.get(key) is not None:
            stored[key] = _task_specs(key, stored[key])
            for spec in stored[key]:
                is_beside = (folder / spec.name).is_file() or is_traffic(folder / spec.name)
                spec.name = str(folder / spec.name) if is_beside else spec.name
    if isinstance(stored.get("data_dir"), str) and (folder / stored["data_dir"]).is_dir():
        stored["data_dir"] = folder / stored["data_dir"]
    if isinstance(stored.get("guard_text"), str) and (folder / stored["guard_text"]).exists():
        stored["guard_text"] = folder / stored["guard_text"]
    return stored
