"""Writes a traffic folder: it keeps the requests of the highest priority that fit the bounds."""

import fcntl
import heapq
import math
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from specserve.errors import ConfigError
from specserve.files.traffic import RequestKey, is_of_the_system

_PARTIAL = ".partial"
_FOLDER_MODE, _FILE_MODE = 0o700, 0o600


class _Kept(NamedTuple):
    priority: float
    file_name: str
    size: int


class Reservoir:
    """The bounds hold at every moment, and a request's file appears whole or not at all. It is for one thread."""

    def __init__(self, folder: Path, max_requests: int, max_bytes: int) -> None:
        self.folder, self.max_requests, self.max_bytes = folder, max_requests, max_bytes
        # The highest priority that has had to go. Nothing below it enters, or short requests would fill the gaps
        # that long ones leave, and be over-represented. Any thread may read it.
        self.threshold = -math.inf
        self._kept: list[_Kept] = []  # a heap
        self._bytes = self._last_change = 0

    def __len__(self) -> int:
        return len(self._kept)

    def open(self) -> None:
        try:
            _make_private_folder(self.folder)
            self._descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                self._take_over()
            except BaseException:
                self.close()
                raise
        except BlockingIOError as error:
            raise ConfigError(f"another server records its traffic in {self.folder}; give each its own") from error
        except OSError as error:
            raise ConfigError(f"cannot record traffic in {self.folder}: {error}") from error

    def close(self) -> None:
        os.close(self._descriptor)

    def add(self, key: RequestKey, content: bytes) -> None:
        self.notice_changes()
        if key.priority <= self.threshold:
            return
        new = _Kept(key.priority, key.file_name, len(content))
        try:
            while self._kept and self._kept[0] < new and not self._fits(1, new.size):
                self._evict()
            if self._fits(1, new.size):
                self._write(new.file_name, content)
                heapq.heappush(self._kept, new)
                self._bytes += new.size
            else:
                self.threshold = new.priority
        finally:
            self._last_change = self._changed_at()

    def notice_changes(self) -> None:
        """The owner may delete requests while the server runs, and their room is then used again."""
        if self._changed_at() != self._last_change:
            self._scan()

    def _take_over(self) -> None:
        fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # Or a slip such as `--record-traffic .` would lock everyone else out of that folder.
        for name in sorted(path.name for path in self.folder.iterdir()):
            if not (RequestKey.of_file(name) or is_of_the_system(name)):
                raise ConfigError(f"{self.folder} holds {name!r}, which is not recorded traffic; choose a new folder")
        os.fchmod(self._descriptor, _FOLDER_MODE)
        self._delete(_PARTIAL)
        self._scan()

    def _scan(self) -> None:
        kept, now = [], int(time.time())
        with os.scandir(self._descriptor) as entries:
            for entry in entries:
                if (key := RequestKey.of_file(entry.name)) and entry.is_file(follow_symlinks=False):
                    try:
                        status = entry.stat()
                        if status.st_mode & 0o777 != _FILE_MODE:
                            os.chmod(entry.name, _FILE_MODE, dir_fd=self._descriptor)
                    except FileNotFoundError:  # its owner is deleting files right now
                        continue
                    # What a wrong clock has dated in the future would otherwise keep all new requests out.
                    priority = key._replace(time=min(key.time, now)).priority
                    kept.append(_Kept(priority, entry.name, status.st_size))
        self._kept, self._bytes, self.threshold = sorted(kept), sum(one.size for one in kept), -math.inf
        while not self._fits(0, 0):
            self._evict()
        self._last_change = self._changed_at()

    def _changed_at(self) -> int:
        return os.fstat(self._descriptor).st_mtime_ns

    def _fits(self, more_requests: int, more_bytes: int) -> bool:
        return len(self._kept) + more_requests <= self.max_requests and self._bytes + more_bytes <= self.max_bytes

    def _evict(self) -> None:
        self._delete(self._kept[0].file_name)
        lowest = heapq.heappop(self._kept)
        self._bytes -= lowest.size
        self.threshold = lowest.priority

    def _write(self, name: str, content: bytes) -> None:
        folder = self._descriptor
        try:
            flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
            with os.fdopen(os.open(_PARTIAL, flags, _FILE_MODE, dir_fd=folder), "wb") as file:
                os.fchmod(file.fileno(), _FILE_MODE)  # a umask can take the owner's rights too
                file.write(content)
            os.replace(_PARTIAL, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            self._delete(_PARTIAL)
            raise

    def _delete(self, name: str) -> None:
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=self._descriptor)


def _make_private_folder(folder: Path) -> None:
    """And so are the folders above it that are missing."""
    for path in (*reversed(folder.parents), folder):
        if not path.exists():
            path.mkdir(_FOLDER_MODE, exist_ok=True)
            path.chmod(_FOLDER_MODE)
