"""Messages as a chat template expects them, however the API allows them to be sent."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from specserve.chat.tool_formats import ToolFormat
from specserve.errors import RequestError

Message = dict[str, Any]
# In quotes it is a key of a message, which is all that Phi-4-mini's template reads.
_TOOLS_VARIABLE = re.compile(r"""(?<!['"])\btools\b(?!['"])""")


def for_template(
    messages: Sequence[Mapping[str, Any]], tools: Sequence[Any], template: str, style: ToolFormat
) -> list[Message]:
    """What the template would drop, of tools, calls and results, is written into the text."""
    if not messages:
        raise RequestError("messages must not be empty", "messages")
    flat = [_flatten(message) for message in messages]
    if "tool_calls" not in template:
        flat = [_with_calls_as_text(message, style) for message in flat]
    if tools and not _TOOLS_VARIABLE.search(template):
        if flat[0]["role"] != "system":
            flat.insert(0, {"role": "system", "content": ""})
        flat[0]["content"] = f"{flat[0]['content']}\n\n{_describe(tools, style)}".lstrip()
    return flat


def _describe(tools: Sequence[Any], style: ToolFormat) -> str:
    listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    example = style.write([("FUNCTION_NAME", '{"ARGUMENT_NAME": "VALUE"}')])
    return f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}"


def _with_calls_as_text(message: Message, style: ToolFormat) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    functions = [call["function"] for call in message["tool_calls"]]
    calls = [(str(one.get("name")), json.dumps(one.get("arguments", {}), ensure_ascii=False)) for one in functions]
    return message | {"content": f"{message['content']}\n{style.write(calls)}".lstrip()}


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
    if "reasoning" in flat:  # templates know it by its older name
        flat.setdefault("reasoning_content", flat["reasoning"])
    # Open models were trained on the older name of this role.
    return {**flat, "role": "system" if message["role"] == "developer" else message["role"], "content": content}


def _parse_tool_calls(calls: Any) -> list[dict[str, Any]]:
    """The API carries a call's arguments as JSON text; templates expect the object."""
    try:
        parsed = [{**call, "function": {**call["function"]}} for call in calls]
    except (TypeError, KeyError) as error:
        raise RequestError("tool_calls must be a list of objects, each with a function", "messages") from error
    for call in parsed:
        if isinstance(arguments := call["function"].get("arguments"), str):
            with contextlib.suppress(ValueError, RecursionError):  # a call that was cut off stays text
                call["function"]["arguments"] = json.loads(arguments or "{}")
    return parsed
