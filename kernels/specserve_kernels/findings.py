"""Keeps what the self-test and the tuner have found, in one file for each card, driver and build."""

import hashlib
import json
import logging
import os
import tempfile
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

VERSION = 1


def source_digest() -> str:
    files = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


class Findings:
    """Without a folder, it lasts as long as the process. A file that cannot be read only costs the time to retune."""

    def __init__(self, folder: Path | None, machine: dict[str, str]) -> None:
        self.machine = machine
        name = hashlib.sha256(json.dumps(machine, sort_keys=True).encode()).hexdigest()[:16]
        self.path = folder and folder / f"{name}.json"
        self.entries: dict[str, Any] = self._read()

    def start_afresh(self) -> None:
        """From now on it knows nothing of earlier processes, and leaves their file alone."""
        self.path, self.entries = None, {}

    def save(self) -> None:
        if not self.path:
            return
        # Other ranks and replicas may have added theirs.
        content = {"version": VERSION, "machine": self.machine, "entries": self._read() | self.entries}
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=self.path.parent, delete=False) as file:
                json.dump(content, file)
            os.replace(file.name, self.path)  # noqa: PTH105
        except OSError as error:
            logger.warning(
                "The next start will test the kernels again, because %s cannot be written: %s", self.path, error
            )
            self.path = None

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(self.path.read_text()) if self.path else {}
            return dict(content["entries"]) if content["version"] == VERSION else {}
        except (OSError, ValueError, KeyError, TypeError):
            return {}
