"""Reads a user's prompts: text with one on each line, JSON Lines, or a JSON array."""

import json
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError

MAX_BYTES = 64 << 20
_ROLES = ("system", "developer", "user", "assistant", "tool")

Messages = list[dict[str, Any]]


def as_chat(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def read_records(path: Path) -> list[tuple[str, Any]]:
    """The file's entries, each with the words that locate it. Keys are in lower case."""
    kind = path.suffix.lower()
    if kind in (".csv", ".tsv", ".xlsx", ".xls"):
        raise ConfigError(f"{path} is a table; save the prompts as .txt, one on each line, or as .jsonl")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ConfigError(f"{path} is larger than {MAX_BYTES} bytes")
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"cannot read {path} as UTF-8 text: {error}") from error
    if "\0" in text:
        raise ConfigError(f"cannot read {path} as UTF-8 text: it has NUL bytes")

    if kind == ".json":
        entries = _parse(text, str(path))
        if not isinstance(entries, list):
            raise ConfigError(f"{path} must hold a JSON array")
        return [(f"{path}, entry {number}", entry) for number, entry in enumerate(entries, 1)]
    lines = [
        (f"{path}, line {number}", line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()
    ]
    return [(place, _parse(line, place)) for place, line in lines] if kind in (".jsonl", ".ndjson") else lines


def read_prompts(path: Path) -> list[Messages]:
    prompts = [_messages(record, place) for place, record in read_records(path)]
    if not prompts:
        raise ConfigError(f"{path} has no prompts")
    return prompts


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text, object_hook=lambda entry: {key.strip().lower(): value for key, value in entry.items()})
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{place} is not valid JSON: {error}") from error


def _messages(record: Any, place: str) -> Messages:
    match record:
        case str(text) | {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            return as_chat(text)
        case {"messages": [_, *_] as messages}:
            return [_message(message, place) for message in messages]
    raise ConfigError(f'{place} needs a non-empty "prompt", "messages" or "turns"')


def _message(message: Any, place: str) -> dict[str, Any]:
    role = str(message.get("role")).strip().lower() if isinstance(message, dict) else None
    if role not in _ROLES:
        raise ConfigError(f"{place} has a message whose role is {role!r}, not one of {', '.join(_ROLES)}")
    return {**message, "role": role}
