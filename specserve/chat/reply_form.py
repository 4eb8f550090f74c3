"""What a chat's reply may hold, and the grammar that keeps it to that."""

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from specserve.chat.argument_grammar import ArgumentGrammar
from specserve.chat.reasoning import CHANNELS, Reasoning
from specserve.chat.tool_formats import HERMES, ToolFormat
from specserve.errors import RequestError
from specserve.grammar.json_schema import Schema, outline
from specserve.grammar.writer import ANY_TEXT, GrammarWriter
from specserve.structured_outputs import StructuredOutputsParams

_NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}


class Function(NamedTuple):
    name: str
    parameters: Schema | None = None
    is_strict: bool = False


@dataclass(frozen=True)
class ReplyForm:
    reasoning: Reasoning | None = None
    functions: Sequence[Function] = ()  # that may be called
    style: ToolFormat = HERMES
    must_call: bool = False
    may_call_several: bool = True
    structure: StructuredOutputsParams | None = None  # of a reply that calls nothing

    @property
    def markers(self) -> list[str]:
        reasoning = CHANNELS if self.is_in_channels else self.reasoning
        return (reasoning.markers if reasoning else []) + (self.style.markers if self.functions else [])

    @property
    def is_in_channels(self) -> bool:
        return bool((self.reasoning and self.reasoning.next_message) or (self.functions and self.style.is_in_channels))

    @property
    def openers(self) -> tuple[str, ...]:
        """What may begin calls in the middle of a text. A grammar watches only for the first."""
        if not self.functions:
            return ()
        if self.style.is_opener_optional and not any(function.is_strict for function in self.functions):
            return self.style.opener, self.style.head.partition("%s")[0]
        return (self.style.opener,)

    def grammars(self, new_writer: Callable[[], GrammarWriter], param: str) -> list[str]:
        """Empty if the reply is free. A function that is not strict is never refused, so looser grammars follow."""
        if not (self.must_call or self.structure or any(function.is_strict for function in self.functions)):
            return []
        forms = [self]
        if not all(function.is_strict for function in self.functions):
            forms += [self._loosened(outline), self._loosened(lambda _: {"type": "object"})]
        grammars = []
        for form in forms[:-1]:
            with contextlib.suppress(RequestError):
                grammars.append(form._grammar(new_writer(), param))
        return [*grammars, forms[-1]._grammar(new_writer(), param)]

    def _loosened(self, loosen: Callable[[Schema], Schema]) -> "ReplyForm":
        functions = [
            one if one.is_strict or not one.parameters else one._replace(parameters=loosen(one.parameters))
            for one in self.functions
        ]
        return replace(self, functions=functions)

    def _grammar(self, writer: GrammarWriter, param: str) -> str:
        reasoning = self.reasoning or (CHANNELS if self.is_in_channels else None)
        answer = writer.rule(self._answer(writer, param))
        if reasoning is None:
            return writer.finish(answer)
        gap = writer.literal(reasoning.next_message) or r"/\n\n?/?"
        thought = f"{writer.up_to(reasoning.closer)} {gap}"
        if reasoning.is_open:
            return writer.finish(f"{writer.literal(reasoning.opener)}? {thought} {answer}")
        return writer.finish(f"({writer.literal(reasoning.opener)} {thought})? {answer}")

    def _answer(self, writer: GrammarWriter, param: str) -> str:
        header = writer.literal(CHANNELS.answer_headers[0]) if self.is_in_channels else ""
        if not self.functions:
            assert self.structure
            return f"{header} {writer.structure(self.structure, param)}"
        style = self.style
        call = writer.rule(" | ".join(self._call(writer, function) for function in self.functions))
        more = f"({writer.literal(style.between)} {call})*" if self.may_call_several and not header else ""
        calls = f"{call} {more} {writer.literal(style.end)}"
        whole = f"{writer.literal(style.start)} {calls}"
        if self.must_call:
            return whole
        if self.structure:
            return f"{whole} | {header} {writer.structure(self.structure, param)}"
        if header:
            return f"{whole} | {header} {ANY_TEXT}"
        if style.has_bare_calls:  # plain text may open neither like a call nor like a marker
            return rf"{writer.literal(style.opener)}? {whole} | /[^\s{{<{re.escape(style.start)}](.|\n)*/"
        return f"{ANY_TEXT} | {writer.up_to(style.opener)} {writer.literal(style.start[len(style.opener) :])} {calls}"

    def _call(self, writer: GrammarWriter, function: Function) -> str:
        style, is_lenient = self.style, not function.is_strict
        schema = {**(function.parameters or _NO_ARGUMENTS), "type": "object"}
        if style.syntax:
            arguments = ArgumentGrammar(writer, style.syntax, schema, is_lenient).expression()
        else:
            arguments = writer.json(schema, "tools", is_lenient)
        heads = [writer.literal(head % function.name) for head in (style.head, *style.other_heads)]
        if style.before_id:
            before, after = style.head.split("%s")
            named = writer.literal(before + function.name + style.before_id)
            heads = [f"{named} /{style.id_pattern}/ {writer.literal(after)}"]
        return f"({' | '.join(heads)}) {arguments} {writer.literal(style.tail)}"
