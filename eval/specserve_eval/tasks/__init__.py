"""The tasks of a gate: lm-eval's own, users' YAML definitions, and files of prompts and answers."""

from collections.abc import Sequence
from pathlib import Path

from specserve.errors import ConfigError
from specserve_eval.rule import POOLED
from specserve_eval.settings import TaskSpec
from specserve_eval.tasks import answer_file, definitions
from specserve_eval.tasks.task import Task, blaming


def load_tasks(specs: Sequence[TaskSpec], data_dir: str | None, can_chat: bool) -> list[Task]:
    folder = None if data_dir is None else Path(data_dir).expanduser()
    if folder and not folder.is_dir():
        raise ConfigError(f"data_dir {folder} is not a folder")
    tasks: list[Task] = []
    for spec in specs:
        with blaming(spec.name), definitions.quietly():
            task = _load(spec, folder, can_chat)
        if task.name in (POOLED, *(other.name for other in tasks)):
            raise ConfigError(f"two tasks have the name {task.name}")
        # Pooled, they would count as twice the evidence.
        if twin := next((other for other in tasks if other.data_digest == task.data_digest), None):
            raise ConfigError(f"the tasks {twin.name} and {task.name} have the same items")
        tasks.append(task)
    return tasks


def _load(spec: TaskSpec, data_dir: Path | None, can_chat: bool) -> Task:
    path = Path(spec.name).expanduser()
    if spec.chat and not can_chat:
        raise ConfigError(f"the task {spec.name} has chat: true, but the model has no chat template")
    if path.suffix.lower() in answer_file.SUFFIXES:
        member = answer_file.load(path, spec)
        is_chat = can_chat and member.OUTPUT_TYPE == "generate_until" if spec.chat is None else spec.chat
        return Task(path.stem, [member], spec, is_chat)
    if spec.match:
        raise ConfigError(f"match is for files of prompts and answers; {spec.name} has its own metrics")
    if path.suffix.lower() in (".yaml", ".yml"):
        return Task(*definitions.load_file(path, data_dir), spec, bool(spec.chat))
    if path.is_file() or path.suffix.lower() in (".xlsx", ".xls", ".ods", ".txt", ".parquet"):
        raise ConfigError(f"{path} is not a kind of task file; save it as .csv, .tsv, .jsonl, .json or .yaml")
    return Task(*definitions.load_stock(spec.name, data_dir), spec, bool(spec.chat))
