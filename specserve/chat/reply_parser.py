"""Splits a reply into reasoning, content and tool calls as it arrives. How it is cut into chunks changes nothing.

The parser is a generator that reads the text from front to back, and yields whenever it needs more.
"""

import json
import re
from dataclasses import dataclass
from typing import Literal

from specserve.chat.argument_readers import COMMAS, LiteralReader, TagReader, read_json
from specserve.chat.argument_syntax import Literals, Tags
from specserve.chat.reply_form import ReplyForm
from specserve.chat.scanner import Reading, Scanner
from specserve.chat.tool_formats import FUNCTION_NAME, MISTRAL_WITH_IDS, ToolFormat
from specserve.grammar.json_schema import Schema

Kind = Literal["reasoning", "content", "name", "arguments"]

_ARGUMENT_KEYS = ("arguments", "parameters")
_NAME_CHARACTERS = re.compile(r"[\w.:-]*", re.ASCII)
_BETWEEN_OBJECTS = re.compile(r"[\s,;]*")
_NO_ARGUMENTS = ("null", '""')
# Text that proves to be no call is read again, and may hold further openers. Without a limit, that is quadratic.
_MAX_CHARACTERS_READ_AGAIN = 1 << 16
# Harmony, in which gpt-oss writes a reply as several messages, each with a header.
_HEADER_OPENERS = ("<|start|>", "<|channel|>", "to=")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>", "<|start|>", "<|channel|>")
_RECIPIENT = re.compile(r"\bto=(?!assistant\b)(?:functions\.)?([\w.:-]+)", re.ASCII)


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
        self._form, self._scanner, self._is_plain = form, Scanner(), not form.markers
        self._schemas = {function.name: function.parameters or {} for function in form.functions}
        self._pieces: list[tuple[Kind, list[str]]] = []  # joined at the end of `feed`, to copy a long text only once
        self._num_read_again = 0
        self._space = ""  # held back, since whitespace before a marker belongs to the marker
        self._reading = self._messages() if form.is_in_channels else self._reply()
        self.has_reasoned = False
        self.num_calls = 0
        self.is_call_open = False

    def feed(self, text: str, is_last: bool) -> list[ReplyPart]:
        if self._is_plain:
            return [ReplyPart("content", text)] if text else []
        self._pieces = []
        self._scanner.extend(text, is_last)
        next(self._reading, None)
        return [ReplyPart(kind, "".join(texts)) for kind, texts in self._pieces]

    def _reply(self) -> Reading[None]:
        form, scanner = self._form, self._scanner
        yield from self._reasoning()
        if form.functions and form.style.has_bare_calls:
            yield from self._calls(form.style.start, is_announced=False)
        openers = form.openers
        # The reply is either calls or an answer, and a marker within an answer is text.
        if openers and form.structure and not self.num_calls and not (yield from scanner.is_at(form.style.opener)):
            openers = ()
        while opener := (yield from scanner.until(openers, self._content if openers else self._bare_content)):
            if opener == form.style.opener:
                has_called = yield from self._calls(form.style.start.removeprefix(opener), is_announced=True)
            else:
                scanner.rewind(scanner.position - len(opener))
                if not (has_called := (yield from self._calls("", is_announced=False))):
                    yield from scanner.take(opener)
            if not has_called:
                self._content(opener)
            if self._num_read_again > _MAX_CHARACTERS_READ_AGAIN:
                self._emit("content", self._space)
                openers, self._space = (), ""
        self._emit("content", self._space)

    def _reasoning(self) -> Reading[None]:
        reasoning, scanner = self._form.reasoning, self._scanner
        if reasoning and ((yield from scanner.take_loosely(reasoning.opener)) or reasoning.is_open):
            self.has_reasoned = True
            yield from scanner.skip()
            if not (yield from self._thoughts(reasoning.closer)):
                self._emit("reasoning", self._space)
            self._space = ""
            yield from scanner.skip()

    def _thoughts(self, closer: str) -> Reading[bool]:
        """Whether they end before the reply does. Models forget the closer, so calls that end a reply end them too."""
        scanner, style = self._scanner, self._form.style
        call_beginning = style.start.removeprefix(style.opener) + style.head.partition("%s")[0]
        while (marker := (yield from scanner.until((closer, *self._form.openers[:1]), self._thought))) == style.opener:
            start, held = scanner.position - len(marker), [marker]
            if not (yield from scanner.is_at(call_beginning)):
                self._thought(marker)
                continue
            marker = yield from scanner.until((closer,), held.append)
            text = "".join(held)
            if not marker and text.rstrip().endswith((style.end or style.tail).strip()):
                scanner.rewind(start)
                return True
            self._thought(text)
            break
        return bool(marker)

    def _messages(self) -> Reading[None]:
        scanner, reasoning = self._scanner, self._form.reasoning
        header = "analysis" if reasoning and reasoning.is_open else (yield from self._header())
        has_answered = False
        while True:
            recipient = _RECIPIENT.search(header)
            if recipient and self._schemas and self._open_call(recipient[1], is_announced=True):
                end = yield from self._message_arguments()
                has_answered = False
            elif "analysis" in _RECIPIENT.sub("", header):
                self._space = "\n" if self.has_reasoned else ""
                self.has_reasoned = True
                yield from scanner.skip()
                end = yield from scanner.until(_MESSAGE_ENDS, self._thought)
            else:
                if has_answered and (yield from scanner.peek()):  # as after a preamble
                    self._bare_content("\n")
                start = scanner.position
                end = yield from scanner.until(() if self._form.structure else _MESSAGE_ENDS, self._bare_content)
                has_answered |= scanner.position - len(end) > start
            if not end:
                return
            if end in _HEADER_OPENERS:
                scanner.rewind(scanner.position - len(end))
            header = yield from self._header()

    def _message_arguments(self) -> Reading[str]:
        """Returns the marker that ends the message."""
        scanner = self._scanner
        yield from scanner.skip()
        first = yield from scanner.peek()
        if first not in ("{", "<", ""):
            return (yield from scanner.until(_MESSAGE_ENDS, self._arguments))
        if first == "{":
            self.is_call_open = not (yield from read_json(scanner, self._arguments))
        else:
            self._arguments("{}")
            self.is_call_open = False
        return (yield from scanner.until(_MESSAGE_ENDS, lambda _: None))

    def _header(self) -> Reading[str]:
        """Empty if the text goes on without one, as it does when the prompt has begun the message."""
        pieces: list[str] = []
        for opener in _HEADER_OPENERS:
            if (yield from self._scanner.is_at(opener)):
                yield from self._scanner.until(("<|message|>",), pieces.append)
                break
        return "".join(pieces)

    def _calls(self, lead: str, is_announced: bool) -> Reading[bool]:
        """Whether there was one. Models stray from their format, so JSON's and Mistral's forms are always taken."""
        scanner, style, start = self._scanner, self._form.style, self._scanner.position
        if not style.has_call_objects and (yield from self._named_calls(style, lead, is_announced)):
            return True
        scanner.rewind(start)
        if (yield from self._call_objects(is_announced)):
            return True
        self._num_read_again += scanner.position - start
        scanner.rewind(start)
        if is_announced and (yield from self._named_calls(MISTRAL_WITH_IDS, "", is_announced)):
            return True
        scanner.rewind(start)
        return False

    def _close_calls(self) -> Reading[None]:
        style = self._form.style
        closer = style.end or ("" if style.has_call_objects else style.tail)
        if closer and (yield from self._scanner.is_at(f"}} {closer}")):  # small models write a brace too many
            yield from self._scanner.take_loosely("}")
        yield from self._scanner.take_loosely(closer, may_be_cut=True)
        yield from self._scanner.skip()

    def _named_calls(self, style: ToolFormat, lead: str, is_announced: bool) -> Reading[bool]:
        scanner, num_before = self._scanner, self.num_calls
        while True:
            start = scanner.position
            name = yield from self._head(style, lead)
            if not self._open_call(name, is_announced or self.num_calls > num_before):
                scanner.rewind(start)
                break
            self.is_call_open = not (yield from self._read_arguments(style, self._schemas.get(name or "", {})))
            yield from scanner.take_loosely(style.tail, may_be_cut=True)
            lead = style.between
        if self.num_calls > num_before:
            yield from self._close_calls()
        return self.num_calls > num_before

    def _head(self, style: ToolFormat, lead: str) -> Reading[str | None]:
        """The function's name, if its arguments follow."""
        scanner, (before, after) = self._scanner, style.head.split("%s")
        if not (yield from scanner.take_loosely(f"{lead} {before}")):
            return None
        yield from scanner.skip()
        name = yield from scanner.run(_NAME_CHARACTERS)
        if style.before_id and style.before_id in name:
            name = name.rpartition(style.before_id)[0]
        elif style.before_id and (yield from scanner.take(style.before_id)):
            yield from scanner.run(_NAME_CHARACTERS)
        yield from scanner.take_loosely(after)
        if isinstance(style.syntax, Tags):
            is_call = (yield from scanner.is_at(style.syntax.before_key)) or (yield from scanner.is_at(style.tail))
        else:
            is_call = yield from scanner.is_at(style.syntax.brackets[0] if style.syntax else "{")
        return name if is_call else None

    def _read_arguments(self, style: ToolFormat, schema: Schema) -> Reading[bool]:
        scanner = self._scanner
        if isinstance(style.syntax, Tags):
            return (yield from TagReader(scanner, style, schema, self._arguments).arguments())
        if isinstance(style.syntax, Literals):
            return (yield from LiteralReader(scanner, style.syntax, self._arguments).arguments())
        yield from scanner.skip()
        return (yield from read_json(scanner, self._arguments))

    def _call_objects(self, is_announced: bool) -> Reading[bool]:
        scanner = self._scanner
        is_list = is_announced and (yield from scanner.take_loosely("["))
        if not (yield from self._call_object(is_announced)):
            return False
        while True:
            yield from scanner.skip(_BETWEEN_OBJECTS)
            start = scanner.position
            if not (yield from self._call_object(is_announced)):
                scanner.rewind(start)
                break
        if is_list:
            yield from scanner.take("]")
        yield from self._close_calls()
        return True

    def _call_object(self, is_announced: bool) -> Reading[bool]:
        scanner = self._scanner
        if not (yield from scanner.take_loosely("{")):
            return False
        is_named, has_arguments, held = False, False, ""
        while True:
            yield from scanner.skip(COMMAS)
            if (yield from scanner.peek()) != '"':
                break
            key = _string((yield from self._value()))
            yield from scanner.take_loosely(":")
            yield from scanner.skip()
            if key in _ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                if is_named and (yield from scanner.peek()) == "{":
                    self.is_call_open = not (yield from read_json(scanner, self._arguments))
                else:
                    raw = yield from self._value()
                    held = "{}" if raw.strip() in _NO_ARGUMENTS else _string(raw) or raw
            elif key == "name" and not is_named:
                if not (is_named := self._open_call(_string((yield from self._value())), is_announced)):
                    return False
            elif not (yield from self._value()):
                break
            if is_named:
                self._arguments(held)
                held = ""
        if (yield from scanner.take("}")) and is_named:
            self._arguments("" if has_arguments else "{}")
            self.is_call_open = False
        return is_named

    def _value(self) -> Reading[str]:
        pieces: list[str] = []
        yield from read_json(self._scanner, pieces.append)
        return "".join(pieces)

    def _open_call(self, name: str | None, is_announced: bool) -> bool:
        """Without a marker, what looks like a call is one only if it has a function's name."""
        if name is None or not (name in self._schemas or (is_announced and FUNCTION_NAME.fullmatch(name))):
            return False
        self.num_calls, self.is_call_open, self._space = self.num_calls + 1, True, ""
        if self.num_calls == 1 or self._form.may_call_several:
            self._pieces.append(("name", [name]))
        return True

    def _arguments(self, text: str) -> None:
        if self.num_calls == 1 or self._form.may_call_several:
            self._emit("arguments", text)

    def _thought(self, text: str) -> None:
        self._emit("reasoning", self._without_last_space(text))

    def _content(self, text: str) -> None:
        self._emit("content", self._without_last_space(text))

    def _bare_content(self, text: str) -> None:
        self._emit("content", text)

    def _without_last_space(self, text: str) -> str:
        body = text.rstrip()
        if not body:
            self._space += text
            return ""
        earlier, self._space = self._space, text[len(body) :]
        return earlier + body

    def _emit(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if not self._pieces or self._pieces[-1][0] != kind:
            self._pieces.append((kind, []))
        self._pieces[-1][1].append(text)
