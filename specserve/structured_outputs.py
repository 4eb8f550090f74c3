"""The form that a reply must have, under vLLM's names, and the limits of its description."""

import json
from dataclasses import dataclass
from typing import Any

from specserve.errors import RequestError

MAX_SCHEMA_CHARACTERS = 256 << 10
MAX_SCHEMA_DEPTH = 64


def check_size(description: object, param: str) -> None:
    level = [description]
    for _ in range(MAX_SCHEMA_DEPTH + 1):
        containers = [value for value in level if isinstance(value, dict | list | tuple)]
        level = [part for value in containers for part in (value.values() if isinstance(value, dict) else value)]
    if containers:
        raise RequestError(f"{param} is nested more than {MAX_SCHEMA_DEPTH} deep", param)
    try:
        size = len(json.dumps(description, allow_nan=False, ensure_ascii=False, separators=(",", ":")))
    except (TypeError, ValueError) as error:
        raise RequestError(f"{param} is not JSON: {error}", param) from error
    if size > MAX_SCHEMA_CHARACTERS:
        raise RequestError(f"{param} may have {MAX_SCHEMA_CHARACTERS} characters, and has {size}", param)


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Exactly one of the fields is set."""

    json: dict[str, Any] | str | None = None  # a JSON Schema
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # GBNF or Lark

    def __post_init__(self) -> None:
        param = "structured_outputs"
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        if len(given) != 1:
            raise RequestError(f"{param} takes exactly one of json, json_object, regex, choice and grammar", param)
        if isinstance(self.json, str):
            try:
                self.json = json.loads(self.json)
            except (ValueError, RecursionError) as error:
                raise RequestError(f"the schema is not valid JSON: {error}", param) from error
        ((name, _),) = given.items()
        match name, getattr(self, name):
            case ("json", dict()) | ("json_object", True) | ("regex" | "grammar", str()):
                pass
            case "choice", [_, *_] as options if all(isinstance(option, str) and option for option in options):
                pass
            case _:
                kinds = {"json": "an object", "json_object": "true", "choice": "a list of non-empty strings"}
                raise RequestError(f"{name} must be {kinds.get(name, 'a string')}", param)
        check_size(getattr(self, name), param)
