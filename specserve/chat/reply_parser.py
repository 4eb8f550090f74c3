"""Splits a reply into reasoning, content and tool calls as it arrives. How it is cut into chunks changes nothing.

The parser is a generator that reads the text from front to back, and yields whenever it needs more.
"""

import json
import re
from collections.abc import Generator
from dataclasses import dataclass
from typing import Literal, TypeVar

from specserve.chat.reply_form import ReplyForm
from specserve.chat.tool_formats import ARGUMENTS_MARKER

T = TypeVar("T")
Reading = Generator[None, None, T]
Kind = Literal["reasoning", "content", "name", "arguments"]

FUNCTION_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_ARGUMENT_KEYS = ("arguments", "parameters")


@dataclass
class ReplyPart:
    """A name opens a call, and is always whole. Arguments belong to the last name."""

    kind: Kind
    text: str


def _string(raw: str) -> str | None:
    try:
        return str(json.loads(raw)) if raw.startswith('"') else None
    except ValueError:
        return None


class ReplyParser:
    def __init__(self, form: ReplyForm) -> None:
        self._form, self._text, self._at, self._has_ended = form, "", 0, False
        self._pieces: list[ReplyPart] = []
        self._reading = self._reply()
        self.has_reasoned = False
        self.num_calls = 0
        self.is_call_open = False

    def feed(self, text: str, is_last: bool) -> list[ReplyPart]:
        if not self._form.markers:
            return [ReplyPart("content", text)] if text else []
        self._text, self._has_ended, self._pieces = self._text + text, is_last, []
        next(self._reading, None)
        return self._pieces

    def _reply(self) -> Reading[None]:
        form, style = self._form, self._form.style
        if form.reasoning:
            yield from self._skip()
            if (yield from self._take(form.reasoning.opener)) or form.reasoning.is_open:
                self.has_reasoned = True
                yield from self._skip()
                yield from self._pass_on("reasoning", form.reasoning.closer)
                yield from self._skip()
                yield from self._take(form.reasoning.next_message)
            else:
                self._at = 0
            for header in form.reasoning.answer_headers:
                yield from self._take(header)
        opener, start = style.opener if form.functions else "", self._at
        if form.functions and style.has_bare_calls and not (yield from self._calls(is_announced=False)):
            self._at = start
        if opener and form.structure and not self.num_calls:
            # The reply is either calls or an answer, and a marker within an answer is text.
            opener = opener if (yield from self._take(opener)) else ""
            self._at = start
        while (start := (yield from self._pass_on("content", opener))) >= 0:
            announced = self._at
            if not (yield from self._calls(is_announced=True)):
                self._emit("content", self._text[start:announced])
                self._at = announced

    def _calls(self, is_announced: bool) -> Reading[bool]:
        """Whether there was one. Models stray from their format, so every format's punctuation is taken."""
        yield from self._skip()
        is_list = is_announced and (yield from self._take("["))
        yield from self._skip()
        if not ((yield from self._call_object(is_announced)) or (is_announced and (yield from self._named_call()))):
            return False
        while True:
            yield from self._skip(",;")
            start = self._at
            if not (yield from self._call_object(is_announced)):
                self._at = start
                break
        if is_list:
            yield from self._take("]")
        yield from self._skip()
        closer = self._form.style.closer
        if not (yield from self._take(closer)) and self._has_ended and closer.startswith(self._text[self._at :]):
            self._at = len(self._text)  # the reply was cut off inside the marker
        yield from self._skip()
        return True

    def _call_object(self, is_announced: bool) -> Reading[bool]:
        if not (yield from self._take("{")):
            return False
        is_named, has_arguments, held = False, False, ""
        while True:
            yield from self._skip(",")
            if (yield from self._peek()) != '"':
                break
            key = _string((yield from self._value()))
            yield from self._skip(":")
            if key in _ARGUMENT_KEYS and not has_arguments:
                has_arguments, is_streamed = True, is_named and (yield from self._peek()) == "{"
                raw = yield from self._value(is_streamed)
                held = "" if is_streamed else _string(raw) or raw
            elif key == "name" and not is_named:
                if not (is_named := self._open_call(_string((yield from self._value())), is_announced)):
                    return False
            elif not (yield from self._value()):
                break
            if is_named:
                self._emit("arguments", held)
                held = ""
        if (yield from self._take("}")) and is_named:
            self._emit("arguments", "" if has_arguments else "{}")
            self.is_call_open = False
        return is_named

    def _named_call(self) -> Reading[bool]:
        """Mistral's later form: the name, then the arguments."""
        start = self._at
        while FUNCTION_NAME.fullmatch((yield from self._peek())):
            self._at += 1
        name = self._text[start : self._at]
        yield from self._take(ARGUMENTS_MARKER)
        if (yield from self._peek()) != "{" or not self._open_call(name, is_announced=True):
            return False
        yield from self._value(is_streamed=True)
        self.is_call_open = not self._is_value_whole
        return True

    def _open_call(self, name: str | None, is_announced: bool) -> bool:
        """Without a marker, an object that has a name is a call only if that is a function's."""
        is_known = any(function.name == name for function in self._form.functions)
        if name is None or not (is_known or (is_announced and FUNCTION_NAME.fullmatch(name))):
            return False
        self.num_calls, self.is_call_open = self.num_calls + 1, True
        self._emit("name", name)
        return True

    def _value(self, is_streamed: bool = False) -> Reading[str]:
        """The text of one JSON value, valid or not. A marker ends one that lacks its last bracket."""
        start, depth, is_in_string, is_escaped = self._at, 0, False, False
        self._is_value_whole = False
        while not self._is_value_whole and (char := (yield from self._peek())):
            if is_in_string:
                is_in_string, is_escaped = is_escaped or char != '"', char == "\\" and not is_escaped
            elif char == "<" or (depth == 0 and char in ",}]"):
                break
            else:
                is_in_string, depth = char == '"', depth + (char in "{[") - (char in "}]")
            self._at += 1
            self._emit("arguments", char if is_streamed else "")
            self._is_value_whole = depth == 0 and not is_in_string and char in '"}]'
        return self._text[start : self._at]

    def _pass_on(self, kind: Kind, marker: str) -> Reading[int]:
        """Up to the marker and the space before it. Returns where those begin, or -1 at the end of the reply."""
        while True:
            start = self._at
            if marker:
                yield from self._skip()
                if (yield from self._take(marker)):
                    return start
            char = yield from self._peek()
            self._at += len(char)
            self._emit(kind, self._text[start : self._at])
            if not char:
                return -1

    def _skip(self, punctuation: str = "") -> Reading[None]:
        while (char := (yield from self._peek())) and (char.isspace() or char in punctuation):
            self._at += 1

    def _take(self, word: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(word)]) != word:
            if self._has_ended or not word.startswith(ahead):
                return False
            yield
        self._at += len(word)
        return True

    def _peek(self) -> Reading[str]:
        """Empty at the end of the reply."""
        while self._at == len(self._text) and not self._has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def _emit(self, kind: Kind, text: str) -> None:
        is_surplus = kind in ("name", "arguments") and self.num_calls > 1 and not self._form.may_call_several
        if not text or is_surplus:
            return
        if self._pieces and self._pieces[-1].kind == kind != "name":
            self._pieces[-1].text += text
        else:
            self._pieces.append(ReplyPart(kind, text))
