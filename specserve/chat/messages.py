"""Messages in one form, however the API allows them to be sent."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from specserve.errors import RequestError

Message = dict[str, Any]

# Arguments come as JSON inside a string, where the limits on a request's body do not see them. Parsing and collecting
# millions of values holds the GIL for seconds, and templates write nested values by recursion.
_MAX_ARGUMENT_VALUES = 1 << 18  # in a conversation
_MAX_ARGUMENT_DEPTH = 64


def normalized(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies whose content is a string, and whose calls hold their arguments parsed, where they are JSON."""
    if not messages:
        raise RequestError("messages must not be empty", "messages")
    flat, room = [_flatten(message) for message in messages], _MAX_ARGUMENT_VALUES
    for call in (call for message in flat for call in message.get("tool_calls", ())):
        if isinstance(text := call["function"]["arguments"], str):
            most_values = sum(map(text.count, "[{,"))
            if most_values <= room:
                call["function"]["arguments"] = _parsed(text)
                room -= most_values
    return flat


def content_text(message: Mapping[str, Any]) -> str:
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list):
        for part in content:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
                what = f"got a part of type {str(kind)[:40]!r}; images, audio and files are not supported"
                raise RequestError(f"content must be text, {what}", "messages")
        content = "\n".join(part[part["type"]] for part in content)
    if not isinstance(content, str):
        raise RequestError("a message's content must be a string or a list of text parts", "messages")
    return content


def _flatten(message: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("each message must be an object with a role", "messages")
    content = content_text(message)
    flat = {key: value for key, value in message.items() if value is not None}
    if calls := flat.pop("tool_calls", None):  # templates take even an empty list for a call
        flat["tool_calls"] = _copied_calls(calls)
    for name, other in (("reasoning", "reasoning_content"), ("reasoning_content", "reasoning")):
        if name in flat:  # a template may know only one of the names
            flat.setdefault(other, flat[name])
    return flat | {"content": content}


def _copied_calls(calls: Any) -> list[dict[str, Any]]:
    try:
        copies = [{**call, "function": {**call["function"]}} for call in calls]
    except (TypeError, KeyError) as error:
        raise RequestError("tool_calls must be a list of objects, each with a function", "messages") from error
    for call in copies:
        call.setdefault("type", "function")
        function = call["function"]
        function["name"] = str(function.get("name"))
        function["arguments"] = function.get("arguments") or {}
    return copies


def _parsed(arguments: str) -> Any:
    """The API carries a call's arguments as JSON text; templates expect the object."""
    try:
        value = json.loads(arguments)
        json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):  # the call was cut off, or escapes half of a character
        return arguments
    level = [value]
    for _ in range(_MAX_ARGUMENT_DEPTH):
        containers = [one.values() if isinstance(one, dict) else one for one in level if isinstance(one, dict | list)]
        if not (level := [inner for container in containers for inner in container]):
            return value
    return arguments
