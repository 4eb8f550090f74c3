"""A conversation as a prompt, through a chat template that may take only part of what the API allows."""

import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from specserve.chat.adaptation import SPLICED_TEXT, Needs, adapted, whole_tool
from specserve.chat.messages import Message, normalized
from specserve.chat.tool_formats import ToolFormat

Tools = Sequence[Any] | None
Render = Callable[[list[Message], Tools], str]  # raises RequestError if the template refuses


def prompt_for(
    messages: Sequence[Mapping[str, Any]],
    tools: Tools,
    needs: Needs,
    style: ToolFormat,
    render: Render,
    may_call: bool = True,
) -> str:
    flat = adapted(normalized(messages), (tools or ()) if may_call else (), needs, style)
    marks = _mark_splices(flat)
    prompt = render(flat, [*map(whole_tool, tools)] if tools and needs.whole_tools else tools)
    return _spliced(prompt, marks, needs.own_format, needs.missing_header) if marks else prompt


def _mark_splices(messages: list[Message]) -> dict[str, str]:
    """Puts a mark before the name of the first call after each text, so that its place shows in the prompt."""
    marks = {}
    for message in messages:
        if isinstance(text := message.pop(SPLICED_TEXT, None), str) and "tool_calls" in message:
            marks[mark := f"splice{secrets.token_hex(12)}"] = text
            function = message["tool_calls"][0]["function"]
            function["name"] = mark + function["name"]
    return marks


def _spliced(prompt: str, marks: dict[str, str], style: ToolFormat, missing_header: str) -> str:
    """Each text goes right before its calls, where the model has written it."""
    pieces, head = re.split("(splice[0-9a-f]{24})", prompt), style.head.partition("%s")[0]
    texts = dict(marks)
    for place in range(1, len(pieces), 2):
        if (mark := pieces[place]) not in marks:
            continue
        before, pieces[place] = pieces[place - 1], ""
        if (text := texts.pop(mark, None)) is None:  # the name has come again, in the result
            continue
        if missing_header and not before.endswith(style.start + head):
            earlier = before.removesuffix(style.between + head)
            pieces[place - 1] = earlier + missing_header + text + style.start + head
        else:
            earlier, opener, rest = before.rpartition(style.opener)
            pieces[place - 1] = earlier + text + opener + rest
    return "".join(pieces)
