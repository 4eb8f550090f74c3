"""JSON and tool calls in a form in which equal values are equal text."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

_FENCED = re.compile(r"```(?:json)?\s*(.*?)```", re.DOTALL | re.IGNORECASE)


def canonical(value: Any) -> str:
    """Spacing and the order of keys do not count, and numbers compare by value."""
    by_value = json.loads(json.dumps(value), parse_float=_number)
    return json.dumps(by_value, sort_keys=True, ensure_ascii=False)


def _number(text: str) -> float | int:
    number = float(text)
    return int(number) if number.is_integer() else number


def parsed_json(text: str) -> str | None:
    """The canonical form of a text that is JSON and nothing else."""
    try:
        return canonical(json.loads(text))
    except (ValueError, RecursionError):
        return None


def json_in(reply: str, searches_prose: bool) -> str | None:
    """The reply itself, its only code block, or if asked for, the first object or array in its text."""
    blocks = _FENCED.findall(reply)
    if found := parsed_json(reply) or (parsed_json(blocks[0]) if len(blocks) == 1 else None):
        return found
    if searches_prose and (opening := re.search(r"[{\[]", reply)):
        try:  # only the first, or a part of broken JSON could pass for the whole
            return canonical(json.JSONDecoder().raw_decode(reply, opening.start())[0])
        except (ValueError, RecursionError):
            return None
    return None


def canonical_calls(calls: Iterable[Sequence[str]]) -> str:
    """From each name and the text of its arguments. Calls in one reply run in parallel, so their order is nothing."""
    return "\n".join(sorted(f"{name}({parsed_json(arguments or '{}') or arguments})" for name, arguments in calls))


def read_calls(value: Any) -> list[list[str]] | None:
    """One call or a list of them, as OpenAI's API or a model writes them. None if it is something else."""
    calls = []
    for entry in value if isinstance(value, list) else [value]:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            return None
        if function.keys() - {"name", "arguments", "parameters", "args", "id", "type"}:
            return None
        arguments: Any = next((function[key] for key in ("arguments", "parameters", "args") if key in function), {})
        calls.append([function["name"], arguments if isinstance(arguments, str) else json.dumps(arguments)])
    return calls
