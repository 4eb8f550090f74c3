"""API keys and their rates. No message here shows a key, nor a word that could be one."""

import hashlib
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specserve.config.checks import boolean, optional_integer, refuse_blank
from specserve.config.files import read_config
from specserve.errors import ConfigError
from specserve.files.records import read_lines
from specserve.server.http.errors import ApiError
from specserve.server.settings import ServerConfig

KEY_VARIABLES = ("SPECSERVE_API_KEY", "VLLM_API_KEY")
PRIORITY_RANGE = (-(2**63), 2**63 - 1)
_FIELDS = ("key", "name", "requests_per_minute", "tokens_per_minute", "highest_priority", "record_traffic")


class Rate:
    """A bucket that holds a minute's worth. It can be overdrawn, since a reply's length is known only afterwards."""

    def __init__(self, per_minute: int | None) -> None:
        self._size = self._level = float(per_minute or 0)
        self._time = time.monotonic()

    @property
    def is_limited(self) -> bool:
        return self._size > 0

    def spend(self, amount: int) -> None:
        now = time.monotonic()
        self._level, self._time = min(self._size, self._level + (now - self._time) * self._size / 60) - amount, now

    def seconds_to_wait(self) -> float:
        self.spend(0)
        return max(0.0, 1 - self._level) * 60 / self._size if self._size else 0.0


@dataclass
class Caller:
    name: str | None = None  # for the log
    scope: str = field(default="", repr=False)  # callers share cached text only if this is equal
    requests: Rate = field(default_factory=lambda: Rate(None))
    tokens: Rate = field(default_factory=lambda: Rate(None))
    highest_priority: int | None = None
    may_be_recorded: bool = True

    def count_request(self) -> None:
        self.check_tokens()
        self._check(self.requests, "requests")
        self.requests.spend(1)

    def check_tokens(self) -> None:
        self._check(self.tokens, "tokens")

    def priority(self, asked: int | None) -> int:
        limit = PRIORITY_RANGE[0] if self.highest_priority is None else self.highest_priority
        if asked is not None and asked < limit:
            message = f"this key's highest priority is {limit}, and lower numbers are higher"
            raise ApiError(403, message, "priority", "priority_not_allowed")
        return max(0, limit) if asked is None else asked

    @staticmethod
    def _check(rate: Rate, what: str) -> None:
        if seconds := rate.seconds_to_wait():
            raise ApiError(429, f"this key has used its {what} per minute", None, "rate_limit_exceeded", seconds)


def digest(key: str) -> str:
    """Keys are looked up by it, so the time that takes tells nothing about them."""
    return hashlib.sha256(key.encode()).hexdigest()


def bearer(authorization: str) -> str:
    scheme, _, key = authorization.strip().partition(" ")
    return key.strip() if scheme.lower() == "bearer" else ""


class KeyRing:
    def __init__(self, config: ServerConfig) -> None:
        self._callers: dict[str, Caller] = {}
        given = config.api_key
        if given is None and config.api_key_file is None:
            given = _key_from_environment()
        for key in [] if given is None else (given or [""]) if isinstance(given, list) else [given]:
            self._add({"key": key}, "api_key")
        for place, entry in _read_key_file(config.api_key_file) if config.api_key_file else ():
            self._add(entry, place)

    def __len__(self) -> int:
        return len(self._callers)

    def identify(self, authorization: str, x_api_key: str = "") -> Caller:
        """Some of Anthropic's clients send both headers, one of them with a placeholder."""
        if not self._callers:
            return Caller(scope=f"{authorization}\n{x_api_key}" if x_api_key else authorization)
        caller = self._callers.get(digest(bearer(authorization))) or self._callers.get(digest(x_api_key.strip()))
        if caller is None:
            message = "send a valid API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'"
            raise ApiError(401, message, code="invalid_api_key")
        return caller

    def _add(self, entry: Any, place: str) -> None:
        if not isinstance(entry, dict) or entry.keys() - set(_FIELDS):
            raise ConfigError(f"{place} must have a key, and may have {', '.join(_FIELDS[1:])}")
        key, name = entry.get("key"), entry.get("name", f"key-{len(self._callers) + 1}")
        if not (isinstance(key, str) and re.fullmatch(r"[!-~]{1,1024}", key)):
            raise ConfigError(f"{place} needs a key of 1 to 1024 ASCII characters, no spaces; in YAML, quote it")
        if digest(key) in self._callers:
            raise ConfigError(f"{place} repeats a key")
        refuse_blank(entry, _FIELDS[2:], place)
        requests, tokens = (optional_integer(f"{rate} of {place}", entry.get(rate), 1, 2**50) for rate in _FIELDS[2:4])
        highest = optional_integer(f"highest_priority of {place}", entry.get("highest_priority"), *PRIORITY_RANGE)
        is_recorded = boolean(f"record_traffic of {place}", entry.get("record_traffic", True))
        self._callers[digest(key)] = Caller(str(name), digest(key), Rate(requests), Rate(tokens), highest, is_recorded)


def _key_from_environment() -> str | None:
    given = {name: os.environ[name] for name in KEY_VARIABLES if name in os.environ}
    if given and not any(given.values()):
        raise ConfigError(f"{next(iter(given))} is set but empty; give it a key, or unset it to serve without one")
    return next(filter(None, given.values()), None)


def _read_key_file(name: str) -> list[tuple[str, Any]]:
    path = Path(name).expanduser()
    entries: list[tuple[str, Any]]
    if path.suffix.lower() in (".yaml", ".yml", ".json"):
        content = read_config(name, "key file")
        if content.keys() != {"keys"} or not isinstance(content["keys"], list):
            raise ConfigError(f"{name} must hold a list under 'keys', and beside it only 'version'")
        entries = [
            (f"{name}, entry {number}", {"key": entry} if isinstance(entry, str) else entry)
            for number, entry in enumerate(content["keys"], 1)
        ]
    else:
        entries = [(place, {"key": line.strip()}) for place, line in read_lines(path) if line.lstrip()[0] != "#"]
    if not entries:
        raise ConfigError(f"{name} has no keys")
    return entries
