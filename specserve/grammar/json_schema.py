"""Reads JSON Schemas. They come from requests, so any keyword may hold a value of any type."""

from collections.abc import Mapping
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


def outline(schema: Schema) -> Schema:
    """Only the names and types of an object's properties."""
    known = {*_TYPES.values(), "integer"}
    properties = {
        name: {"type": types} if isinstance(one, dict) and (types := sorted(known & {*names_at(one, "type")})) else {}
        for name, one in map_at(schema, "properties").items()
    }
    return {"type": "object", "properties": properties, "required": list(dict.fromkeys(names_at(schema, "required")))}
