"""The input items of the Responses API as the messages of a chat."""

import json
from collections.abc import Iterable
from typing import Any

from specserve.errors import RequestError
from specserve.process.abandonment import stop_if_abandoned
from specserve.server.api.arguments import INPUT
from specserve.server.api.response_tools import TOOL_SEARCH, function_name
from specserve.server.http.json_body import MAX_ARGUMENT_CHARACTERS, written_again

Json = dict[str, Any]


def is_reference(item: Json) -> bool:
    return item.get("type") == "item_reference" or (item.get("type") is None and "id" in item and "role" not in item)


def loaded_tools(items: Iterable[Json]) -> list[Any]:
    """Those that the conversation has added to the request's own."""
    adding = (item for item in items if item.get("type") in ("additional_tools", "tool_search_output"))
    return [tool for item in adding if isinstance(item.get("tools"), list) for tool in item["tools"]]


def as_messages(instructions: str | None, items: Iterable[Json]) -> list[Json]:
    messages: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    for item in items:
        stop_if_abandoned()
        _add_item(messages, item)
    for message in messages:
        if "reasoning" in message:
            message["reasoning"] = "\n".join(message["reasoning"])
    return messages


def _as_chat_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = ("input_text", "output_text", "reasoning_text")
    return [
        part | {"type": "text"} if isinstance(part, dict) and part.get("type") in texts else part for part in content
    ]


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _add_item(messages: list[Json], item: Json) -> None:
    """The items of one turn of the assistant become one message."""

    def turn() -> Json:
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    def add_call(call_id: str, name: str, arguments: str) -> None:
        if not isinstance(namespace := item.get("namespace"), str | None):
            raise RequestError("the namespace of a call must be a string", "input")
        function = {"name": function_name(name, namespace), "arguments": arguments}
        turn().setdefault("tool_calls", []).append({"id": call_id, "type": "function", "function": function})

    match item | {"type": item.get("type") or "message"}:
        case {"type": "message", "role": "assistant", "content": content} if not turn().get("content"):
            turn()["content"] = _as_chat_content(content)
        case {"type": "message", "role": "assistant", "content": content} if "tool_calls" in turn():
            # A message of its own would stand between the calls and their results.
            turn()["content"] = _parts(turn()["content"])
            turn()["content"] += _parts(_as_chat_content(content))
        case {"type": "message", "role": role, "content": content}:
            messages.append({"role": role, "content": _as_chat_content(content)})
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            add_call(call_id, name, arguments)
        case {"type": "custom_tool_call", "call_id": str(call_id), "name": str(name), "input": str(text)}:
            add_call(call_id, name, json.dumps({INPUT: text}, ensure_ascii=False))
        case {"type": "tool_search_call", "call_id": str(call_id), "arguments": arguments}:
            add_call(call_id, TOOL_SEARCH, written_again(arguments, "input.arguments", MAX_ARGUMENT_CHARACTERS))
        case {"type": "function_call_output" | "custom_tool_call_output", "call_id": str(call_id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _as_chat_content(output)})
        case {"type": "tool_search_output", "call_id": str(call_id), "tools": [*tools]}:
            names = ", ".join(str(tool.get("name")) for tool in tools if isinstance(tool, dict))
            messages.append({"role": "tool", "tool_call_id": call_id, "content": f"Tools found: {names or 'none'}"})
        case {"type": "reasoning", "content": [{"text": str()}, *_] as parts}:
            texts = [part["text"] for part in parts if isinstance(part, dict) and isinstance(part.get("text"), str)]
            turn().setdefault("reasoning", []).extend(texts)
        case {"type": "reasoning"} | {"type": "additional_tools", "tools": [*_]}:
            pass
        case {"type": kind}:
            raise RequestError(f"an input item of the type {str(kind)[:40]!r} is incomplete or not supported", "input")
