"""A folder of recorded traffic: one JSON file for each request. This is its format and its reader."""

import hashlib
import json
import logging
import math
import re
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from specserve.errors import ConfigError

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_REQUEST_BYTES = 1 << 20
HALF_LIFE_SECONDS = 7 * 86400
SERVER_DEFAULTS = "template_kwargs_from_server"  # in a request: the names of those that its client did not send

_FILE_NAME = re.compile(r"(\d{8}T\d{6}Z)-([0-9a-f]{12})\.json")
_TIME_FORMAT = "%Y%m%dT%H%M%SZ"
_NOISE_BITS = 48

Json = dict[str, Any]


class RequestKey(NamedTuple):
    """The name of a request's file. It holds all that decides how long the request is kept, so there is no index."""

    time: int  # in seconds since the epoch
    noise: int

    @classmethod
    def draw(cls) -> Self:
        return cls(int(time.time()), secrets.randbits(_NOISE_BITS))

    @classmethod
    def of_file(cls, name: str) -> Self | None:
        if not (parts := _FILE_NAME.fullmatch(name)):
            return None
        try:
            return cls(int(datetime.fromisoformat(parts[1]).timestamp()), int(parts[2], 16))
        except ValueError:  # no such date
            return None

    @property
    def file_name(self) -> str:
        return f"{datetime.fromtimestamp(self.time, UTC):{_TIME_FORMAT}}-{self.noise:012x}.json"

    @property
    def priority(self) -> float:
        """A log weight plus Gumbel noise, so the highest priorities are a weighted sample without replacement.

        Newer requests get more weight, in place of older ones losing theirs, so a priority never changes.
        """
        uniform = (self.noise + 0.5) / 2**_NOISE_BITS
        return math.log(2) * self.time / HALF_LIFE_SECONDS - math.log(-math.log(uniform))


def read_requests(folder: Path, backwards: bool = False) -> Iterator[tuple[str, Json]]:
    """Each record after its path, in a random order in which no request moves as others come and go."""
    try:
        paths = _request_files(folder)
    except OSError as error:
        raise ConfigError(f"cannot read the traffic in {folder}: {error}") from error
    # Not by the noise itself, which is related to age among the requests that have been kept.
    paths.sort(key=lambda path: hashlib.sha256(path.name.encode()).digest(), reverse=backwards)
    return ((str(path), record) for path in paths if (record := _read(path)))


def is_traffic(path: Path) -> bool:
    """Whether it is a folder with recorded requests, or with a folder of them."""
    return any(RequestKey.of_file(file.name) for pattern in ("*.json", "*/*.json") for file in path.glob(pattern))


def _request_files(folder: Path) -> list[Path]:
    """`specserve deploy` has a folder inside for each model."""
    if paths := _files_in(folder):
        return paths
    models = {path: files for path in sorted(folder.iterdir()) if _may_be_a_model(path) and (files := _files_in(path))}
    if len(models) > 1:
        raise ConfigError(f"{folder} has the traffic of several models; name one of {', '.join(map(str, models))}")
    if not models:
        raise ConfigError(f"the folder {folder} has no requests that --record-traffic has stored")
    return next(iter(models.values()))


def is_of_the_system(name: str) -> bool:
    """What a volume or a file manager may leave in a folder that is empty to its user."""
    return name.startswith(".") or name == "lost+found"


def _may_be_a_model(path: Path) -> bool:
    return path.is_dir() and not is_of_the_system(path.name)


def _files_in(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if RequestKey.of_file(path.name)]


def _read(path: Path) -> Json | None:
    try:
        with path.open("rb") as file:
            record = json.loads(file.read(MAX_REQUEST_BYTES))
    except FileNotFoundError:  # the server has replaced it since the folder was listed
        return None
    except OSError as error:
        raise ConfigError(f"cannot read the traffic in {path.parent}: {error}") from error
    except (ValueError, RecursionError):  # a power cut can leave a file empty
        record = None
    match record:
        case {"version": version} if version != FORMAT_VERSION:
            raise ConfigError(f"{path} has version {version!r}; this release reads version {FORMAT_VERSION}")
        case {"version": _, "request": request, "reply": reply} if _is_request(request) and _is_reply(reply):
            return dict(record)
    logger.warning("Leaving out %s, which is damaged", path)
    return None


def _is_request(request: object) -> bool:
    match request:
        case {"temperature": int() | float(), "prompt": str()}:
            return True
        case {"temperature": int() | float(), "messages": [_, *_] as messages}:
            return all(_has_texts(message, "role", "content") for message in messages)
    return False


def _is_reply(reply: Any) -> bool:
    if not (_has_texts(reply, "content") and isinstance(reply.get("text", ""), str)):
        return False
    calls = reply.get("tool_calls", [])
    return isinstance(calls, list) and all(_has_texts(call, "name", "arguments") for call in calls)


def _has_texts(value: object, *keys: str) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(key), str) for key in keys)
