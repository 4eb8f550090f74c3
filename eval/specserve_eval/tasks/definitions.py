"""Builds lm-eval's tasks from their YAML definitions, on the hub's data or on a folder's."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import datasets
from lm_eval.tasks.manager import TaskManager, load_yaml

from specserve.config.checks import refuse_unknown
from specserve.errors import ConfigError, GateError
from specserve.files.records import read_records

MAX_DEFINITION_BYTES = 1 << 20
_FOLDER_NAMES = {"wikitext": "wikitext2"}
_SPLIT_KEYS = ("test_split", "validation_split", "training_split", "fewshot_split")

Named = tuple[str, list[Any]]  # a name, and the lm-eval tasks that it stands for


@contextmanager
def quietly() -> Iterator[None]:
    """While it builds a task, lm-eval gives advice on its own command line."""
    logger = logging.getLogger("lm_eval")
    level, had_bars = logger.level, not datasets.are_progress_bars_disabled()
    logger.setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    try:
        yield
    finally:
        logger.setLevel(level)
        if had_bars:
            datasets.enable_progress_bars()


def build(definition: dict[str, Any], splits: dict[str, list[dict[str, Any]]] | None = None) -> list[Any]:
    """`splits` replaces the data that the definition names."""
    if splits is not None:
        data = datasets.DatasetDict({split: datasets.Dataset.from_list(rows) for split, rows in splits.items()})
        definition = definition | {"custom_dataset": lambda **_: data, "dataset_kwargs": None}
    return list(TaskManager(include_defaults=False).load([definition])["tasks"].values())


def load_stock(asked: str, data_dir: Path | None) -> Named:
    name, definition = _find_stock(asked)
    if data_dir is None:
        try:
            return name, build(definition) if definition else list(_index().load([name])["tasks"].values())
        except Exception as error:  # datasets and the libraries under it raise many kinds
            raise GateError(f"cannot fetch the task {name} ({error}); --data-dir takes its data as files") from error
    if definition is None:
        raise ConfigError(f"{name} is a group of tasks, which takes its data from the hub; leave data_dir out")
    folder = _data_folder(name, data_dir)
    if folder is None:
        raise ConfigError(f"{data_dir} has no folder {name}, with a .jsonl file for each split of that task")
    return name, _build_from_folder(definition, folder)


def load_file(path: Path, data_dir: Path | None) -> Named:
    if path.stat().st_size > MAX_DEFINITION_BYTES:
        raise ConfigError(f"{path} is larger than {MAX_DEFINITION_BYTES} bytes")
    definition = {str(key).lower(): value for key, value in load_yaml(path).items()}
    if "group" in definition and isinstance(definition.get("task"), list):
        members = TaskManager(include_path=path.parent).load([str(path)])["tasks"]
        return str(definition["group"]), list(members.values())
    if not isinstance(name := definition.get("task"), str):
        raise ConfigError(f"{path} is no lm-eval task: it lacks a line 'task: NAME'")
    options = definition.get("dataset_kwargs") or {}
    if "data_files" in options:
        options["data_files"] = _beside(path.parent, options["data_files"])
    elif data_dir and (folder := _data_folder(name, data_dir)):
        return name, _build_from_folder(definition, folder)
    return name, build(definition)


def _beside(folder: Path, files: Any) -> Any:
    """lm-eval looks for data files in the working folder only."""
    if isinstance(files, dict):
        return {split: _beside(folder, entry) for split, entry in files.items()}
    if isinstance(files, list):
        return [_beside(folder, entry) for entry in files]
    return str(folder / files) if (folder / files).is_file() and not Path(files).exists() else files


@cache
def _index() -> TaskManager:
    return TaskManager()


def _find_stock(asked: str) -> tuple[str, dict[str, Any] | None]:
    """Its exact name, and its definition unless it is a group."""
    name = asked.lower()
    # Indexing all tasks takes many seconds, and the usual ones lie in files of their own name.
    if re.fullmatch(r"[\w-]{1,100}", name):
        for path in sorted(Path(str(resources.files("lm_eval.tasks"))).glob(f"*/{name}.yaml")):
            if load_yaml(path, resolve_func=False).get("task") == name:
                return name, load_yaml(path)
    entries = {known.lower(): entry for known, entry in _index().task_index.items()}
    if name not in entries:
        refuse_unknown("task", [name], entries, listed="python -m specserve_eval ls tasks lists them")
    entry = _index().task_index.get(asked, entries[name])
    return entry.name, load_yaml(entry.yaml_path) if entry.kind.name.endswith("TASK") else None


def _data_folder(name: str, data_dir: Path) -> Path | None:
    folders = {path.name.lower(): path for path in data_dir.iterdir() if path.is_dir()}
    return folders.get(name.lower()) or folders.get(_FOLDER_NAMES.get(name, ""))


def _build_from_folder(definition: dict[str, Any], folder: Path) -> list[Any]:
    files = {path.stem.lower(): path for path in folder.iterdir() if path.suffix.lower() == ".jsonl"}
    scored = definition.get("test_split") or definition.get("validation_split")
    if len(files) == 1 and not files.keys() & {"train", "validation", "test"}:
        files = {str(scored): files.popitem()[1]}
    needed = {scored, definition.get("fewshot_split")} - {None}
    if missing := sorted(map(str, needed - files.keys())):
        raise ConfigError(f"{folder} has no {missing[0]}.jsonl, which the task {definition['task']} needs")
    absent = {key: None for key in _SPLIT_KEYS if definition.get(key) not in files}
    return build(definition | absent, {split: _rows(path) for split, path in files.items()})


def _rows(path: Path) -> list[dict[str, Any]]:
    records = read_records(path, keep_keys=True)
    if not records:
        raise ConfigError(f"{path} is empty")
    for place, row in records:
        if not isinstance(row, dict):
            raise ConfigError(f"{place} is not a JSON object")
        if missing := records[0][1].keys() - row.keys():
            raise ConfigError(f"{place} lacks {min(missing)}")
    return [row for _, row in records]
