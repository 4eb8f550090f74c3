"""The grammar of a call's arguments in a syntax other than JSON.

llguidance compiles schemas only to JSON. So objects and strings are spelled out here, and the values that a syntax
writes as JSON are left to it. As there, the grammar may allow fewer values than the schema, but never more.
"""

import re
from collections.abc import Callable, Iterator
from typing import Any

from specserve.chat.argument_syntax import PYTHON_WORDS, Literals, Tags, to_json
from specserve.errors import RequestError
from specserve.grammar.json_schema import Schema, map_at, names_at, referred_to, standing_alone, types_of, values_of
from specserve.grammar.raw_strings import string_patterns
from specserve.grammar.schema_rewriting import for_llguidance
from specserve.grammar.writer import GrammarWriter
from specserve.process.abandonment import stop_if_abandoned
from specserve.structured_outputs import MAX_SCHEMA_DEPTH

_BARE_KEY = re.compile(r"[\w.$@-]+")
_TAG_KEY = re.compile(r"[^<>\s]([^<>\n]*[^<>\s])?")
_ANNOTATIONS = {"description", "title", "default", "examples", "deprecated", "$comment", "$defs", "definitions"}
_UNSUPPORTED = {
    *("oneOf", "not", "if", "contains", "uniqueItems", "prefixItems", "unevaluatedItems", "minProperties"),
    *("maxProperties", "propertyNames", "patternProperties", "dependentRequired", "dependentSchemas", "dependencies"),
}
_CHARACTERS_OF_A_STEP = 32
_ANYTHING: Schema = {}


