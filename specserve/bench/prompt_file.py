"""Reads a user's prompts: text with one on each line, JSON Lines, or a JSON array."""

from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve.files.records import read_message, read_records

Messages = list[dict[str, Any]]


def as_chat(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def read_prompts(path: Path) -> list[Messages]:
    prompts = [_messages(record, place) for place, record in read_records(path)]
    if not prompts:
        raise ConfigError(f"{path} has no prompts")
    return prompts


def _messages(record: Any, place: str) -> Messages:
    match record:
        case str(text) | {"prompt": str(text)} | {"turns": [str(text), *_]} if text.strip():
            return as_chat(text)
        case {"messages": [_, *_] as messages}:
            return [read_message(message, place) for message in messages]
    raise ConfigError(f'{place} needs a non-empty "prompt", "messages" or "turns"')
