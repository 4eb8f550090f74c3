"""Digests of a checkpoint's files, by which a later load can tell that it reads the same bytes."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from specserve.errors import CheckpointError

# A tensor is hashed in chunks, so that several threads can check a large one.
_CHUNK_BYTES = 8 << 20


class ChangedFileError(CheckpointError):
    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} has changed since it was first read")


class TensorDigest(NamedTuple):
    layout: str  # its type and shape
    content: bytes


@dataclass(frozen=True)
class WeightDigests:
    files: list[str]  # the SHA-256 of each, in the order of their names
    tensors: dict[str, TensorDigest]  # of the very bytes that went into `files`


def content_digest(content: memoryview) -> bytes:
    chunks = [content[start : start + _CHUNK_BYTES] for start in range(0, len(content), _CHUNK_BYTES)]
    if len(chunks) < 2:
        return _joined(map(_sha256, chunks))
    with ThreadPoolExecutor() as threads:
        return _joined(threads.map(_sha256, chunks))


def digest_safetensors(path: Path) -> tuple[str, dict[str, TensorDigest]]:
    """Reads the file once, for its own digest and for those of its tensors. They follow the header without gaps."""
    whole, tensors = hashlib.sha256(), {}
    with path.open("rb") as file:

        def read(count: int) -> bytes:
            content = file.read(count)
            whole.update(content)
            return content

        header = json.loads(read(int.from_bytes(read(8), "little")))
        header.pop("__metadata__", None)
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, end = entry["data_offsets"]
            chunks = (read(min(_CHUNK_BYTES, end - at)) for at in range(start, end, _CHUNK_BYTES))
            tensors[name] = TensorDigest(f"{entry['dtype']} {entry['shape']}", _joined(map(_sha256, chunks)))
        if file.read(1):
            raise ChangedFileError(path)
    return whole.hexdigest(), tensors


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def unchanged_files(
    folder: Path, patterns: Iterable[str], expected: Mapping[str, str] | None = None
) -> Iterator[dict[str, str]]:
    """Yields the digests of small files by name. They describe what the block reads, or else it raises."""
    patterns = tuple(patterns)
    before = _states(folder, patterns)
    digests = {name: digest for name, (digest, _) in before.items()}
    if expected is not None:
        _require_same(folder, expected, digests)
    yield digests
    _require_same(folder, before, _states(folder, patterns))


def _states(folder: Path, patterns: Iterable[str]) -> dict[str, tuple[str, int]]:
    """With the time of the last change, which shows even a file that was changed and changed back."""
    paths = sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})
    try:
        return {str(path.relative_to(folder)): (file_digest(path), path.stat().st_ctime_ns) for path in paths}
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename}: {error}") from error


def _require_same(folder: Path, before: Mapping[str, object], after: Mapping[str, object]) -> None:
    for name in sorted({*before, *after}):
        if before.get(name) != after.get(name):
            raise ChangedFileError(folder / name)


def _sha256(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()


def _joined(digests: Iterable[bytes]) -> bytes:
    return _sha256(b"".join(digests))
