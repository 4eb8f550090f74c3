"""Brings later shards into the system's file cache while the first ones load. It holds no memory of its own."""

import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from specserve.process import host

_PIECE_BYTES = 16 << 20


def _read(path: Path, stopped: threading.Event) -> None:
    with path.open("rb") as shard, Path(os.devnull).open("wb") as nowhere:
        while not stopped.is_set() and os.sendfile(nowhere.fileno(), shard.fileno(), None, _PIECE_BYTES):
            pass


@contextmanager
def reading_ahead(shards: Sequence[Path], workers: int) -> Iterator[None]:
    """A shard that cannot be read is left for the loader to report."""
    room, stopped = host.available_memory() // 3, threading.Event()  # more would be pushed out before its turn
    totals = accumulate(path.stat().st_size for path in shards)
    with ThreadPoolExecutor(max(1, workers)) as pool:
        for path, total in zip(shards, totals, strict=True):
            if workers and total <= room:
                pool.submit(_read, path, stopped)
        try:
            yield
        finally:
            stopped.set()
