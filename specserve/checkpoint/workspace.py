"""The output folder while a quantization or the training of a drafter is under way.

Progress lives in a hidden folder inside it. config.json is the last file to arrive, so no runtime can take an
unfinished folder for a model; and an earlier result stays whole until the new one is complete.
"""

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

from specserve.checkpoint.folder import TOKENIZER_FILES, WORK_FOLDER, read_json
from specserve.errors import CheckpointError

_PLAN = "plan.json"
_CONFIG = "config.json"
# What an earlier checkpoint may have left, and a loader would mix with ours.
_STALE = (
    *("*.safetensors", "pytorch_model*.bin", "*.index.json", "quantize_config.json", "quant_config.json"),
    *("hf_quant_config.json", "generation_config.json", *TOKENIZER_FILES),
)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def save_tensors(path: Path, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, path, dict(metadata))


class Workspace:
    def __init__(self, out: Path, fault: type[Exception]) -> None:
        self.out, self._work, self._fault = out, out / WORK_FOLDER, fault
        self.staging = self._work / "checkpoint"

    def __contains__(self, name: str) -> bool:
        return self._path(name).exists()

    def save(self, name: str, tensors: Mapping[str, torch.Tensor], notes: Any = None) -> None:
        """Whenever the process is killed, the entry is the old one or the new one."""
        partial = self._work / "partial"
        save_tensors(partial, tensors, {"notes": json.dumps(notes)})
        _flush(partial)
        partial.replace(self._path(name))

    def load(self, name: str) -> tuple[dict[str, torch.Tensor], Any]:
        """Views of the file, and the notes."""
        with self._open(name) as file:
            return load_file(self._path(name)), json.loads(file.metadata()["notes"])

    def load_one(self, name: str, tensor: str) -> torch.Tensor:
        with self._open(name) as file:
            return cast(torch.Tensor, file.get_tensor(tensor))

    @contextmanager
    def _open(self, name: str) -> Iterator[Any]:
        try:
            with safe_open(self._path(name), "pt") as file:
                yield file
        except (OSError, SafetensorError) as error:
            raise self._fault(f"the progress in {self._work} is damaged ({error}); delete that folder") from error

    def delete(self, name: str) -> None:
        self._path(name).unlink(missing_ok=True)

    def scratch(self, name: str) -> Path:
        """A folder that lasts until the work is published."""
        (folder := self._work / name).mkdir(exist_ok=True)
        return folder

    def clear_staging(self) -> None:
        shutil.rmtree(self.staging, ignore_errors=True)
        self.staging.mkdir()

    def publish(self) -> None:
        """Moves the staged checkpoint into the output folder."""
        files = sorted(filter(Path.is_file, self.staging.rglob("*")), key=lambda path: path.name == _CONFIG)
        for path in files:
            shutil.copymode(self._work / _PLAN, path)  # safetensors makes files that only their owner can read
            _flush(path)
        _remove([self.out / _CONFIG, *(path for pattern in _STALE for path in self.out.glob(pattern))])
        for path in files:
            destination = self.out / path.relative_to(self.staging)
            destination.parent.mkdir(exist_ok=True)
            path.replace(destination)
        _flush(self.out)
        shutil.rmtree(self._work)

    def _path(self, name: str) -> Path:
        return self._work / f"{name}.safetensors"

    def _start(self, plan: dict[str, Any], overwrite: bool) -> None:
        try:
            earlier = read_json(self._work / _PLAN)
        except CheckpointError:
            earlier = None
        # Once it has begun to publish, a run's own files lie in the folder too.
        is_ours = earlier is not None and not (self.out / _CONFIG).exists()
        if not (overwrite or is_ours) and any(path != self._work for path in self.out.iterdir()):
            raise self._fault(f"{self.out} is not empty; choose another folder, or pass --overwrite")
        if earlier == plan:
            return
        if earlier and not overwrite and any(self._work.glob("*.safetensors")):
            changed = ", ".join(key for key in plan if earlier.get(key) != plan[key])
            raise self._fault(
                f"{self.out} holds an unfinished run that differs in {changed}; "
                "repeat that run's command to resume it, or pass --overwrite to start anew"
            )
        shutil.rmtree(self._work, ignore_errors=True)
        self._work.mkdir(0o700)  # it holds the prompts or the calibration text, which may be recorded traffic
        (self._work / _PLAN).write_text(json.dumps(plan))
        _flush(self._work / _PLAN)


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if not path.is_dir():
            path.unlink(missing_ok=True)


@contextmanager
def open_workspace(out: Path, plan: dict[str, Any], overwrite: bool, fault: type[Exception]) -> Iterator[Workspace]:
    """`plan` is all that decides the result. Progress is kept only if it was made under the same one.

    `fault` is raised for whatever is wrong with the folder.
    """
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = os.open(out, os.O_RDONLY)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            workspace = Workspace(out, fault)
            workspace._start(plan, overwrite)
            yield workspace
        finally:
            os.close(lock)
    except BlockingIOError as error:
        raise fault(f"another process is writing to {out}") from error
    except (OSError, SafetensorError) as error:
        raise fault(f"cannot write to {out}: {error}") from error
