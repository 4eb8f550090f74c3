"""Rewrites a conversation so that a chat template takes all of it. `probing` finds out what each template needs.

With the default `Needs`, a conversation stays as transformers would pass it on.
"""

import hashlib
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from specserve.chat.argument_syntax import to_json
from specserve.chat.messages import Message
from specserve.chat.tool_formats import HERMES, ToolFormat

# The key of a text that belongs right before a message's calls, and that only `prompts` can put there.
SPLICED_TEXT = "specserve_spliced_text"
_REASONING_KEYS = ("reasoning", "reasoning_content")

Placement = Literal["beside", "own message", "spliced"]


@dataclass(frozen=True)
class Needs:
    # Turns
    merged_turns: bool = False  # roles have to alternate
    empty_answer: str = ""  # what stands for one
    answers_before_users: bool = False  # a user may not speak right after a call or its result
    first_question: str | None = None  # what stands for one, if the assistant may not speak first
    # Roles
    developer_as_system: bool = True  # open models were trained on the older name of this role
    system: Literal["own message", "in first user", "in last user"] = "own message"
    one_leading_system: bool = False
    later_system_as_user: bool = False
    only_system_may_be_later: bool = False  # the exception to that, where a template keeps just one from any place
    lone_system_as_user: bool = False  # if it is the whole conversation
    function_role_as_text: bool = False
    # Tools, calls and results
    tools_as_text: bool = False
    whole_tools: bool = False  # each has a description and parameters
    calls_as_text: bool = False
    results_as_text: bool = False
    earlier_turns_as_text: bool = False  # the calls and results before the user's last message
    stray_results_as_text: bool = False  # those that follow no call
    named_results: bool = False
    ordered_results: bool = False  # it shows no ids, so only the order ties a result to its call
    one_call_per_message: bool = False
    ids: Literal["any", "nine characters", "with the name"] = "any"
    arguments: Literal["any", "object", "text"] = "any"
    null_content: bool = False  # beside calls
    text_in_open_rounds: Placement = "beside"  # that of a message with calls, until a plain answer follows
    text_in_past_rounds: Placement = "beside"
    own_format: ToolFormat = HERMES  # in which the template writes calls, whatever the parser is
    missing_header: str = ""  # that of the assistant, if the template begins only the first round properly
    # Reasoning
    reasoning: Literal["field", "thinking", "block"] = "field"


_ALL_AS_TEXT = Needs(calls_as_text=True, results_as_text=True, stray_results_as_text=True, ordered_results=True)


def adapted(messages: list[Message], tools: Sequence[Any], needs: Needs, style: ToolFormat) -> list[Message]:
    """`messages` are normalized, and are changed. `tools` are those that the model may call."""
    for message in messages:
        if message["role"] == "developer" and needs.developer_as_system:
            message["role"] = "system"
    if tools and needs.tools_as_text:
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": ""}, *messages]
        messages[0]["content"] = f"{messages[0]['content']}\n\n{_describe(tools, style)}".lstrip()
    messages = _with_systems_placed([*_with_rounds_rewritten(messages, needs, style)], needs)
    if needs.merged_turns:
        messages = _merged(messages)
    return [*_finished(messages, needs)]


def whole_tool(tool: Any) -> Any:
    if not (isinstance(tool, dict) and isinstance(function := tool.get("function"), dict)):
        return tool
    missing = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tool | {"function": function | {key: value for key, value in missing.items() if function.get(key) is None}}


def _describe(tools: Sequence[Any], style: ToolFormat) -> str:
    listed = "\n".join(map(to_json, tools))
    example = style.write([("FUNCTION_NAME", '{"ARGUMENT_NAME": "VALUE"}')])
    return f"You can call these functions:\n{listed}\n\nTo call one, answer in this form:\n{example}"


