"""Keeps each model's responses on disk. That is the baseline's cache, and how an interrupted run resumes."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from specserve.errors import GateError
from specserve.process.cache import cache_folder

_FILE = "responses-v1.sqlite"


class Store:
    def __init__(self, on_disk: bool, is_private: bool = False) -> None:
        """It is private if it will hold predictions on users' text, from which much of that text can be read."""
        self._path = cache_folder() / _FILE
        with self._explaining():
            if on_disk:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            if on_disk and is_private:
                self._path.touch(0o600)
                for path in self._path.parent.glob(f"{_FILE}*"):  # a new journal gets the mode of the database
                    path.chmod(0o600)
            self._database = sqlite3.connect(self._path if on_disk else ":memory:", timeout=60, isolation_level=None)
            # Every response is a transaction, so a killed run loses none. They need not each wait for the disk.
            self._database.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                "CREATE TABLE IF NOT EXISTS responses (key TEXT PRIMARY KEY, value BLOB NOT NULL)"
            )

    def get(self, key: str) -> bytes | None:
        with self._explaining():
            row = self._database.execute("SELECT value FROM responses WHERE key = ?", (key,)).fetchone()
        return None if row is None else bytes(row[0])

    def put(self, key: str, value: bytes) -> None:
        with self._explaining():
            self._database.execute("INSERT OR REPLACE INTO responses VALUES (?, ?)", (key, value))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._database.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise GateError(
                f"cannot use the cache {self._path} ({error}); delete it, set SPECSERVE_CACHE, or pass --no-cache"
            ) from error
