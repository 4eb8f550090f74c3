"""The rows of a user's task file, under the names that such files give their columns."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve.files.records import JSON_SUFFIXES, from_json_text, read_lines, read_records
from specserve.files.samples import read_chat_message
from specserve.files.tables import NoHeaderError, read_table
from specserve_eval.settings import ROW_SUFFIXES

SUFFIXES = ROW_SUFFIXES
PROMPT_KEYS = ("instruction", "context", "prompt", "question", "input")  # in the order in which they are joined
CHAT_KEYS = ("messages", "conversations", "input", "prompt")
SYSTEM_KEYS = ("system", "system_prompt", "system_message")
CALL_KEYS = ("expected_tool_calls", "tool_calls")
ANSWER_KEYS = (
    *("answer", "expected", "expected_answer", "expected_output", "answers", "target", "output"),
    *("ground_truth", "ground_truths", "ideal", "reference", "gold", "label", "completion"),
)
_WRAPPERS = ("body", "item")  # of OpenAI's batch files, and of its evals
_OBJECT_OPENING = re.compile(r"""\s*(\[\s*)?\{\s*['"]""")
_PYTHON_CHAT = re.compile(r"\[\{'(role|content)': ")  # as pandas writes a list of messages
_WANTED = "a prompt (or question, input, messages)"


@dataclass(frozen=True)
class Row:
    place: str  # the words that locate it, for an error
    fields: dict[str, Any]  # by their names in lower case; within the values, the case is kept

    def first(self, keys: Collection[str]) -> Any:
        """The value of the first of these columns that is filled."""
        return next((self.fields[key] for key in keys if self.fields.get(key) not in (None, "")), None)

    def structured(self, key: str) -> Any:
        return from_json_text(self.fields.get(key))

    def strictly_structured(self, key: str) -> Any:
        """For a column in which text that opens like an object can only be meant as one."""
        value = self.structured(key)
        if isinstance(value, str) and _OBJECT_OPENING.match(value):
            raise ConfigError(f"{self.place} has a {key} that is not valid JSON; its texts need double quotes")
        return value

    def chat(self) -> list[dict[str, Any]] | None:
        """Its messages, if it has such."""
        for key in CHAT_KEYS:
            is_meant_as_chat = key in CHAT_KEYS[:2] or _PYTHON_CHAT.match(str(self.fields.get(key)))
            value = self.strictly_structured(key) if is_meant_as_chat else self.structured(key)
            messages = [*map(_with_plain_keys, value)] if isinstance(value, list) else []
            is_chat = messages and all(isinstance(one, dict) and one.keys() & {"role", "from"} for one in messages)
            if is_chat:
                return [read_chat_message(message, self.place) for message in messages]
        return None

    def system(self) -> list[dict[str, Any]]:
        system = self.first(SYSTEM_KEYS)
        return [] if system is None else [{"role": "system", "content": self.text(system, "system message")}]

    def prompt(self) -> str:
        if self.fields.keys().isdisjoint(PROMPT_KEYS):
            raise ConfigError(f"{self.place} needs {_WANTED}")
        filled = [key for key in PROMPT_KEYS if self.fields.get(key) not in (None, "")]
        parts = {key: self.text(self.fields[key], "prompt") for key in filled}
        # A file may hold a question beside the whole prompt that was made of it.
        whole = [part for key, part in parts.items() if key == "prompt" or part not in parts.get("prompt", "")]
        return self.text("\n\n".join(whole), "prompt")

    def answer(self) -> Any:
        if self.fields.keys().isdisjoint(ANSWER_KEYS):
            raise ConfigError(f"{self.place} needs a prompt and an answer (or expected, target, output), like the rest")
        return next(self.fields[key] for key in ANSWER_KEYS if key in self.fields)

    def answer_texts(self, answer: Any) -> list[str]:
        return [self.text(entry, "answer") for entry in (answer if isinstance(answer, list) and answer else [answer])]

    def text(self, value: Any, what: str) -> str:
        text = str(value).strip() if isinstance(value, str | int | float) else ""
        if not text:
            raise ConfigError(f"{self.place} has an empty {what}, or one that is not text")
        if any(unicodedata.category(character) == "Cs" for character in text):
            raise ConfigError(f"{self.place} is not valid Unicode")
        return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))


def read_rows(path: Path) -> list[Row]:
    records: list[tuple[str, Any]]
    if path.suffix.lower() in JSON_SUFFIXES:
        records = read_records(path, keep_keys=True)
    elif path.suffix.lower() == ".txt":
        records = [*read_lines(path)]
    else:
        try:  # a title above the header may start with the name of a column
            records = [*read_table(path, lambda keys: _has_a_prompt(keys) and _has_an_answer(keys), _WANTED)]
            if short := next((place for place, cells in records if not _has_an_answer(cells)), None):
                raise ConfigError(f"{short} needs a prompt and an answer")
        except NoHeaderError:
            records = [*read_table(path, _has_a_prompt, _WANTED)]
    if not records:
        raise ConfigError(f"{path} has no prompts")
    return [_row(place, record) for place, record in records]


def _row(place: str, record: Any) -> Row:
    if isinstance(record, str | list):
        record = {"prompt": record}
    fields = _with_plain_keys(record) if isinstance(record, dict) else {}
    if not _has_a_prompt(fields):
        inner: Any = next((fields[key] for key in _WRAPPERS if isinstance(fields.get(key), dict)), {})
        fields = {key: value for key, value in fields.items() if key not in _WRAPPERS} | _with_plain_keys(inner)
    if not _has_a_prompt(fields):
        raise ConfigError(f"{place} needs {_WANTED}")
    return Row(place, fields)


def _spelled(key: str) -> str:
    return key.strip().lower().replace(" ", "_").replace("-", "_")


def _with_plain_keys(entry: Any) -> Any:
    return {_spelled(key): value for key, value in entry.items()} if isinstance(entry, dict) else entry


def _has_a_prompt(keys: Collection[str]) -> bool:
    return not set(map(_spelled, keys)).isdisjoint((*PROMPT_KEYS, *CHAT_KEYS))


def _has_an_answer(keys: Collection[str]) -> bool:
    return not set(map(_spelled, keys)).isdisjoint((*ANSWER_KEYS, *CALL_KEYS))
