"""The items of a user's file whose answers are texts or choices."""

import json
import re
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from specserve.errors import ConfigError
from specserve_eval.tasks.lm_eval_task import HISTORY
from specserve_eval.tasks.rows import Row, read_rows

_CHOICE_KEY = re.compile(r"(?:(?:option|choice)_?)?([a-z])")


@dataclass(frozen=True)
class _Row:
    place: str
    prompt: str
    answers: list[str]
    choices: dict[str, str]  # by letter
    history: list[dict[str, Any]]  # the messages before the prompt

    def by_letter(self) -> int | None:
        letter = self.answers[0].lower()
        return list(self.choices).index(letter) if letter in self.choices else None

    def by_text(self) -> int | None:
        """A number is never a position: nothing tells whether it counts from 0 or from 1."""
        texts, answer = list(self.choices.values()), self.answers[0]
        alike = [index for index, text in enumerate(texts) if text.casefold() == answer.casefold()]
        return texts.index(answer) if answer in texts else alike[0] if len(alike) == 1 else None


def has_choices(row: Row) -> bool:
    return bool(_choices(row))


def read_items(path: Path) -> list[tuple[str, dict[str, Any]]]:
    return items_of(read_rows(path))


def items_of(given: Sequence[Row]) -> list[tuple[str, dict[str, Any]]]:
    """Each after the words that locate it: `prompt` and `answers`, or `prompt`, `choices` and the `right` one."""
    rows = [*map(_row, given)]
    if odd := next((row for row in rows if bool(row.choices) != bool(rows[0].choices)), None):
        raise ConfigError(f"{odd.place}: either every item has choices, or none")
    items: list[dict[str, Any]] = [{"prompt": row.prompt, "answers": row.answers} for row in rows]
    if rows[0].choices:
        rights = zip(rows, _right_choices(rows), strict=True)
        items = [{"prompt": row.prompt, "choices": list(row.choices.values()), "right": right} for row, right in rights]
    if any(row.history for row in rows):
        items = [item | {HISTORY: json.dumps(row.history)} for item, row in zip(items, rows, strict=True)]
    return [(row.place, item) for row, item in zip(rows, items, strict=True)]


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


def _row(row: Row) -> _Row:
    answers, history = row.answer_texts(row.answer()), row.system()
    if chat := row.chat():
        history, prompt = history + chat[:-1], row.text(chat[-1]["content"], "prompt")
    else:
        prompt = row.prompt()
    return _Row(row.place, prompt, answers, _choices(row), history)


def _choices(row: Row) -> dict[str, str]:
    fields = {key: value for key, value in row.fields.items() if value not in (None, "")}
    listed = fields.get("choices", fields.get("options"))
    if listed is None:
        lettered = {found[1]: value for key, value in fields.items() if (found := _CHOICE_KEY.fullmatch(key))}
        given = dict(sorted(lettered.items())) if "a" in lettered and len(lettered) > 1 else {}
    elif isinstance(listed, list) and 2 <= len(listed) <= len(ascii_lowercase):
        given = dict(zip(ascii_lowercase, listed, strict=False))
    else:
        raise ConfigError(f"{row.place} needs 2 to 26 choices: a JSON list, or columns named A, B, C and so on")
    return {letter: row.text(choice, "choice") for letter, choice in given.items()}
