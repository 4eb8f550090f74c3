"""What a chat's reply may hold, and the grammar that keeps it to that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from specserve.chat.reasoning import Reasoning
from specserve.chat.tool_formats import HERMES, ToolFormat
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
        thinking = self.reasoning.markers if self.reasoning else []
        return thinking + (self.style.markers if self.functions else [])

    def grammars(self, new_writer: Callable[[], GrammarWriter], param: str) -> list[str]:
        """Empty if the reply is free. A function that is not strict is never refused, so looser grammars follow."""
        if not (self.must_call or self.structure or any(function.is_strict for function in self.functions)):
            return []
        forms = [self]
        if not all(function.is_strict for function in self.functions):
            forms += [self._loosened(outline), self._loosened(lambda _: {"type": "object"})]
        return [form._grammar(new_writer(), param) for form in forms]

    def _loosened(self, loosen: Callable[[Schema], Schema]) -> "ReplyForm":
        functions = [
            one if one.is_strict or not one.parameters else one._replace(parameters=loosen(one.parameters))
            for one in self.functions
        ]
        return replace(self, functions=functions)

    def _grammar(self, writer: GrammarWriter, param: str) -> str:
        answer = writer.rule(self._answer(writer, param))
        if self.reasoning is None:
            return writer.finish(answer)
        if headers := self.reasoning.answer_headers:
            thought = f"{writer.up_to(self.reasoning.closer)} {writer.literal(self.reasoning.next_message)}"
            answer = f"{writer.literal(headers[0])} {answer}"
        else:
            thought = rf"{writer.up_to(self.reasoning.closer)} /\n\n?/?"
        if self.reasoning.is_open:
            return writer.finish(f"{writer.literal(self.reasoning.opener)}? {thought} {answer}")
        return writer.finish(f"({writer.literal(self.reasoning.opener)} {thought})? {answer}")

    def _answer(self, writer: GrammarWriter, param: str) -> str:
        if not self.functions:
            assert self.structure
            return writer.structure(self.structure, param)
        style = self.style
        call = writer.rule(" | ".join(self._call(writer, function) for function in self.functions))
        more = f"({writer.literal(style.between)} {call})*" if self.may_call_several else ""
        calls = f"{call} {more} {writer.literal(style.end)}"
        if self.must_call:
            return f"{writer.literal(style.start)} {calls}"
        if self.structure:
            return f"{writer.literal(style.start)} {calls} | {writer.structure(self.structure, param)}"
        if style.has_bare_calls:  # plain text may open neither like a call nor like a marker
            return rf"{writer.literal(style.opener)}? {calls} | /[^\s{{<](.|\n)*/"
        return f"{ANY_TEXT} | {writer.up_to(style.opener)} {writer.literal(style.start[len(style.opener) :])} {calls}"

    def _call(self, writer: GrammarWriter, function: Function) -> str:
        schema = {**(function.parameters or _NO_ARGUMENTS), "type": "object"}
        arguments = writer.json(schema, "tools", is_lenient=not function.is_strict)
        return f"{writer.literal(self.style.head % function.name)} {arguments} {writer.literal(self.style.tail)}"
