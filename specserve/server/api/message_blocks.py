"""Anthropic's content blocks as the messages of a chat."""

import base64
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from specserve.errors import RequestError
from specserve.process.abandonment import stop_if_abandoned
from specserve.server.http.json_body import MAX_ARGUMENT_CHARACTERS, MAX_MESSAGES, written_again

Json = dict[str, Any]
Placed = tuple[str, Any]  # a block, after its place in the body, for error messages

# Claude Code opens its system prompt with such a line. It varies, so nothing after it would be cached.
_BILLING_HEADER = "x-anthropic-billing-header:"
_SIGNATURE = "specserve."
_BETWEEN_BLOCKS = "\n\n"


def signature(omitted_thinking: str = "") -> str:
    """It proves nothing. It carries thinking that the client asked not to see, so that the client can send it back."""
    return _SIGNATURE + base64.b64encode(omitted_thinking.encode()).decode()


def _omitted_thinking(given: object) -> str:
    if not (isinstance(given, str) and given.startswith(_SIGNATURE)):
        return ""
    try:
        return base64.b64decode(given.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise RequestError("the signature of a thinking block is damaged", "messages") from None


def _placed(content: object, place: str) -> list[Placed]:
    stop_if_abandoned()
    if isinstance(content, str):
        return [(place, {"type": "text", "text": content})]
    if not isinstance(content, list):
        raise RequestError(f"{place} must be a string or a list of blocks", "messages")
    return [(f"{place}.{number}", block) for number, block in enumerate(content)]


def _joined(texts: Sequence[object]) -> str:
    return _BETWEEN_BLOCKS.join(text for text in texts if isinstance(text, str) and text)


def _texts(content: object, place: str) -> str:
    """Of a document or a search result, which hold no others."""
    blocks = _placed(content, place)
    if others := [inner_place for inner_place, block in blocks if not _is_text(block)]:
        raise RequestError(f"{others[0]} must be a text block", "messages")
    return _joined([_text(*placed) for placed in blocks])


def _text(place: str, block: Any) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "document" | "search_result", "citations": {"enabled": True}}:
            raise RequestError(f"{place}: citations are not supported", "messages")
        case {"type": "document", "source": {"type": "text", "data": text} | {"type": "content", "content": text}}:
            return _joined([block.get("title"), block.get("context"), _texts(text, f"{place}.source")])
        case {"type": "search_result", "title": str(title), "source": str(source), "content": content}:
            return _joined([f"{title} ({source})", _texts(content, f"{place}.content")])
        case {"type": "image" | "document" as kind}:
            raise RequestError(f"{place}: this {kind} is not supported, since the model reads only text", "messages")
        case {"type": str(kind)}:
            raise RequestError(f"{place}: a {kind[:40]!r} block is incomplete, or not supported here", "messages")
    raise RequestError(f"{place} must be a block with a type", "messages")


class Transcript:
    """The chat's messages, and the tools that can be called once the conversation has loaded or removed some."""

    def __init__(self, system: object, messages: Sequence[Json], tools: Sequence[Json]) -> None:
        self.messages: list[Json] = []
        self._num_calls_and_results = 0
        self._tools = {tool["name"]: tool for tool in tools}
        self._offered = {tool["name"]: tool for tool in tools if not tool.get("defer_loading")}
        self._add_system(_placed(system or [], "system"))
        last_of_user = max((number for number, one in enumerate(messages) if one["role"] == "user"), default=-1)
        add = {"system": self._add_system, "user": self._add_user, "assistant": self._add_assistant}
        # Consecutive messages of one role are one turn.
        for role, turn in groupby(enumerate(messages), lambda numbered: numbered[1]["role"]):
            blocks = []
            for number, message in turn:
                is_cleared = message.get("clear_at") == "next_user_message" and number < last_of_user
                placed = _placed(message["content"], f"messages.{number}.content")
                blocks += [one for one in placed if not (is_cleared and _is_text(one[1]))]
            add[role](blocks)

    @property
    def tools(self) -> list[Json]:
        return list(self._offered.values())

    def load_tool(self, name: str, place: str) -> None:
        if name not in self._tools:
            raise RequestError(f"{place}: there is no tool {name[:128]!r}", "messages")
        self._offered[name] = self._tools[name]

    def _count_call_or_result(self) -> None:
        """The other APIs have an entry for each, which their limit on messages covers."""
        self._num_calls_and_results += 1
        if self._num_calls_and_results > MAX_MESSAGES:
            raise RequestError(f"there may be at most {MAX_MESSAGES} tool_use and tool_result blocks", "messages")

    def _add_system(self, blocks: list[Placed]) -> None:
        texts = []
        for place, block in blocks:
            match block:
                case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                    self.load_tool(name, place)
                case {"type": "tool_addition", "tool": {"definition": {"name": str(name)} as tool}}:
                    self._tools[name] = self._offered[name] = tool
                case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                    self._offered.pop(name, None)
                case _:
                    text = _text(place, block)
                    texts.append(text.partition("\n")[2] if text.startswith(_BILLING_HEADER) else text)
        if text := _joined(texts):
            self.messages.append({"role": "system", "content": text})

    def _add_user(self, blocks: list[Placed]) -> None:
        """The results come first, since templates look for them right after their calls."""
        texts, has_results = [], False
        for place, block in blocks:
            match block:
                case {"type": "tool_result", "tool_use_id": str(call_id)}:
                    self._count_call_or_result()
                    has_results = True
                    self.messages.append(
                        {"role": "tool", "tool_call_id": call_id, "content": self._result(place, block)}
                    )
                case _:
                    texts.append(_text(place, block))
        if any(texts) or not has_results:
            self.messages.append({"role": "user", "content": _joined(texts)})

    def _result(self, place: str, result: Json) -> str:
        texts = []
        for inner_place, block in _placed(result.get("content") or [], f"{place}.content"):
            match block:
                case {"type": "tool_reference", "tool_name": str(name)}:
                    self.load_tool(name, inner_place)
                    texts.append(f"The tool {name} can now be called.")
                case _:
                    texts.append(_text(inner_place, block))
        # No chat template has a place for the flag.
        has_failed = result.get("is_error") or result.get("status") == "failed"
        return f"Error: {_joined(texts)}" if has_failed else _joined(texts)

    def _add_assistant(self, blocks: list[Placed]) -> None:
        texts, thoughts, calls = [], [], []
        for place, block in blocks:
            match block:
                case {"type": "tool_use", "id": str(call_id), "name": str(name), "input": dict(arguments)}:
                    self._count_call_or_result()
                    written = written_again(arguments, f"{place}.input", MAX_ARGUMENT_CHARACTERS)
                    function = {"name": name, "arguments": written}
                    calls.append({"id": call_id, "type": "function", "function": function})
                case {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought or _omitted_thinking(block.get("signature")))
                case {"type": "redacted_thinking"}:
                    pass  # only Anthropic can read it
                case _:
                    texts.append(_text(place, block))
        parts = {"reasoning": _joined(thoughts), "tool_calls": calls}
        message = {"role": "assistant", "content": _joined(texts)}
        self.messages.append(message | {name: part for name, part in parts.items() if part})


def _is_text(block: object) -> bool:
    return isinstance(block, dict) and block.get("type") == "text"
