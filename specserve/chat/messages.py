"""Messages in one form, however the API allows them to be sent."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from specserve.errors import RequestError

Message = dict[str, Any]


def normalized(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    """Copies whose content is a string, and whose calls hold their arguments parsed, where they are JSON."""
    if not messages:
        raise RequestError("messages must not be empty", "messages")
    return [_flatten(message) for message in messages]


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
        flat["tool_calls"] = _parse_tool_calls(calls)
    for name, other in (("reasoning", "reasoning_content"), ("reasoning_content", "reasoning")):
        if name in flat:  # a template may know only one of the names
            flat.setdefault(other, flat[name])
    return flat | {"content": content}


def _parse_tool_calls(calls: Any) -> list[dict[str, Any]]:
    """The API carries a call's arguments as JSON text; templates expect the object."""
    try:
        parsed = [{**call, "function": {**call["function"]}} for call in calls]
    except (TypeError, KeyError) as error:
        raise RequestError("tool_calls must be a list of objects, each with a function", "messages") from error
    for call in parsed:
        call.setdefault("type", "function")
        function = call["function"]
        function["name"] = str(function.get("name"))
        arguments = function["arguments"] = function.get("arguments") or {}
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):  # a call that was cut off stays text
                value = json.loads(arguments)
                json.dumps(value, ensure_ascii=False).encode()  # so does one that escapes half of a character
                function["arguments"] = value
    return parsed