def _joined(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


def _result_as_text(result: Message) -> Message:
    return {"role": "user", "content": f"<tool_response>\n{result['content']}\n</tool_response>"}


def _with_rounds_rewritten(messages: list[Message], needs: Needs, style: ToolFormat) -> Iterator[Message]:
    """A round is a message with calls, and the results that come before the assistant's next message."""
    starts = [place for place, message in enumerate(messages) if place == 0 or message["role"] == "assistant"]
    last_user = max((place for place, message in enumerate(messages) if message["role"] == "user"), default=-1)
    num_calls = 0
    for start, end in zip(starts, [*starts[1:], len(messages)], strict=True):
        rest = messages[start:end]
        if calls := messages[start].get("tool_calls"):
            results = [message for message in rest[1:] if message["role"] == "tool"]
            own_needs = _ALL_AS_TEXT if needs.earlier_turns_as_text and start < last_user else needs
            yield from _round(messages[start], results, num_calls, own_needs, style)
            rest, num_calls = [message for message in rest[1:] if message["role"] != "tool"], num_calls + len(calls)
        for message in rest:
            is_lost = {"tool": needs.stray_results_as_text, "function": needs.function_role_as_text}
            yield _result_as_text(message) if is_lost.get(message["role"]) else message


def _paired(calls: list[Message], results: list[Message]) -> tuple[list[Message | None], list[Message]]:
    """The result of each call, and the results that are left. One whose id fits no call takes the first free one."""
    by_id = defaultdict[str, deque[Message]](deque)
    for result in results:
        by_id[str(result.get("tool_call_id"))].append(result)
    found = [own.popleft() if (own := by_id[str(call.get("id"))]) else None for call in calls]
    taken = set(map(id, found))
    left = deque(result for result in results if id(result) not in taken)
    return [result or (left.popleft() if left else None) for result in found], [*left]


def _new_id(call: Message, number: int, needs: Needs) -> Any:
    given = call.get("id")
    if needs.ids == "with the name":
        return f"functions.{call['function']['name']}:{number}"
    if needs.ids == "nine characters" and not (isinstance(given, str) and len(given) == 9):
        return hashlib.sha256(ascii(given or number).encode()).hexdigest()[:9]
    return given


def _round(
    message: Message, results: list[Message], first_number: int, needs: Needs, style: ToolFormat
) -> Iterator[Message]:
    calls = message["tool_calls"]
    paired, surplus = _paired(calls, results)
    for number, (call, result) in enumerate(zip(calls, paired, strict=True), first_number):
        if needs.ids != "any":
            call["id"] = _new_id(call, number, needs)
        if result and ("id" in call or "tool_call_id" in result):
            result["tool_call_id"] = call.setdefault("id", result.get("tool_call_id"))
        if result and needs.named_results:
            result.setdefault("name", call["function"]["name"])
        call["function"]["arguments"] = _arguments(call["function"]["arguments"], needs, style)
    if needs.stray_results_as_text:  # then after the others, so as not to come between them
        in_place = set(map(id, paired))
        results, surplus = [one for one in results if id(one) in in_place], [*map(_result_as_text, surplus)]
    elif not (needs.ordered_results or needs.one_call_per_message):
        surplus = []
    written = _result_as_text if needs.results_as_text else dict

    if needs.one_call_per_message:
        for place, (call, result) in enumerate(zip(calls, paired, strict=True)):
            yield ({"role": message["role"], "content": ""} if place else message) | {"tool_calls": [call]}
            yield from [written(result)] if result else []
    else:
        yield _with_calls_as_text(message, style) if needs.calls_as_text else message
        yield from map(written, filter(None, paired) if needs.ordered_results else results)
    yield from surplus


def _arguments(arguments: Any, needs: Needs, style: ToolFormat) -> Any:
    """A model may have written something other than an object, or have been cut off."""
    is_object = isinstance(arguments, dict)
    if not is_object and (needs.arguments == "object" or (needs.calls_as_text and style.syntax)):
        return {"arguments": arguments}
    if needs.arguments == "text":
        return arguments if isinstance(arguments, str) else to_json(arguments)
    return arguments


def _with_calls_as_text(message: Message, style: ToolFormat) -> Message:
    functions = [call["function"] for call in message.pop("tool_calls")]
    calls = style.write([(function["name"], to_json(function["arguments"])) for function in functions])
    return message | {"content": f"{message['content']}\n{calls}".lstrip()}


def _with_systems_placed(messages: list[Message], needs: Needs) -> list[Message]:
    count = next((place for place, message in enumerate(messages) if message["role"] != "system"), len(messages))
    leading, rest = messages[:count], messages[count:]
    if needs.first_question is not None and rest and rest[0]["role"] == "assistant":
        rest = [{"role": "user", "content": needs.first_question}, *rest]
    num_systems = sum(message["role"] == "system" for message in messages)
    if needs.later_system_as_user and not (needs.only_system_may_be_later and num_systems == 1):
        rest = [message | {"role": "user"} if message["role"] == "system" else message for message in rest]
    if not leading:
        return rest
    text = _joined(*(message["content"] for message in leading))
    if needs.lone_system_as_user and not rest:
        return [{"role": "user", "content": text}]
    users = [message for message in rest if message["role"] == "user"]
    # A template that writes it into the last message does so itself if that is a user's.
    if needs.system == "in first user" or (needs.system == "in last user" and messages[-1]["role"] != "user"):
        if not users:
            return [{"role": "user", "content": text}, *rest]
        user = users[0 if needs.system == "in first user" else -1]
        user["content"] = _joined(text, user["content"])
        return rest
    return [leading[0] | {"content": text}, *rest] if needs.one_leading_system else leading + rest


def _merged(messages: list[Message]) -> list[Message]:
    runs: list[list[Message]] = []
    for message in messages:
        last = runs[-1][-1] if runs else {}
        if message["role"] == last.get("role") in ("user", "assistant") and "tool_calls" not in last:
            runs[-1].append(message)
        else:
            runs.append([message])
    merged = []
    for run in runs:
        texts = {key: _joined(*(str(one.get(key, "")) for one in run)) for key in ("content", *_REASONING_KEYS)}
        merged.append(run[0] if len(run) == 1 else run[-1] | {key: text for key, text in texts.items() if text})
    return merged


def _finished(messages: list[Message], needs: Needs) -> Iterator[Message]:
    """With each of the assistant's texts where the template reads it."""
    answers = [place for place, one in enumerate(messages) if one["role"] == "assistant" and "tool_calls" not in one]
    last_answer, is_in_round = max(answers, default=-1), False
    for place, message in enumerate(messages):
        role, has_calls = message["role"], "tool_calls" in message
        if role == "user" and is_in_round and needs.answers_before_users:
            yield {"role": "assistant", "content": needs.empty_answer}
        is_in_round = has_calls or role == "tool"
        if role != "assistant":
            yield message
            continue
        placement = needs.text_in_past_rounds if place < last_answer else needs.text_in_open_rounds
        if has_calls and (message["content"] or needs.missing_header) and placement != "beside":
            text, message = message["content"], message | {"content": ""}
            if placement == "spliced":
                message[SPLICED_TEXT] = text
            else:
                yield {"role": "assistant", "content": text}
        if not message["content"] and (has_calls or place < len(messages) - 1):
            message["content"] = (None if needs.null_content else "") if has_calls else needs.empty_answer
        yield _with_reasoning_placed(message, needs)


def _with_reasoning_placed(message: Message, needs: Needs) -> Message:
    reasoning, text = message.get("reasoning_content"), message["content"]
    if not (reasoning and isinstance(reasoning, str)) or needs.reasoning == "field":
        return message
    if needs.reasoning == "block":
        blocks = [{"type": "thinking", "thinking": reasoning}, *([{"type": "text", "text": text}] if text else [])]
        return message | {"content": blocks}
    if text and "tool_calls" in message:  # gpt-oss has one place for both
        return message | {"thinking": _joined(reasoning, text), "content": ""}
    return {"thinking": reasoning} | message
