"""Rewrites what llguidance would refuse or get wrong. The new schema may allow fewer values, but never more."""

import math
import re
from decimal import Decimal
from typing import Any

from specserve.errors import RequestError
from specserve.grammar.json_schema import Schema, names_at, referred_to
from specserve.grammar.one_of import OneOfRewriter
from specserve.process.abandonment import stop_if_abandoned
from specserve.structured_outputs import MAX_SCHEMA_DEPTH

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
_HOLD_VALUES = {"const", "enum", "default", "examples"}
_LOOKAROUND_OR_BACKREFERENCE = re.compile(r"\(\?<?[=!]|\\[1-9k]")


def for_llguidance(schema: Schema, is_lenient: bool, param: str) -> Schema:
    """A lenient one loses the patterns that no grammar can follow, and its `oneOf` is read as `anyOf` anyway."""
    rewritten = _Rewriter(schema, is_lenient, param).rewrite(schema)
    return {"enum": []} if rewritten is False else rewritten


class _Rewriter:
    def __init__(self, root: Schema, is_lenient: bool, param: str) -> None:
        self._root, self._is_lenient, self._param = root, is_lenient, param
        self._one_of = OneOfRewriter(root)

    def rewrite(self, schema: Any) -> Any:
        if isinstance(schema, list):
            return [self.rewrite(one) for one in schema]
        if not isinstance(schema, dict):
            return schema
        stop_if_abandoned()
        if schema.get("not") in ({}, True):  # zod's way to say "undefined"
            return False
        new = dict(schema)
        if alternatives := self._any_of_for(schema):  # llguidance refuses any other that it cannot prove exclusive
            new["anyOf"] = alternatives
            del new["oneOf"]
        if isinstance(reference := new.get("$ref"), str):
            new["$ref"] = re.sub(r"/oneOf(?=/\d)", self._renamed, reference, count=MAX_SCHEMA_DEPTH)
        for keyword, value in new.items():
            if keyword in _HOLD_SCHEMAS:
                new[keyword] = self.rewrite(value)
            elif isinstance(value, dict) and keyword not in _HOLD_VALUES:  # `$ref` may point under any name
                new[keyword] = {name: self.rewrite(one) for name, one in value.items()}
        if self._is_lenient and _LOOKAROUND_OR_BACKREFERENCE.search(str(new.get("pattern"))):
            del new["pattern"]
        if not self._is_lenient and _counts_free_names(new):
            raise RequestError("minProperties cannot be enforced where two or more names are free", self._param)
        if names_at(new, "type") != ["integer"]:
            _include_bounds(new)
        return new

    def _any_of_for(self, holder: object) -> list[Any] | None:
        if self._is_lenient or not isinstance(holder, dict) or "oneOf" not in holder:
            return None
        return self._one_of.as_any_of(holder)

    def _renamed(self, step: re.Match[str]) -> str:
        return "/anyOf" if self._any_of_for(referred_to(step.string[: step.start()], self._root)) else step[0]


def _counts_free_names(schema: Schema) -> bool:
    """A grammar cannot keep the model from choosing the same name twice."""
    has_free_names = "patternProperties" in schema or schema.get("additionalProperties") is not False
    least = schema.get("minProperties")
    return has_free_names and isinstance(least, int | float) and least > len(names_at(schema, "required")) + 1


def _include_bounds(schema: dict[str, Any]) -> None:
    """llguidance lets some numbers reach a bound that is exclusive."""
    for exclusive, inclusive, sign in (("exclusiveMinimum", "minimum", 1), ("exclusiveMaximum", "maximum", -1)):
        bound = schema.get(inclusive) if schema.get(exclusive) is True else schema.get(exclusive)  # true is draft 4's
        other: Any = schema.get(inclusive, bound)
        if type(bound) not in (int, float) or type(other) not in (int, float):
            continue
        # A step that fifteen digits show, so that a parser's rounding cannot undo it.
        exact = Decimal(str(bound))
        inside = float(exact + sign * Decimal(10) ** (max(exact.adjusted(), -3) - 11))
        if math.isfinite(inside):
            schema[inclusive] = inside if sign * inside > sign * other else other
            del schema[exclusive]
