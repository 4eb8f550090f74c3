"""Turns a user's file or data set into windows of calibration tokens."""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from specserve.errors import ConfigError, RequestError
from specserve.files.records import JSON_SUFFIXES, read_lines, read_message, read_records
from specserve.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# No tokenizer packs more into a token on average. Text past that is not even tokenized.
_CHARACTERS_PER_TOKEN = 32
_DATA_SET = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(?::(?P<config>[\w.-]*))?(?::(?P<split>[\w.-]+))?")
_FILE_SUFFIXES = (*JSON_SUFFIXES, ".txt", ".text", ".md", ".csv", ".tsv", ".parquet")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def read_calibration(source: str, checkpoint: Checkpoint, num_samples: int, seq_len: int) -> torch.Tensor:
    path, most_characters = Path(source).expanduser(), _CHARACTERS_PER_TOKEN * num_samples * seq_len
    records: Iterable[tuple[str, Any]]
    if not path.exists() and path.suffix.lower() not in _FILE_SUFFIXES and (name := _DATA_SET.fullmatch(source)):
        records = _data_set(**name.groupdict())
    elif path.suffix.lower() in JSON_SUFFIXES:
        records = read_records(path)
    else:
        records = [(source, "\n".join(line for _, line in read_lines(path)))]
    documents = (_tokens(record, place, checkpoint, most_characters) for place, record in records)
    return cut_windows(documents, checkpoint, num_samples, seq_len, source)


def cut_windows(
    documents: Iterable[list[int]], checkpoint: Checkpoint, num_samples: int, seq_len: int, source: str
) -> torch.Tensor:
    """The documents end to end, cut into [at most num_samples, seq_len]. Reads no more of them than that takes."""
    tokens: list[int] = []
    for document in documents:
        tokens += [token for token in document if token < checkpoint.num_tokens]
        if len(tokens) >= num_samples * seq_len:
            break
    if len(tokens) < 2:
        raise ConfigError(f"{source} has no text to calibrate on")
    length = min(seq_len, len(tokens))
    windows = min(num_samples, len(tokens) // length)
    if windows * length < num_samples * seq_len:
        logger.warning("%s gives only %d of the %d calibration tokens", source, windows * length, num_samples * seq_len)
    return torch.tensor(tokens[: windows * length]).view(windows, length)


def _data_set(name: str, config: str | None, split: str | None) -> Iterator[tuple[str, Any]]:
    import datasets

    try:
        splits = datasets.load_dataset(name, config or None, streaming=True)
        if split and split not in splits:
            raise ValueError(f"its splits are {', '.join(splits)}")
        for number, row in enumerate(splits[split or ("train" if "train" in splits else next(iter(splits)))], 1):
            yield f"{name}, row {number}", {key.lower(): value for key, value in row.items()}
    except Exception as error:  # the library and those under it raise many kinds
        raise ConfigError(f"{name} is neither a file nor a data set that can be read: {error}") from error


def _tokens(record: Any, place: str, checkpoint: Checkpoint, most_characters: int) -> list[int]:
    tokenizer = checkpoint.tokenizer
    match record:
        case {"messages": [_, *_] as messages} | {"conversations": [_, *_] as messages} | ([_, *_] as messages):
            try:
                text = tokenizer.render_chat_repeatably([_message(message, place) for message in messages])
            except RequestError as error:
                raise ConfigError(f"{place}: {error}") from error
            is_plain = False
        case {"prompt": str(prompt), "completion": str(completion)}:
            text, is_plain = prompt + completion, True
        case str(text) | {"text": str(text)} | {"content": str(text)} | {"prompt": str(text)}:
            is_plain = True
        case _:
            raise ConfigError(f'{place} needs "text", "prompt" or "messages"')
    if not text.strip():
        return []
    try:
        text = text[:most_characters]
        return tokenizer.encode_with_one_bos(text) if is_plain else tokenizer.encode(text, add_special_tokens=False)
    except TypeError as error:
        raise ConfigError(f"{place} is not valid Unicode") from error


def _message(message: Any, place: str) -> dict[str, Any]:
    match message:
        case {"from": str(speaker), "value": content}:
            message = {"role": _SHAREGPT_ROLES.get(speaker.lower(), speaker), "content": content}
    checked = read_message(message, place)
    match checked.get("content"):
        case str():
            return checked
        case None if checked.get("tool_calls"):
            return checked | {"content": ""}
        case list(parts) if all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            return checked | {"content": "\n".join(part["text"] for part in parts)}
    raise ConfigError(f"{place} has a message whose content is not text")
