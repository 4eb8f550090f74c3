"""Reads the arguments of a tool call, which a model that follows no grammar may write wrongly."""

import json
import re
from typing import Any

from specserve.server.http.json_body import parse_body

INPUT = "input"  # the one argument of the function that stands for a custom tool

_INPUT_OPENING = re.compile(rf'\s*\{{\s*"{INPUT}"\s*:\s*"')
_LONGEST_OPENING = 64
# Whole characters of a JSON string. The halves of a surrogate pair are taken only together.
_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4}'
    r"|\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2})*+"
)
_LONGEST_ESCAPE = 12


def arguments_object(text: str) -> dict[str, Any]:
    """Empty unless the text is an object that a client can read and send back."""
    try:
        arguments = json.loads(text, strict=False)
        sent_back = {"messages": [{"content": [{"input": arguments}]}]}
        parse_body(json.dumps(sent_back, allow_nan=False).encode())
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}


class InputReader:
    """Takes a custom tool's input out of `{"input": "..."}` as it arrives, however it is cut."""

    def __init__(self) -> None:
        self._unread, self._has_opened, self._has_closed = "", False, False

    def feed(self, text: str) -> str:
        if self._has_closed:
            return ""
        self._unread += text
        if not self._has_opened:
            if not (opening := _INPUT_OPENING.match(self._unread, endpos=_LONGEST_OPENING)):
                return ""
            self._unread, self._has_opened = self._unread[opening.end() :], True
        return self._read(is_last=False)

    def finish(self) -> str:
        """What is left. Of arguments in another form, that is their only string, or else all their text."""
        if self._has_opened:
            return self._read(is_last=True)
        arguments = arguments_object(self._unread)
        values = [arguments[INPUT]] if INPUT in arguments else list(arguments.values())
        return values[0] if len(values) == 1 and isinstance(values[0], str) else self._unread

    def _read(self, is_last: bool) -> str:
        parts, text, at = [], self._unread, 0
        while not self._has_closed:
            whole = _CHARACTERS.match(text, at)
            assert whole
            parts.append(json.loads(f'"{whole[0]}"', strict=False))
            at = whole.end()
            self._has_closed = text.startswith('"', at)
            may_be_cut = len(text) - at < _LONGEST_ESCAPE and not is_last
            if self._has_closed or may_be_cut or at == len(text):
                break
            parts.append("\\")  # it starts no escape, so it is text
            at += 1
        self._unread = text[at:]
        return "".join(parts)
