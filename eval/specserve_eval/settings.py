"""The settings of a gate. Flags, gate files and Python's keywords all arrive here, and are checked here."""

import os
import re
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from specserve.config.checks import boolean, choice, integer, number, optional_integer, refuse_unknown, text
from specserve.config.files import read_config
from specserve.errors import ConfigError

MAX_TASKS = 64
MAX_GUARD_PROMPTS = 48
MATCHES = ("contains", "exact", "last_number")
_MOST_ITEMS = 10**7


@dataclass
class TaskSpec:
    name: str  # of an lm-eval task, or the path of a file
    metric: str | None = None
    filter: str | None = None
    num_fewshot: int | None = None
    max_items: int | None = None
    chat: bool | None = None
    match: str | None = None
    max_tokens: int | None = None

    def __post_init__(self) -> None:
        self.name = text("a task's name", self.name).strip()
        self.metric = None if self.metric is None else text("metric", self.metric).strip()
        self.filter = None if self.filter is None else text("filter", self.filter).strip()
        self.num_fewshot = optional_integer("num_fewshot", self.num_fewshot, 0, 256)
        self.max_items = optional_integer("max_items", self.max_items, 1, _MOST_ITEMS)
        self.chat = None if self.chat is None else boolean("chat", self.chat)
        self.match = None if self.match is None else choice("match", str(self.match).replace("-", "_"), MATCHES)
        self.max_tokens = optional_integer("max_tokens", self.max_tokens, 1, 2**20)


@dataclass
class GateSettings:
    tasks: list[TaskSpec]
    optional_tasks: list[TaskSpec]  # left out where the baseline is too weak for them
    margin: float  # in points
    batch_items: int
    max_kl: float
    max_length_change: float  # in percent
    guard_prompts: int
    long_document_tokens: int
    max_items: int | None = None  # of each task
    data_dir: str | None = None

    @classmethod
    def names(cls) -> list[str]:
        return [setting.name for setting in fields(cls)]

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
        self.tasks, self.optional_tasks = _task_specs(self.tasks), _task_specs(self.optional_tasks)
        if not 1 <= len(self.tasks) + len(self.optional_tasks) <= MAX_TASKS:
            raise ConfigError(f"tasks must name from 1 to {MAX_TASKS} tasks")
        self.margin = number("margin (in points)", self.margin, 0.01, 49)
        self.batch_items = integer("batch_items", self.batch_items, 1, 10**5)
        self.max_kl = number("max_kl", self.max_kl, 0, 100)
        self.max_length_change = number("max_length_change (in percent)", self.max_length_change, 0, 10**4)
        self.guard_prompts = integer("guard_prompts", self.guard_prompts, 4, MAX_GUARD_PROMPTS)
        self.long_document_tokens = integer("long_document_tokens", self.long_document_tokens, 64, 2**20)
        self.max_items = optional_integer("max_items", self.max_items, 1, _MOST_ITEMS)
        self.data_dir = None if self.data_dir is None else text("data_dir", self.data_dir)


def _read_file(name: str, is_preset: bool = False) -> dict[str, Any]:
    stored = read_config(name, "gate file", "configs/gates", only_bundled=is_preset)
    refuse_unknown("setting in the gate file", stored, GateSettings.names())
    folder = Path(name).expanduser().parent
    for key in ("tasks", "optional_tasks"):
        if stored.get(key) is not None:
            stored[key] = _task_specs(stored[key])
            for spec in stored[key]:
                spec.name = str(folder / spec.name) if (folder / spec.name).is_file() else spec.name
    if isinstance(stored.get("data_dir"), str) and (folder / stored["data_dir"]).is_dir():
        stored["data_dir"] = folder / stored["data_dir"]
    return stored


def _task_specs(value: object) -> list[TaskSpec]:
    specs = []
    for entry in value if isinstance(value, list | tuple) else [value]:
        if isinstance(entry, TaskSpec):
            specs.append(entry)
        elif isinstance(entry, Mapping):
            refuse_unknown("setting of a task", entry, [setting.name for setting in fields(TaskSpec)])
            specs.append(TaskSpec(**{"name": "", **entry}))
        elif isinstance(entry, str | os.PathLike):
            names = [str(entry)] if os.path.isfile(entry) else re.split("[,;]", str(entry))  # noqa: PTH113
            specs += [TaskSpec(name) for name in names if name.strip()]
        elif entry is not None:
            raise ConfigError(f"a task is a name, a path or a mapping with a name, got {reprlib.repr(entry)}")
    return specs
