"""The tasks of a gate: lm-eval's own, users' YAML definitions, and files of prompts and answers."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve.files.traffic import RequestKey
from specserve_eval.rule import POOLED
from specserve_eval.settings import TaskSpec
from specserve_eval.tasks import answer_file, definitions, retrieval
from specserve_eval.tasks.task import Task, blaming

logger = logging.getLogger(__name__)


def load_tasks(
    specs: Sequence[TaskSpec],
    data_dir: str | None,
    can_chat: bool,
    make_retrieval: Callable[[], list[Any]] | None = None,
) -> list[Task]:
    folder = None if data_dir is None else Path(data_dir).expanduser()
    if folder and not folder.is_dir():
        raise ConfigError(f"data_dir {folder} is not a folder")
    tasks: list[Task] = []
    seen: dict[str, str] = {}
    for spec in specs:
        with blaming(spec.name), definitions.quietly():
            if make_retrieval and spec.name.lower() == retrieval.NAME:
                task = _task(retrieval.NAME, make_retrieval(), spec, can_chat)
            else:
                task = _load(spec, folder, can_chat)
        if task.name in (POOLED, *(other.name for other in tasks)):
            raise ConfigError(f"two tasks have the name {task.name}")
        _drop_repeats(task, seen)
        tasks.append(task)
    return tasks


def _drop_repeats(task: Task, seen: dict[str, str]) -> None:
    """An item that is asked twice is no more evidence. `seen` has the task of each item so far."""
    fresh = []
    for number in task.order:
        if task.item_digests[number] not in seen:
            seen[task.item_digests[number]] = task.name
            fresh.append(number)
    if not fresh:
        raise ConfigError(f"the task {task.name} has only items that {seen[task.item_digests[0]]} has too")
    if len(fresh) < len(task.order):
        logger.warning("%d items of %s are repeats, and count only once", len(task.order) - len(fresh), task.name)
    task.order = fresh


def _load(spec: TaskSpec, data_dir: Path | None, can_chat: bool) -> Task:
    path = Path(spec.name).expanduser()
    if spec.chat and not can_chat:
        raise ConfigError(f"the task {spec.name} has chat: true, but the model has no chat template")
    if path.suffix.lower() in answer_file.SUFFIXES:
        return _task(path.stem, [answer_file.load(path, spec)], spec, can_chat)
    if spec.match:
        raise ConfigError(f"match is for files of prompts and answers; {spec.name} has its own metrics")
    if path.suffix.lower() in (".yaml", ".yml"):
        return _task(*definitions.load_file(path, data_dir), spec, can_chat)
    if path.is_dir() and any(RequestKey.of_file(file.name) for file in path.iterdir()):
        raise ConfigError(f"{path} is recorded traffic, which has no right answers; give it to --guard-text")
    if path.is_file() or path.suffix.lower() in (".xlsx", ".xls", ".ods", ".txt", ".parquet"):
        raise ConfigError(f"{path} is not a kind of task file; save it as .csv, .tsv, .jsonl, .json or .yaml")
    return _task(*definitions.load_stock(spec.name, data_dir), spec, can_chat)


def _task(name: str, members: Sequence[Any], spec: TaskSpec, can_chat: bool) -> Task:
    """Outside its template a chat model may end its turn at once, and so get every generated answer wrong."""
    by_default = can_chat and members[0].OUTPUT_TYPE == "generate_until"
    return Task(name, members, spec, by_default if spec.chat is None else spec.chat)
