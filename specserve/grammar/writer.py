"""Writes a grammar in llguidance's Lark, piece by piece. Each method returns an expression."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from llguidance import grammar_from

from specserve.errors import RequestError
from specserve.grammar.json_schema import Schema
from specserve.grammar.raw_strings import exactly
from specserve.grammar.schema_rewriting import for_llguidance
from specserve.structured_outputs import StructuredOutputsParams

# One space after a separator and no other whitespace. So a model cannot pad for ever, and keys are forced whole.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "ANY_TEXT"
_MAX_CHARACTERS = 4 << 20


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _regex(pattern: str) -> str:
    return "/" + re.sub(r"(?s)\\.|/|\n", lambda found: {"/": r"\/", "\n": r"\n"}.get(found[0], found[0]), pattern) + "/"


class GrammarWriter:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` are the markers that no text matches, but only their own token."""
        self._special_tokens = special_tokens
        self._rules = [rf"{ANY_TEXT}: /(.|\n)*/"]
        self._parts: list[dict[str, Any]] = []
        self._names: dict[str, str] = {}  # of the parts and terminals, by their text
        self._size = 0

    def finish(self, start: str) -> str:
        grammar = {"lark_grammar": "\n".join([f"start: {start}", *self._rules])}
        try:
            return json.dumps({"grammars": [grammar, *self._parts]}, ensure_ascii=False).encode().decode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the grammar is not valid Unicode: {error}", "structured_outputs") from error

    def rule(self, expression: str, attribute: str = "") -> str:
        name = f"rule{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {expression}")
        return name

    def spend(self, characters: int) -> None:
        """References and combinations let a small schema stand for a huge one."""
        self._size += characters
        if self._size > _MAX_CHARACTERS:
            raise RequestError(f"the tools' schemas expand to more than {_MAX_CHARACTERS} characters", "tools")

    def declare(self) -> str:
        """The name of a rule that may be used before `define` gives it, and so may refer to itself."""
        self._rules.append("")
        return f"rule{len(self._rules) - 1}"

    def define(self, name: str, expression: str) -> None:
        self._rules[int(name.removeprefix("rule"))] = f"{name}: {expression}"

    def literal(self, text: str) -> str:
        markers = "|".join(map(re.escape, self._special_tokens))
        pieces = re.split(f"({markers})", text) if markers else [text]
        return " ".join(
            f"<[{self._special_tokens[piece]}]>" if piece in self._special_tokens else _quoted(piece)
            for piece in pieces
            if piece
        )

    def up_to(self, marker: str) -> str:
        """Any text, and then the marker."""
        return self.rule(f"{ANY_TEXT} {self.literal(marker)}", "" if marker in self._special_tokens else "[lazy]")

    def text_before(self, closer: str, patterns: Sequence[str] = ()) -> str:
        """Text that matches all the patterns and does not hold the closer, and then the closer."""
        marker = closer.strip()
        self.spend(sum(map(len, patterns)))
        text = " & ".join([*map(_regex, patterns or ["(?s:.*)"]), f"~/(?s:.*){exactly(marker)}(?s:.*)/"])
        # In one terminal, because the lexer would take the beginning of the closer for more text, and never goes back.
        inside, _, outside = closer.partition(marker) if marker in self._special_tokens else (closer, "", "")
        terminal = f"({text}) {_quoted(inside) if inside else ''}"
        if terminal not in self._names:
            self._names[terminal] = f"TEXT{len(self._rules)}"
            self._rules.append(f"{self._names[terminal]}: {terminal}")
        return f"{self._names[terminal]} {'' if inside == closer else self.literal(marker + outside)}"

    def json(self, schema: Schema, param: str, is_lenient: bool = False) -> str:
        """A lenient one passes over the keywords that cannot be enforced."""
        options = _JSON_STYLE | {"lenient": is_lenient, "coerce_one_of": is_lenient}
        return self._part({"json_schema": {**for_llguidance(schema, is_lenient, param), "x-guidance": options}})

    def structure(self, params: StructuredOutputsParams, param: str = "structured_outputs") -> str:
        if params.choice:
            # As one terminal. As alternatives of a rule, the parser would keep an item for each.
            self._rules.append(f"CHOICE: {' | '.join(map(_quoted, params.choice))}")
            return "CHOICE"
        if params.regex is not None:
            return self._part(json.loads(grammar_from("regex", params.regex))["grammars"][0])
        if params.grammar is None:
            return self.json(params.json if isinstance(params.json, dict) else {"type": "object"}, param)
        try:
            return self._part({"lark_grammar": grammar_from("gbnf", params.grammar)})  # it passes Lark through
        except ValueError as error:
            raise RequestError(f"{param} cannot be compiled: {str(error)[:400]}", param) from error

    def _part(self, grammar: dict[str, Any]) -> str:
        self.spend(len(text := repr(grammar)))
        if text not in self._names:
            self._names[text] = f"part{len(self._parts)}"
            self._parts.append(grammar | {"name": self._names[text]})
        return f"@{self._names[text]}"

    def sequence(self, members: Sequence[tuple[str, bool]], separator: str) -> str:
        """The members in their order, each with whether it is required, and the separator between those present."""
        first = later = ""  # all from a member on, where none has come before it and where one has
        for expression, is_required in reversed(members):
            member = self.rule(expression)
            present = f"{member} {later}"
            first = self.rule(present if is_required else f"{present} | {first}" if first else f"{member}?")
            later = self.rule(f"({separator} {member}){'' if is_required else '?'} {later}")
        return first
