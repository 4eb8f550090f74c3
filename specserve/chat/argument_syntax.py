"""The ways in which models write a call's arguments, other than as JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Tags:
    """Each argument lies between tags. A string has no quotes, so only the tool's schema tells it from a number."""

    before_key: str
    before_value: str
    after_value: str

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {key: value if isinstance(value, str) else to_json(value) for key, value in arguments.items()}
        return "".join(
            self.before_key + key + self.before_value + text + self.after_value for key, text in texts.items()
        )


@dataclass(frozen=True)
class Literals:
    """Keys without quotes, and values that show their own type."""

    brackets: str
    assign: str
    separator: str
    # If set, it encloses strings, which then have no escapes, and objects at any depth are written like the arguments.
    raw_quote: str = ""

    def write(self, arguments: Mapping[str, Any]) -> str:
        members = (key + self.assign + self._value(value) for key, value in arguments.items())
        return self.brackets[0] + self.separator.join(members) + self.brackets[1]

    def _value(self, value: object) -> str:
        if not self.raw_quote:
            return repr(value) if isinstance(value, bool | None) else to_json(value)
        if isinstance(value, dict):
            return self.write(value)
        if isinstance(value, list):
            return f"[{self.separator.join(map(self._value, value))}]"
        return self.raw_quote + value + self.raw_quote if isinstance(value, str) else to_json(value)


PYTHON = Literals("()", "=", ", ")
