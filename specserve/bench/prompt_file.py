"""Reads a user's prompts: text with one on each line, JSON Lines, a JSON array, or recorded traffic."""

from itertools import islice
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve.files.records import read_message, read_records
from specserve.files.samples import read_traffic

Messages = list[dict[str, Any]]

RECORDED_PROMPTS = 32  # of the thousands in a folder, which would take hours to time


def as_chat(text: str) -> Messages:
    return [{"role": "user", "content": text}]


def read_prompts(path: Path) -> list[Messages]:
    if path.is_dir():
        asked = (one.messages[:-1] if one.messages else as_chat(one.prompt) for one in read_traffic(str(path)))
        prompts = list(islice(filter(None, asked), RECORDED_PROMPTS))
    else:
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
