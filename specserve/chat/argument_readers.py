"""Reads a call's arguments in the model's syntax, and emits them as JSON while they are being written.

Each reader returns whether the arguments were complete.
"""

import json
import re
import sys
from json.encoder import encode_basestring

from specserve.chat.argument_syntax import PYTHON, PYTHON_WORDS, Literals, Tags, to_json
from specserve.chat.scanner import Emit, Reading, Scanner
from specserve.chat.tool_formats import ToolFormat
from specserve.grammar.json_schema import Schema, property_types
from specserve.structured_outputs import MAX_SCHEMA_DEPTH

COMMAS = re.compile(r"[\s,]*")
_JSON_FILLING = re.compile(r'[^"{}\[\],<]*')
_STRING_FILLING = re.compile(r'[^"\\]*')
_WORD = re.compile(r"[^,\])}<\n]*")
_KEY = re.compile(r"[^:=,(){}\[\]<\n]*")
_TAG_KEY = re.compile(r"[^<>\n]*")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(r"[+-]?([0-9]{1,20}\.[0-9]{0,20}|\.?[0-9]{1,20})")
_HEX = re.compile("[0-9a-fA-F]+")
_QUOTES = ('"""', "'''", '"', "'")
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": ""} | {char: char for char in "\\/'\""}
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_CONSTANTS = {"true": "boolean", "false": "boolean", "null": "null"}
_FIRST_CHARACTERS = {"number": "-0123456789", "array": "[", "object": "{"}
_LONGEST_CONSTANT = len("false")


def _escaped(text: str) -> str:
    return encode_basestring(text)[1:-1]


def read_json(scanner: Scanner, emit: Emit) -> Reading[bool]:
    """Passes on the text of one value, valid or not. A marker ends one that lacks its last bracket."""
    depth = 0
    while True:
        yield from scanner.run(_JSON_FILLING, emit)
        char = yield from scanner.peek()
        if char in ("", "<") or (depth == 0 and char in ",}]"):
            return False
        emit((yield from scanner.read()))
        depth += (char in "{[") - (char in "}]")
        if char == '"' and not (yield from _rest_of_json_string(scanner, emit)):
            return False
        if depth == 0:
            return True


def _rest_of_json_string(scanner: Scanner, emit: Emit) -> Reading[bool]:
    while True:
        yield from scanner.run(_STRING_FILLING, emit)
        emit(char := (yield from scanner.read()))
        if char != "\\":
            return char == '"'
        emit((yield from scanner.read()))


class LiteralReader:
    """For Python's literals and Gemma's. It takes JSON as well, since models mix them."""

    def __init__(self, scanner: Scanner, syntax: Literals, emit: Emit) -> None:
        self._scanner, self._syntax, self._emit = scanner, syntax, emit

    def arguments(self) -> Reading[bool]:
        yield from self._scanner.take_loosely(self._syntax.brackets[0])
        return (yield from self._entries(self._syntax.brackets[1], has_keys=True, depth=1))

    def value(self, depth: int) -> Reading[bool]:
        scanner = self._scanner
        yield from scanner.skip()
        if quote := (yield from self._quote()):
            return (yield from self._string(quote))
        if closer := {"{": "}", "[": "]", "(": ")"}.get((yield from scanner.peek())):
            yield from scanner.read()
            return depth <= MAX_SCHEMA_DEPTH and (yield from self._entries(closer, closer == "}", depth + 1))
        word = (yield from scanner.run(_WORD)).strip()
        if not word or not (yield from scanner.peek()):
            return False
        self._emit(_word_as_json(word))
        return True

    def _entries(self, closer: str, has_keys: bool, depth: int) -> Reading[bool]:
        self._emit("{" if has_keys else "[")
        separator = ""
        while True:
            yield from self._scanner.skip(COMMAS)
            if (yield from self._scanner.take(closer)):
                self._emit("}" if has_keys else "]")
                return True
            self._emit(separator)
            if (has_keys and not (yield from self._key())) or not (yield from self.value(depth)):
                return False
            separator = ", "

    def _key(self) -> Reading[bool]:
        if quote := (yield from self._quote()):
            yield from self._string(quote)
        elif key := (yield from self._scanner.run(_KEY)).strip():
            self._emit(to_json(key))
        else:
            return False
        self._emit(": ")
        return (yield from self._scanner.take_loosely(":")) or (yield from self._scanner.take_loosely("="))

    def _quote(self) -> Reading[str]:
        for quote in (self._syntax.raw_quote, *_QUOTES):
            if quote and (yield from self._scanner.take(quote)):
                return quote
        return ""

    def _string(self, quote: str) -> Reading[bool]:
        markers = (quote,) if quote == self._syntax.raw_quote else (quote, "\\")
        self._emit('"')
        while (marker := (yield from self._scanner.until(markers, self._emit_text))) == "\\":
            yield from self._escape()
        self._emit('"' if marker else "")
        return bool(marker)

    def _escape(self) -> Reading[None]:
        char = yield from self._scanner.read()
        if char in _HEX_DIGITS:
            start, digits = self._scanner.position, (yield from self._scanner.read(_HEX_DIGITS[char]))
            if _HEX.fullmatch(digits) and int(digits, 16) <= sys.maxunicode:
                self._emit(json.dumps(chr(int(digits, 16)))[1:-1])  # as an escape, since it may be half of a pair
                return
            self._scanner.rewind(start)
        self._emit_text(_ESCAPES.get(char, "\\" + char))

    def _emit_text(self, text: str) -> None:
        self._emit(_escaped(text))


