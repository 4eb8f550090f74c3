"""Reads a checkpoint's tensors one at a time, so that loading never holds more than the one in hand."""

import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from specserve_quant.errors import CheckpointError
from specserve_quant.folder import read_json

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        raise CheckpointError(f"cannot read the weights in {path}: {error}") from error


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(read_json(index).get("weight_map", {}).values()))]
    raise CheckpointError(f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of their shards")


class TensorReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _reading(path):
                names = safe_open(path, "pt").keys() if path.suffix == ".safetensors" else _unpickle(path)
            self._files.update(dict.fromkeys(names, path))
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __len__(self) -> int:
        return len(self._files)

    def read(self, name: str, *shape: int) -> torch.Tensor:
        """A view of the file. Each has a mapping of its own, whose pages are given back when it is dropped."""
        if name not in self._files:
            raise CheckpointError(f"{self.folder} lacks the tensor {name}")
        path = self._files[name]
        with _reading(path):
            is_safetensors = path.suffix == ".safetensors"
            tensor: torch.Tensor = safe_open(path, "pt").get_tensor(name) if is_safetensors else _unpickle(path)[name]
        if tensor.dtype not in FLOAT_TYPES:
            raise CheckpointError(f"{name} in {path} is {tensor.dtype}; only BF16, FP16 and FP32 are supported")
        if tensor.shape != shape:
            raise CheckpointError(f"{name} in {path} has shape {list(tensor.shape)}; config.json implies {list(shape)}")
        self.unread.discard(name)
        return tensor.detach()
