"""Reads the files of prompts and texts that users bring: plain text, JSON Lines, or a JSON array."""

import contextlib
import json
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError

MAX_BYTES = 64 << 20
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ROLES = ("system", "developer", "user", "assistant", "tool")


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_BYTES} bytes")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {path} as UTF-8 text: {error}") from error
    if "\0" in text:
        raise ConfigError(f"cannot read {path} as UTF-8 text: it has NUL bytes")
    return text


def read_lines(path: Path) -> list[tuple[str, str]]:
    """The lines that are not blank, each after the words that locate it."""
    if path.suffix.lower() in (".csv", ".tsv", ".xlsx", ".xls", ".parquet"):
        raise ConfigError(f"{path} is a table; save its texts as .txt, one on each line, or as .jsonl")
    lines = read_text(path).split("\n")
    return [(f"{path}, line {number}", line) for number, line in enumerate(lines, 1) if line.strip()]


def read_records(path: Path, keep_keys: bool = False) -> list[tuple[str, Any]]:
    """The file's entries, each after the words that locate it. Keys are in lower case, unless they are kept."""
    kind, lines = path.suffix.lower(), read_lines(path)
    if kind == ".json":
        entries = _parse("\n".join(line for _, line in lines), str(path), keep_keys)
        if not isinstance(entries, list):
            raise ConfigError(f"{path} must hold a JSON array")
        return [(f"{path}, entry {number}", entry) for number, entry in enumerate(entries, 1)]
    if kind in JSON_SUFFIXES:
        return [(place, _parse(line.strip(), place, keep_keys)) for place, line in lines]
    return [(place, line.strip()) for place, line in lines]


def from_json_text(value: Any) -> Any:
    """Tables and data sets hold lists and objects as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def _with_plain_keys(entry: dict[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in entry.items()}


def _parse(text: str, place: str, keep_keys: bool) -> Any:
    try:
        return json.loads(text, object_hook=None if keep_keys else _with_plain_keys)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place} is not valid JSON: {error}") from error


def read_message(message: Any, place: str) -> dict[str, Any]:
    role = str(message.get("role")).strip().lower() if isinstance(message, dict) else None
    if role not in _ROLES:
        raise ConfigError(f"{place} has a message whose role is {role!r}, not one of {', '.join(_ROLES)}")
    return {**message, "role": role}
