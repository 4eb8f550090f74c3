"""Reads the items in a user's file of prompts and expected answers."""

import re
import reprlib
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from specserve.errors import ConfigError
from specserve.files.records import JSON_SUFFIXES, read_records
from specserve.files.tables import read_table

_PROMPT_KEYS = ("instruction", "context", "prompt", "question", "input")  # in the order in which they are joined
_ANSWER_KEYS = ("answer", "expected", "expected_answer", "expected_output", "answers", "target", "output")
_CHOICE_KEY = re.compile(r"(?:(?:option|choice)_?)?([a-z])")
_WANTED = "a prompt (or question, input) and an answer (or expected, target, output)"


@dataclass(frozen=True)
class _Row:
    place: str
    prompt: str
    answers: list[str]
    choices: dict[str, str]  # by letter

    def by_letter(self) -> int | None:
        letter = self.answers[0].lower()
        return list(self.choices).index(letter) if letter in self.choices else None

    def by_text(self) -> int | None:
        """A number is never a position: nothing tells whether it counts from 0 or from 1."""
        texts, answer = list(self.choices.values()), self.answers[0]
        alike = [index for index, text in enumerate(texts) if text.casefold() == answer.casefold()]
        return texts.index(answer) if answer in texts else alike[0] if len(alike) == 1 else None


def read_items(path: Path) -> list[tuple[str, dict[str, Any]]]:
    """Each after the words that locate it: `prompt` and `answers`, or `prompt`, `choices` and the `right` one."""
    is_json = path.suffix.lower() in JSON_SUFFIXES
    records = read_records(path) if is_json else read_table(path, _has_both, _WANTED)
    rows = [_row(record, place) for place, record in records]
    if not rows:
        raise ConfigError(f"{path} has no prompts")
    if odd := next((row for row in rows if bool(row.choices) != bool(rows[0].choices)), None):
        raise ConfigError(f"{odd.place}: either every item has choices, or none")
    if not rows[0].choices:
        return [(row.place, {"prompt": row.prompt, "answers": row.answers}) for row in rows]
    return [
        (row.place, {"prompt": row.prompt, "choices": list(row.choices.values()), "right": right})
        for row, right in zip(rows, _right_choices(rows), strict=True)
    ]


def _right_choices(rows: list[_Row]) -> list[int]:
    """A choice's text may be a letter itself. Then the other rows tell which the answers are."""
    all_letters, all_texts = (None not in map(read, rows) for read in (_Row.by_letter, _Row.by_text))
    rights = []
    for row in rows:
        letter, text, answer = row.by_letter(), row.by_text(), reprlib.repr(row.answers[0])
        if None not in (letter, text) and letter != text and all_letters == all_texts:
            raise ConfigError(f"{row.place}: the answer {answer} is one choice's letter and another's text")
        right = letter if all_letters or text is None else text
        if right is None or len(row.answers) > 1:
            raise ConfigError(f"{row.place}: the answer {answer} is neither one of the choices nor its letter")
        rights.append(right)
    return rights


def _spelled(key: str) -> str:
    return key.replace(" ", "_").replace("-", "_")


def _has_both(keys: Collection[str]) -> bool:
    found = set(map(_spelled, keys))
    return not found.isdisjoint(_PROMPT_KEYS) and not found.isdisjoint(_ANSWER_KEYS)


def _row(record: Any, place: str) -> _Row:
    fields = {_spelled(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    if not _has_both(fields):
        raise ConfigError(f"{place} needs {_WANTED}")
    answer = next(fields[key] for key in _ANSWER_KEYS if key in fields)
    answers = [_text(entry, place, "answer") for entry in (answer if isinstance(answer, list) and answer else [answer])]
    filled = {key: value for key, value in fields.items() if value not in (None, "")}
    parts = {key: _text(filled[key], place, "prompt") for key in _PROMPT_KEYS if key in filled}
    # A file may hold a question beside the whole prompt that was made of it.
    whole = [part for key, part in parts.items() if key == "prompt" or part not in parts.get("prompt", "")]
    return _Row(place, _text("\n\n".join(whole), place, "prompt"), answers, _choices(filled, place))


def _choices(fields: dict[str, Any], place: str) -> dict[str, str]:
    listed = fields.get("choices", fields.get("options"))
    if listed is None:
        lettered = {found[1]: value for key, value in fields.items() if (found := _CHOICE_KEY.fullmatch(key))}
        given = dict(sorted(lettered.items())) if "a" in lettered and len(lettered) > 1 else {}
    elif isinstance(listed, list) and 2 <= len(listed) <= len(ascii_lowercase):
        given = dict(zip(ascii_lowercase, listed, strict=False))
    else:
        raise ConfigError(f"{place} needs 2 to 26 choices: a JSON list, or columns named A, B, C and so on")
    return {letter: _text(choice, place, "choice") for letter, choice in given.items()}


def _text(value: Any, place: str, what: str) -> str:
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    if not text:
        raise ConfigError(f"{place} has an empty {what}, or one that is not text")
    if any(unicodedata.category(character) == "Cs" for character in text):
        raise ConfigError(f"{place} is not valid Unicode")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
