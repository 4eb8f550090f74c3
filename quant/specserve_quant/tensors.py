"""Reads a checkpoint's tensors one at a time, so that loading never holds more than the one in hand."""

import math
import pickle
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from specserve_quant.errors import CheckpointError
from specserve_quant.folder import read_json

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# A file's header may list a hundred thousand tensors, so it is not parsed for each. But only a mapping that is
# dropped gives its pages back.
_BYTES_PER_OPENING = 256 << 20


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
    if len(others := list(folder.glob("*.safetensors"))) == 1 and "-of-" not in others[0].name:
        return others  # auto-gptq names the file after its settings
    raise CheckpointError(f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of their shards")


class TensorReader:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open: dict[Path, Callable[[str], torch.Tensor]] = {}
        self._bytes_viewed = 0
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _reading(path):
                names = safe_open(path, "pt").keys() if path.suffix == ".safetensors" else _unpickle(path)
            self._files.update(dict.fromkeys(names, path))
        self.unread = set(self._files)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    @property
    def files(self) -> list[Path]:
        return sorted(set(self._files.values()))

    def view(self, name: str) -> torch.Tensor:
        """A view of the file. Do not write to it."""
        if name not in self._files:
            raise CheckpointError(f"{self.folder} lacks the tensor {name}")
        path = self._files[name]
        with _reading(path):
            if path not in self._open:
                is_safetensors = path.suffix == ".safetensors"
                self._open[path] = safe_open(path, "pt").get_tensor if is_safetensors else _unpickle(path).__getitem__
            tensor = self._open[path](name)
        self._bytes_viewed += tensor.nbytes
        if self._bytes_viewed >= _BYTES_PER_OPENING:
            self.close()
        return tensor.detach()

    def close(self) -> None:
        """Views stay valid, and a later one opens its file again."""
        self._open, self._bytes_viewed = {}, 0

    def read(self, name: str, *shape: int, types: Collection[torch.dtype] = FLOAT_TYPES) -> torch.Tensor:
        """Like `view`, and checks the tensor. A single number may have any shape."""
        tensor = self.view(name)
        if tensor.dtype not in types:
            expected = " or ".join(str(dtype).removeprefix("torch.") for dtype in types)
            raise self.fault(name, f"is {str(tensor.dtype).removeprefix('torch.')}; config.json implies {expected}")
        if tensor.shape != shape and not tensor.numel() == math.prod(shape) == 1:
            raise self.fault(name, f"has shape {list(tensor.shape)}; config.json implies {list(shape)}")
        self.unread.discard(name)
        return tensor.reshape(shape)

    def refuse_unread(self) -> None:
        if unused := sorted(name for name in self.unread if not name.endswith("rotary_emb.inv_freq")):
            raise CheckpointError(
                f"{self.folder} has {len(unused)} tensors that its config.json does not account for, "
                f"such as {unused[0]}"
            )

    def fault(self, name: str, what: str) -> CheckpointError:
        return CheckpointError(f"{name} in {self._files[name]} {what}")