class ArgumentGrammar:
    def __init__(self, writer: GrammarWriter, syntax: Tags | Literals, schema: Schema, is_lenient: bool) -> None:
        self._writer, self._syntax, self._is_lenient = writer, syntax, is_lenient
        self._root = for_llguidance(schema, is_lenient, "tools")
        self._rules: dict[int, tuple[object, str]] = {}  # with the schema, so that its id stays its own
        self._unwritten: list[tuple[object, str]] = []

    def expression(self) -> str:
        objects = [one for one in self._alternatives(self._root) if "object" in types_of(one)]
        expression = self._one_of([self._object(one) for one in objects])
        while self._unwritten:  # not by recursion, since references may form a long chain
            schema, name = self._unwritten.pop()
            self._writer.define(name, self._one_of([*self._values(schema)]))
        return expression

    def _one_of(self, expressions: list[str]) -> str:
        if not expressions:
            raise RequestError("a tool's schema asks for a value that this model's calls cannot hold", "tools")
        return f"({' | '.join(expressions)})"

    def _refuse(self, what: str) -> None:
        if not self._is_lenient:
            raise RequestError(f"{what} cannot be enforced in the format of this model's tool calls", "tools")

    def _alternatives(self, schema: object, depth: int = 0) -> Iterator[Schema]:
        """Schemas without references and combinations, which together allow what this one does."""
        stop_if_abandoned()
        self._writer.spend(_CHARACTERS_OF_A_STEP + (len(schema) if isinstance(schema, dict) else 0))
        if depth > MAX_SCHEMA_DEPTH:
            raise RequestError(f"a tool's schema combines more than {MAX_SCHEMA_DEPTH} others for one value", "tools")
        if schema is False:
            return
        if schema is not True and not isinstance(schema, dict):
            raise RequestError("a tool's schema holds or refers to something that is no schema", "tools")
        rest = {} if schema is True else {key: value for key, value in schema.items() if key not in _ANNOTATIONS}
        if "$ref" in rest:
            inner = [referred_to(rest.pop("$ref"), self._root)]
        elif "anyOf" in rest or (self._is_lenient and "oneOf" in rest):
            inner = _listed(rest.pop("anyOf" if "anyOf" in rest else "oneOf"))
        elif "allOf" in rest:
            first, *others = _listed(rest.pop("allOf")) or [True]
            inner, rest = [first], rest | ({"allOf": others} if others else {})
        else:
            yield rest
            return
        for one in inner:
            for alternative in self._alternatives(one, depth + 1):
                yield from self._alternatives(self._merged(rest, alternative), depth + 1)

    def _merged(self, outer: Schema, inner: Schema) -> Schema | bool:
        merged = {**outer, **inner}
        self._writer.spend(
            sum(len(value) for value in (*outer.values(), *inner.values()) if isinstance(value, dict | list))
        )
        if not types_of(outer) & types_of(inner):
            return False
        is_closed = "additionalProperties" in merged and map_at(outer, "properties") and map_at(inner, "properties")
        for keyword in outer.keys() & inner.keys():
            if keyword == "required":
                merged[keyword] = names_at(outer, keyword) + names_at(inner, keyword)
            elif keyword == "properties" and not is_closed:
                ours, theirs = map_at(outer, keyword), map_at(inner, keyword)
                both = {name: {"allOf": [ours[name], theirs[name]]} for name in ours.keys() & theirs.keys()}
                merged[keyword] = {**ours, **theirs, **both}
            elif outer[keyword] != inner[keyword]:
                self._refuse(f"a combination of schemas that differ in {keyword}")
        for one in (outer, inner):
            if "additionalProperties" in one and map_at(merged, "properties") != map_at(one, "properties"):
                self._refuse("a combination of schemas with additionalProperties")
        return merged

    def _check(self, schema: Schema) -> None:
        for keyword in sorted(_UNSUPPORTED & schema.keys()):
            if schema[keyword] is not False:
                self._refuse(keyword)

    def _object(self, schema: Schema) -> str:
        self._check(schema)
        if values_of(schema) is not None:
            self._refuse("an object among the values of enum or const")
        if not isinstance(schema.get("required", []), list):
            self._refuse("a `required` that is no list")
        writer, syntax, required = self._writer, self._syntax, dict.fromkeys(names_at(schema, "required"))
        others = schema.get("additionalProperties", _ANYTHING)
        schemas = {**map_at(schema, "properties")}
        schemas |= {name: others for name in required if name not in schemas}
        names = [name for name in schemas if name in required or any(True for _ in self._alternatives(schemas[name]))]
        writer.spend(sum(map(len, schemas)))
        separator = writer.literal(syntax.separator) if isinstance(syntax, Literals) else ""
        if self._nests:
            names.sort(key=str.lower)  # the order in which Gemma's template shows them to the model
        if names or others is False:
            members = [(f"{self._key(name)} {self._value(schemas[name])}", name in required) for name in names]
            body = writer.sequence(members, separator)
        else:
            member = writer.rule(f"{self._any_key()} {self._value(others)}")
            body = f"({member} ({separator} {member})*)?"
        if isinstance(syntax, Tags):
            return body or '""'
        return f"{writer.literal(syntax.brackets[0])} {body} {writer.literal(syntax.brackets[1])}"

    @property
    def _nests(self) -> bool:
        return isinstance(self._syntax, Literals) and bool(self._syntax.raw_quote)

    def _key(self, name: str) -> str:
        syntax = self._syntax
        if isinstance(syntax, Literals):
            return self._writer.literal((name if _BARE_KEY.fullmatch(name) else to_json(name)) + syntax.assign)
        if not _TAG_KEY.fullmatch(name):
            raise RequestError(f"this model's tool calls cannot have an argument named {name[:40]!r}", "tools")
        return self._writer.literal(syntax.before_key + name + syntax.before_value)

    def _any_key(self) -> str:
        literal, syntax, key = self._writer.literal, self._syntax, "/[A-Za-z_][A-Za-z0-9_.-]{0,63}/"
        if isinstance(syntax, Literals):
            return f"{key} {literal(syntax.assign)}"
        return f"{literal(syntax.before_key)} {key} {literal(syntax.before_value)}"

    def _value(self, schema: object) -> str:
        if id(schema) not in self._rules:
            self._rules[id(schema)] = entry = schema, self._writer.declare()
            self._unwritten.append(entry)
        return self._rules[id(schema)][1]

    def _values(self, schema: object) -> Iterator[str]:
        """In tags, each expression includes the closing tag."""
        writer, syntax = self._writer, self._syntax
        after = writer.literal(syntax.after_value) if isinstance(syntax, Tags) else ""
        for one in self._alternatives(schema):
            types = types_of(one)
            writers: dict[str, Callable[[Schema], str]] = {}
            if self._nests:
                writers = {"string": self._string, "array": self._array, "object": self._object}
            elif isinstance(syntax, Tags):
                writers = {"string": self._string}
            yield from (write(one) for name, write in writers.items() if name in types)
            if others := types - writers.keys():
                yield f"{self._json(one, others)} {after}"
            # Their templates write these as Python does, and so the models have learned to.
            if not self._nests and one.keys() == {"type"}:
                words = [word for word in PYTHON_WORDS if ("null" if word == "None" else "boolean") in types]
                yield from (f"{writer.literal(word)} {after}" for word in words)

    def _json(self, schema: Schema, types: set[str]) -> str:
        stated = names_at(schema, "type")
        kept = [name for name in stated if ("number" if name == "integer" else name) in types] or sorted(types)
        return self._writer.json(standing_alone({**schema, "type": kept}, self._root), "tools", self._is_lenient)

    def _string(self, schema: Schema) -> str:
        self._check(schema)
        writer, syntax = self._writer, self._syntax
        before, after = ("", syntax.after_value) if isinstance(syntax, Tags) else (syntax.raw_quote, syntax.raw_quote)
        text = writer.text_before(after, string_patterns(schema, self._is_lenient))
        return f"{writer.literal(before)} {text}"

    def _array(self, schema: Schema) -> str:
        self._check(schema)
        assert isinstance(self._syntax, Literals)
        if values_of(schema) is not None:
            self._refuse("a list among the values of enum or const")
        literal, items = self._writer.literal, schema.get("items", _ANYTHING)
        least, most = schema.get("minItems", 0), 0 if items is False else schema.get("maxItems")
        if type(least) is not int or not (most is None or (type(most) is int and least <= most)):
            raise RequestError("minItems and maxItems must be counts, and minItems the smaller", "tools")
        if most == 0:
            return f"{literal('[')} {literal(']')}"
        item = self._value(items)
        more = f"({literal(self._syntax.separator)} {item}){{{max(0, least - 1)},{'' if most is None else most - 1}}}"
        return f"{literal('[')} ({item} {'' if most == 1 else more}){'' if least else '?'} {literal(']')}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [None]
