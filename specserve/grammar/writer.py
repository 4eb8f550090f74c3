"""Writes a grammar in llguidance's Lark, piece by piece. Each method returns an expression."""

import json
import re
from collections.abc import Mapping
from typing import Any

from llguidance import grammar_from

from specserve.errors import RequestError
from specserve.grammar.json_schema import Schema
from specserve.grammar.schema_rewriting import for_llguidance
from specserve.structured_outputs import StructuredOutputsParams

# One space after a separator and no other whitespace. So a model cannot pad for ever, and keys are forced whole.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
ANY_TEXT = "ANY_TEXT"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class GrammarWriter:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        """`special_tokens` are the markers that no text matches, but only their own token."""
        self._special_tokens = special_tokens
        self._rules = [rf"{ANY_TEXT}: /(.|\n)*/"]
        self._parts: list[dict[str, Any]] = []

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
        name = f"part{len(self._parts)}"
        self._parts.append(grammar | {"name": name})
        return f"@{name}"
