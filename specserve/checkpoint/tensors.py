"""Reads a checkpoint's tensors one at a time, so that loading never holds more than the one in hand."""

import hashlib
import io
import json
import math
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from specserve.checkpoint.digests import (
    ChangedFileError,
    TensorDigest,
    WeightDigests,
    content_digest,
    digest_safetensors,
)
from specserve.checkpoint.folder import indexed_files
from specserve.errors import CheckpointError

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
# A file's header may list a hundred thousand tensors, so it is not parsed for each. But only a mapping that is
# dropped gives its pages back.
_BYTES_PER_OPENING = 256 << 20
_FILES_HASHED_AT_ONCE = 8

# Gives a tensor by its name, and the layout that its digest states.
_OpenFile = Callable[[str], tuple[torch.Tensor, str]]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, RuntimeError, pickle.UnpicklingError, json.JSONDecodeError, KeyError) as error:
        raise CheckpointError(f"cannot read the weights in {path}: {error}") from error


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    return tensors


def _pickled_layout(tensor: torch.Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)}"


def _open_file(path: Path) -> _OpenFile:
    if path.suffix != ".safetensors":
        tensors = _unpickle(path)
        return lambda name: (tensors[name], _pickled_layout(tensors[name]))
    file = safe_open(path, "pt")

    def get(name: str) -> tuple[torch.Tensor, str]:
        entry = file.get_slice(name)
        return file.get_tensor(name), f"{entry.get_dtype()} {entry.get_shape()}"

    return get


def _content_digest(tensor: torch.Tensor) -> bytes:
    return content_digest(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)


def _digest_file(path: Path) -> tuple[str, dict[str, TensorDigest]]:
    with _reading(path):
        if path.suffix == ".safetensors":
            return digest_safetensors(path)
        content = path.read_bytes()  # whole, since only unpickling tells where its tensors lie
        tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    digests = {name: TensorDigest(_pickled_layout(tensor), _content_digest(tensor)) for name, tensor in tensors.items()}
    return hashlib.sha256(content).hexdigest(), digests


def _weight_files(folder: Path) -> list[Path]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        whole, listed = folder / name, [folder / shard for shard in indexed_files(folder, name)]
        if whole.exists():
            # llm-compressor puts an MTP layer into a file beside it. An index that does not list it is a stale one.
            return [path for path in listed if path.exists()] if whole in listed else [whole]
        if listed:
            return listed
    if len(others := list(folder.glob("*.safetensors"))) == 1 and "-of-" not in others[0].name:
        return others  # auto-gptq names the file after its settings
    raise CheckpointError(f"{folder} has no model.safetensors or pytorch_model.bin, nor an index of their shards")


class TensorReader:
    def __init__(self, folder: Path, expected: WeightDigests | None = None) -> None:
        """With `expected`, it gives out no tensor that differs from its digest."""
        self.folder, self._digests = folder, expected
        self._open: dict[Path, _OpenFile] = {}
        self._bytes_viewed = 0
        self._files: dict[str, Path] = {}
        for path in _weight_files(folder):
            with _reading(path):
                names = safe_open(path, "pt").keys() if path.suffix == ".safetensors" else _unpickle(path)
            self._files.update(dict.fromkeys(names, path))
        self.unread = set(self._files)
        if expected:
            self._require_same_names(expected)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    @property
    def files(self) -> list[Path]:
        return sorted(set(self._files.values()))

    def digests(self) -> WeightDigests:
        """Reads every byte of the files. From then on, it gives out no tensor that differs from what was read."""
        if self._digests is None:
            is_pickled = any(path.suffix != ".safetensors" for path in self.files)
            with ThreadPoolExecutor(1 if is_pickled else _FILES_HASHED_AT_ONCE) as threads:
                files = list(threads.map(_digest_file, self.files))
            tensors = {name: digest for _, own in files for name, digest in own.items()}
            self._digests = self._require_same_names(WeightDigests([whole for whole, _ in files], tensors))
        return self._digests

    def dtype(self, name: str) -> torch.dtype:
        return self._mapped(name).dtype

    def nbytes(self, name: str) -> int:
        return self._mapped(name).nbytes

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._mapped(name).shape)

    def file_of(self, name: str) -> Path:
        if name not in self._files:
            raise CheckpointError(f"{self.folder} lacks the tensor {name}")
        return self._files[name]

    def view(self, name: str) -> torch.Tensor:
        """It may be a view of the file. Do not write to it."""
        tensor = self._mapped(name)
        if self._digests:
            # A view follows its file, so only a copy is sure to stay what was checked.
            tensor = tensor.clone(memory_format=torch.contiguous_format)
            if _content_digest(tensor) != self._digests.tensors[name].content:
                raise ChangedFileError(self._files[name])
        return tensor

    def _mapped(self, name: str) -> torch.Tensor:
        path = self.file_of(name)
        with _reading(path):
            if path not in self._open:
                self._open[path] = _open_file(path)
            tensor, layout = self._open[path](name)
        if self._digests and layout != self._digests.tensors[name].layout:
            raise ChangedFileError(path)
        self._bytes_viewed += tensor.nbytes
        if self._bytes_viewed >= _BYTES_PER_OPENING:
            self.close()
        return tensor.detach()

    def _require_same_names(self, digests: WeightDigests) -> WeightDigests:
        if differing := self._files.keys() ^ digests.tensors.keys():
            raise ChangedFileError(self._files.get(min(differing), self.folder))
        return digests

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


class TensorsInMemory(TensorReader):
    """It gives out the very tensors that it was given, so that gradients reach them through a loader."""

    def __init__(self, folder: Path, tensors: Mapping[str, torch.Tensor]) -> None:
        """`folder` is where they came from, for the errors."""
        self.folder, self._tensors, self._digests = folder, tensors, None
        self._files, self.unread = dict.fromkeys(tensors, folder), set(tensors)

    def _mapped(self, name: str) -> torch.Tensor:
        if name not in self._tensors:
            raise CheckpointError(f"{self.folder} lacks the tensor {name}")
        return self._tensors[name]
