"""The tasks of a gate: lm-eval's own, users' YAML definitions, files of prompts or chats, and recorded traffic."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve.files.traffic import is_traffic
from specserve_eval.rule import POOLED
from specserve_eval.settings import DEFINITION_SUFFIXES, TaskSpec
from specserve_eval.tasks import answer_file, answer_items, definitions, request_items, retrieval, rows
from specserve_eval.tasks.lm_eval_task import LmEvalTask
from specserve_eval.tasks.request_task import RequestTask
from specserve_eval.tasks.task import Task, blaming

logger = logging.getLogger(__name__)


def load_tasks(
    specs: Sequence[TaskSpec],
    data_dir: str | None,
    can_chat: bool,
    make_retrieval: Callable[[], list[Any]] | None = None,
    max_tokens: int | None = None,
) -> list[Task]:
    """`max_tokens` is for the generated tasks that have none of their own."""
    folder = None if data_dir is None else Path(data_dir).expanduser()
    if folder and not folder.is_dir():
        raise ConfigError(f"data_dir {folder} is not a folder")
    tasks: list[Task] = []
    seen: dict[str, str] = {}
    for spec in specs:
        with blaming(spec.name), definitions.quietly():
            if make_retrieval and spec.name.lower() == retrieval.NAME:
                task = _task(retrieval.NAME, make_retrieval(), spec, can_chat, max_tokens)
                task.items_per_prefix = retrieval.QUESTIONS_PER_TEXT
            else:
                task = _load(spec, folder, can_chat, max_tokens)
        if (path := Path(spec.name).expanduser()).is_file() or is_traffic(path):
            task.source = "file" if path.is_file() else "traffic"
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


def _load(spec: TaskSpec, data_dir: Path | None, can_chat: bool, max_tokens: int | None) -> Task:
    path, generating = Path(spec.name).expanduser(), replace(spec, max_tokens=spec.max_tokens or max_tokens)
    if spec.chat and not can_chat:
        raise ConfigError(f"the task {spec.name} has chat: true, but the model has no chat template")
    if is_traffic(path):
        return RequestTask(path.absolute().name, request_items.items_of_traffic(path), generating)
    if path.suffix.lower() in rows.SUFFIXES:
        own = rows.read_rows(path)
        if answer_items.has_choices(own[0]) or not request_items.are_requests(own, spec):
            return _task(path.stem, [answer_file.load(path, own, spec)], spec, can_chat, max_tokens)
        items = request_items.items_of_rows(path, own, spec, is_chat=can_chat and spec.chat is not False)
        return RequestTask(path.stem, items, generating)
    if spec.match or spec.labels is not None:
        raise ConfigError(f"match and labels are for files of prompts and answers; {spec.name} has its own metrics")
    if path.suffix.lower() in DEFINITION_SUFFIXES:
        return _task(*definitions.load_file(path, data_dir), spec, can_chat, max_tokens)
    if path.is_file() or path.suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet"):
        raise ConfigError(f"{path} is not a kind of task file; save it as .csv, .tsv, .jsonl, .json or .yaml")
    return _task(*definitions.load_stock(spec.name, data_dir), spec, can_chat, max_tokens)


def _task(name: str, members: Sequence[Any], spec: TaskSpec, can_chat: bool, max_tokens: int | None) -> Task:
    """Outside its template a chat model may end its turn at once, and so get every generated answer wrong."""
    is_generated = members[0].OUTPUT_TYPE == "generate_until"
    if is_generated:
        spec = replace(spec, max_tokens=spec.max_tokens or max_tokens)
    return LmEvalTask(name, members, spec, can_chat and is_generated if spec.chat is None else spec.chat)
