"""Reads JSON Schemas. They come from requests, so any keyword may hold a value of any type."""

from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_TYPES = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_COMBINATIONS = ("anyOf", "oneOf", "allOf")
_TYPING = {"type", "enum", "const"}
_MAX_PARTS = 256  # that are looked at while a reply is parsed
_MAIN_KEYWORDS = {"type", "properties", "required", "items", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


def has_constraint(schema: Schema) -> bool:
    return not _MAIN_KEYWORDS.isdisjoint(schema)


def map_at(schema: Schema, keyword: str) -> Schema:
    return value if isinstance(value := schema.get(keyword), dict) else {}


def names_at(schema: Schema, keyword: str) -> list[str]:
    value = schema.get(keyword)
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


def values_of(schema: Schema) -> list[Any] | None:
    """All that it can allow, if it lists them."""
    return (
        [schema["const"]] if "const" in schema else values if isinstance(values := schema.get("enum"), list) else None
    )


def types_of(schema: Schema) -> set[str]:
    """All that it can allow. An integer is a number."""
    types = {"number" if name == "integer" else name for name in names_at(schema, "type")} or set(_TYPES.values())
    values = values_of(schema)
    return types if values is None else types & {_TYPES.get(type(value), "array") for value in values}


def referred_to(reference: object, root: Schema) -> object:
    """None unless it is a JSON pointer into `root`."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        step = unquote(step).replace("~1", "/").replace("~0", "~")
        try:
            target = target[int(step) if isinstance(target, list) else step]
        except (LookupError, TypeError, ValueError):
            return None
    return target


def _parts(schemas: list[object], root: Schema) -> list[Schema]:
    """The schemas, and those that they refer to or combine."""
    parts, seen, waiting = list[Schema](), set[int](), schemas.copy()
    while waiting and len(parts) < _MAX_PARTS:
        if isinstance(one := waiting.pop(), dict) and id(one) not in seen:
            seen.add(id(one))
            parts.append(one)
            waiting.append(referred_to(one.get("$ref"), root))
            for keyword in _COMBINATIONS:
                if isinstance(combined := one.get(keyword), list):
                    waiting += combined[:_MAX_PARTS]
    return parts


def property_types(root: Schema) -> Callable[[str], set[str]]:
    """For the name of a property, the types that the schema names for it anywhere. All, if it names none."""
    holders = _parts([root], root)

    def types(name: str) -> set[str]:
        schemas = [map_at(one, "properties").get(name, one.get("additionalProperties")) for one in holders]
        named = [types_of(part) for part in _parts(schemas, root) if _TYPING & part.keys()]
        return set().union(*named) or set(_TYPES.values())

    return types


def standing_alone(schema: Schema, root: Schema) -> Schema:
    """A part of `root`, with a copy of all that it refers to."""
    numbers: dict[str, int] = {}
    waiting: list[str] = []

    def copied(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(copied, value)]
        if not isinstance(value, dict):
            return value
        copy = {key: copied(inner) for key, inner in value.items()}
        if referred_to(reference := value.get("$ref"), root) is not None:
            if reference not in numbers:
                numbers[str(reference)] = len(numbers)
                waiting.append(str(reference))
            copy["$ref"] = f"#/$defs/{numbers[str(reference)]}"
        return copy

    alone, definitions = copied(schema), {}
    while waiting:
        reference = waiting.pop()
        definitions[str(numbers[reference])] = copied(referred_to(reference, root))
    return {**alone, "$defs": definitions} if definitions else dict(alone)


def outline(schema: Schema) -> Schema:
    """Only the names and types of an object's properties."""
    known = {*_TYPES.values(), "integer"}
    properties = {
        name: {"type": types} if isinstance(one, dict) and (types := sorted(known & {*names_at(one, "type")})) else {}
        for name, one in map_at(schema, "properties").items()
    }
    return {"type": "object", "properties": properties, "required": list(dict.fromkeys(names_at(schema, "required")))}
