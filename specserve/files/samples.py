"""Reads the chats and texts that users bring, from a file, a hub data set or recorded traffic, into one form."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve.files.records import JSON_SUFFIXES, from_json_text, read_lines, read_message, read_records
from specserve.files.traffic import Json, read_requests

_DATA_SET = re.compile(r"(?P<name>[\w-][\w.-]*/[\w.-]+)(?::(?P<config>[\w.-]*))?(?::(?P<split>[\w.-]+))?")
_FILE_SUFFIXES = (*JSON_SUFFIXES, ".txt", ".text", ".md", ".csv", ".tsv", ".parquet")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_TEMPLATE_INPUTS = ("tools", "chat_template_kwargs")


@dataclass(frozen=True)
class Sample:
    """A chat if it has messages, and otherwise plain text."""

    place: str  # the words that locate it, for an error
    # Each has a role and a text as its content. If the chat has been answered, the last is the assistant's.
    messages: list[Json] | None = None
    tools: list[Json] | None = None
    chat_template_kwargs: Json | None = None
    prompt: str = ""
    completion: str | None = None
    is_raw_prompt: bool = False  # it is known to be meant for the model as it stands, without a chat template
    temperature: float | None = None  # that a recorded request was sampled with
    # A recorded chat's last message as the model wrote it, with the markers of its reasoning and calls.
    written_reply: str | None = None

    @property
    def text(self) -> str:
        """All of a plain text."""
        return self.prompt + (self.completion or "")


class SourceKind(Enum):
    LINES = auto()
    JSON = auto()
    DATA_SET = auto()
    TRAFFIC = auto()


def source_kind(source: str) -> SourceKind:
    path = Path(source).expanduser()
    if path.is_dir():
        return SourceKind.TRAFFIC
    if not path.exists() and path.suffix.lower() not in _FILE_SUFFIXES and _DATA_SET.fullmatch(source):
        return SourceKind.DATA_SET
    return SourceKind.JSON if path.suffix.lower() in JSON_SUFFIXES else SourceKind.LINES


def read_samples(source: str) -> Iterator[Sample]:
    """Leaves out blank texts. An entry is checked only when it is reached, and a data set may have no end."""
    path = Path(source).expanduser()
    samples: Iterator[Sample]
    match source_kind(source):
        case SourceKind.LINES:
            samples = (Sample(place, prompt=line) for place, line in read_lines(path))
        case SourceKind.JSON:
            samples = (_sample(place, record) for place, record in _json_records(path))
        case SourceKind.DATA_SET:
            samples = (_sample(place, row) for place, row in _data_set_rows(source))
        case SourceKind.TRAFFIC:
            samples = read_traffic(source)
    return (sample for sample in samples if sample.messages or sample.text.strip())


def read_traffic(folder: str, backwards: bool = False) -> Iterator[Sample]:
    """In a random order, so any first few are a fair sample. Read backwards, the first few are other ones."""
    for place, record in read_requests(Path(folder).expanduser(), backwards):
        request, reply = record["request"], record["reply"]
        if isinstance(prompt := request.get("prompt"), str):
            temperature = request["temperature"]
            yield Sample(place, prompt=prompt, completion=reply["content"], is_raw_prompt=True, temperature=temperature)
        else:
            yield _recorded_chat(place, request, reply)


def _recorded_chat(place: str, request: Json, reply: Json) -> Sample:
    messages = list(request["messages"])
    begun = messages.pop()["content"] if request.get("continue_final_message") else ""
    answer = {"role": "assistant", "content": begun + reply["content"]}
    if reply.get("reasoning"):
        answer["reasoning"] = reply["reasoning"]
    if calls := reply.get("tool_calls"):
        # Mistral's templates want ids of nine letters and digits.
        answer["tool_calls"] = [
            {"id": f"call{number:05}", "type": "function", "function": call} for number, call in enumerate(calls)
        ]
    written = begun + reply["text"] if "text" in reply else begun + reply["content"]
    if request.get("include_reasoning") is False:  # then only a part of it has been stored
        written = None
    tools, variables = _template_inputs(request)
    return Sample(
        place, [*messages, answer], tools, variables, temperature=request["temperature"], written_reply=written
    )


def _json_records(path: Path) -> list[tuple[str, Any]]:
    """Keys are in lower case, except inside the template's inputs, where the case is part of the name."""
    records = read_records(path)
    if any(isinstance(record, dict) and record.keys() & _TEMPLATE_INPUTS for _, record in records):
        for (_, record), (_, as_written) in zip(records, read_records(path, keep_keys=True), strict=False):
            for key, value in as_written.items() if isinstance(as_written, dict) else ():
                if key.strip().lower() in _TEMPLATE_INPUTS:
                    record[key.strip().lower()] = value
    return records


def _data_set_rows(source: str) -> Iterator[tuple[str, Any]]:
    import datasets

    parts = _DATA_SET.fullmatch(source)
    assert parts
    name, config, split = parts.groups()
    try:
        splits = datasets.load_dataset(name, config or None, streaming=True)
        if split and split not in splits:
            raise ValueError(f"its splits are {', '.join(splits)}")
        for number, row in enumerate(splits[split or ("train" if "train" in splits else next(iter(splits)))], 1):
            yield f"{name}, row {number}", {key.lower(): value for key, value in row.items()}
    except Exception as error:  # the library and those under it raise many kinds
        raise ConfigError(f"{name} is neither a file nor a data set that can be read: {error}") from error


def _sample(place: str, record: Any) -> Sample:
    match record:
        case {"messages": [_, *_] as messages} | {"conversations": [_, *_] as messages}:
            return Sample(place, [read_chat_message(message, place) for message in messages], *_template_inputs(record))
        case [_, *_] as messages:
            return Sample(place, [read_chat_message(message, place) for message in messages])
        case {"prompt": str(prompt), "completion": str(completion)}:
            return Sample(place, prompt=prompt, completion=completion)
        case str(text) | {"text": str(text)} | {"content": str(text)} | {"prompt": str(text)}:
            return Sample(place, prompt=text)
    raise ConfigError(f'{place} needs "text", "prompt" or "messages"')


def _template_inputs(record: Json) -> tuple[list[Json] | None, Json | None]:
    return _column(record, "tools", list), _column(record, "chat_template_kwargs", dict)


def _column(record: Json, name: str, kind: type) -> Any:
    """A column of that name with anything else in it is not ours."""
    value = from_json_text(record.get(name))
    return value if value and isinstance(value, kind) else None


def read_chat_message(message: Any, place: str) -> Json:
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
