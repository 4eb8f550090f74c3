"""What rollouts have done, in a file that outlives the process."""

import json
import os
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve.files.records import read_text

FORMAT_VERSION = 1


def _is_variant(stored: object) -> bool:
    match stored:
        case {"name": str(), "settings": dict() | None, "mode": str(), "percent": int() | float()}:
            return True
    return False


class StateFile:
    def __init__(self, path: Path) -> None:
        self._path, self.models = path, dict[str, Any]()
        if path.exists():
            self.models = self._read()

    def save(self, name: str, model: dict[str, Any]) -> None:
        """Whole or not at all. Models that have left the deploy file keep their entries."""
        models, draft = self.models | {name: model}, self._path.with_name(f".{self._path.name}.new")
        try:
            with draft.open("w") as file:
                json.dump({"version": FORMAT_VERSION, "models": models}, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            raise ConfigError(f"cannot write the state to {self._path}; choose another --state: {error}") from error
        self.models = models

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(read_text(self._path))
        except (json.JSONDecodeError, RecursionError) as error:
            raise ConfigError(f"{self._path} is not valid JSON: {error}") from error
        match content:
            case {"version": 1, "models": dict(models)} if all(map(self._is_model, models.values())):
                return models
            case {"version": version} if version != FORMAT_VERSION:
                raise ConfigError(f"{self._path} has version {version!r}; this release reads version {FORMAT_VERSION}")
        raise ConfigError(f"{self._path} is not the state of a deployment; move it away to start afresh")

    @staticmethod
    def _is_model(stored: object) -> bool:
        match stored:
            case {"base": str(), "stable": stable, "challenger": challenger, "events": list()}:
                return _is_variant(stable) and (challenger is None or _is_variant(challenger))
        return False