def _word_as_json(word: str) -> str:
    word = PYTHON_WORDS.get(word, word)
    if word in _CONSTANTS or _NUMBER.fullmatch(word):
        return word
    return to_json(float(word) if _PYTHON_NUMBER.fullmatch(word) else word)


class _UnquotedValue:
    """Held back for as long as it could be something other than a string."""

    def __init__(self, types: set[str], emit: Emit) -> None:
        self._types, self._emit = types, emit
        self._held: list[str] = []
        self._beginning = ""
        self._is_streaming = False

    def add(self, text: str) -> None:
        if self._is_streaming:
            self._emit(_escaped(text))
            return
        self._held.append(text)
        if len(self._beginning) <= _LONGEST_CONSTANT:
            self._beginning += "".join(text.split())
        others = "".join(_FIRST_CHARACTERS.get(name, "") for name in self._types)
        if self._types == {"string"} or (len(self._beginning) > _LONGEST_CONSTANT and self._beginning[0] not in others):
            self._is_streaming = True
            self._emit('"' + _escaped("".join(self._held)))

    def finish(self, is_whole: bool) -> None:
        text, end = "".join(self._held), '"' if is_whole else ""
        if self._is_streaming:
            self._emit(end)
        else:
            self._emit((is_whole and self._typed(text.strip())) or f'"{_escaped(text)}{end}')

    def _typed(self, text: str) -> str | None:
        # Where a string is allowed, "none" is an ordinary word.
        constant = PYTHON_WORDS.get(text if "string" in self._types else text.capitalize(), text)
        if _CONSTANTS.get(constant) in self._types or (constant == "null" and "string" not in self._types):
            return constant
        if _NUMBER.fullmatch(text):
            return text if "number" in self._types else None
        if {"[": "array", "{": "object"}.get(text[:1]) not in self._types:
            return None
        try:
            return json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False).encode().decode()
        except (ValueError, RecursionError):
            return None


class TagReader:
    def __init__(self, scanner: Scanner, style: ToolFormat, schema: Schema, emit: Emit) -> None:
        assert isinstance(style.syntax, Tags)
        self._scanner, self._syntax, self._emit = scanner, style.syntax, emit
        self._tail, self._end = style.tail, style.end
        self._types = property_types(schema)

    def arguments(self) -> Reading[bool]:
        scanner, syntax, separator = self._scanner, self._syntax, ""
        self._emit("{")
        while (yield from scanner.take_loosely(syntax.before_key)):
            key = (yield from scanner.run(_TAG_KEY)).strip()
            if not (yield from scanner.take_loosely(syntax.before_value)):
                return False
            yield from scanner.take("\n" if syntax.before_value.endswith("\n") else "")
            self._emit(f"{separator}{to_json(key)}: ")
            if not (yield from self._value(self._types(key))):
                return False
            separator = ", "
        is_whole = yield from scanner.is_at(self._tail)
        self._emit("}" if is_whole else "")
        if not is_whole:
            yield from scanner.take_loosely(syntax.before_key, may_be_cut=True)
        return is_whole

    def _value(self, types: set[str]) -> Reading[bool]:
        if "string" not in types:
            yield from self._scanner.skip()
            if (yield from self._scanner.peek()) in ("[", "{"):
                is_whole = yield from LiteralReader(self._scanner, PYTHON, self._emit).value(depth=1)
                return (yield from self._to_end(lambda _: None, may_be_text=False)) and is_whole
        value = _UnquotedValue(types, self._emit)
        is_whole = yield from self._to_end(value.add, may_be_text="string" in types)
        value.finish(is_whole)
        return is_whole

    def _to_end(self, emit: Emit, may_be_text: bool) -> Reading[bool]:
        """Models sometimes leave out the closing tag, and a file that they write may hold any tag."""
        scanner, closer = self._scanner, self._syntax.after_value
        closers = (closer.rstrip(), closer.strip())
        next_tags = ("\n" + self._tail,) if may_be_text else (self._tail, self._syntax.before_key)
        while marker := (yield from scanner.until((*closers, *next_tags), emit)):
            after = scanner.position
            if marker in closers:
                if (yield from self._has_no_more_text()):
                    return True
            elif not may_be_text or (yield from self._takes_rest_of_reply()):
                scanner.rewind(after - len(marker))
                return True
            scanner.rewind(after)
            emit(marker)
        return False

    def _has_no_more_text(self) -> Reading[bool]:
        """Whether another argument follows, or the end of the call or of the reply."""
        scanner = self._scanner
        yield from scanner.skip()
        for following in (self._syntax.before_key, self._tail):
            if (yield from scanner.is_at(following)):
                return True
            yield from scanner.take_loosely(following, may_be_cut=True)
        return not (yield from scanner.peek())

    def _takes_rest_of_reply(self) -> Reading[bool]:
        """Whether nothing is left but the end of the calls."""
        if not (yield from self._scanner.take_loosely(self._end)):
            return False
        yield from self._scanner.skip()
        return not (yield from self._scanner.peek())
