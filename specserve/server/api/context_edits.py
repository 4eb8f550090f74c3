"""Anthropic's `context_management`: clears old thinking and old tool results out of a prompt."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from specserve.server.api.schemas import ListOf

Json = dict[str, Any]
Count = Annotated[int, Field(ge=0)]
TokenCounter = Callable[[list[Json]], int]  # the tokens in the prompt of these messages

_CLEARED = "[This result was cleared to save space.]"


class InputTokens(BaseModel):
    type: Literal["input_tokens"]
    value: Count


class ToolUses(BaseModel):
    type: Literal["tool_uses"]
    value: Count


class ThinkingTurns(BaseModel):
    type: Literal["thinking_turns"]
    value: Count


class AllTurns(BaseModel):
    type: Literal["all"]


class ClearThinking(BaseModel):
    type: Literal["clear_thinking_20251015"]
    keep: ThinkingTurns | AllTurns | Literal["all"] = ThinkingTurns(type="thinking_turns", value=1)

    def apply(self, messages: list[Json], count: TokenCounter) -> tuple[list[Json], Json | None]:
        """A turn has all that the assistant writes between two messages of the user."""
        if not isinstance(self.keep, ThinkingTurns):
            return messages, None
        turns: list[list[int]] = [[]]
        for place, message in enumerate(messages):
            if message["role"] == "user":
                turns.append([])
            elif "reasoning" in message:
                turns[-1].append(place)
        old = _all_but_last([turn for turn in turns if turn], self.keep.value)
        if not old:
            return messages, None
        edited = messages.copy()
        for place in (place for turn in old for place in turn):
            edited[place] = {name: value for name, value in messages[place].items() if name != "reasoning"}
        return edited, {"cleared_thinking_turns": len(old), "cleared_input_tokens": count(messages) - count(edited)}


class ClearToolUses(BaseModel):
    type: Literal["clear_tool_uses_20250919"]
    trigger: InputTokens | ToolUses = InputTokens(type="input_tokens", value=100_000)
    keep: ToolUses = ToolUses(type="tool_uses", value=3)
    clear_at_least: InputTokens | None = None
    clear_tool_inputs: bool | ListOf[str] | None = None
    exclude_tools: ListOf[str] | None = None

    def apply(self, messages: list[Json], count: TokenCounter) -> tuple[list[Json], Json | None]:
        calls = [call for one in messages for call in one.get("tool_calls", ())]
        excluded = set(self.exclude_tools or ())
        older = _all_but_last(calls, self.keep.value)
        old = {call["id"]: call["function"]["name"] for call in older if call["function"]["name"] not in excluded}
        if not old:
            return messages, None
        before = count(messages)
        if (len(calls) if self.trigger.type == "tool_uses" else before) <= self.trigger.value:
            return messages, None
        names = set(old.values() if self.clear_tool_inputs is True else self.clear_tool_inputs or ())
        without_input = {call_id for call_id, name in old.items() if name in names}
        edited = [_cleared(message, old, without_input) for message in messages]
        saved = before - count(edited)
        if saved < (self.clear_at_least.value if self.clear_at_least else 1):
            return messages, None
        return edited, {"cleared_tool_uses": len(old), "cleared_input_tokens": saved}


class ContextManagement(BaseModel):
    edits: Annotated[
        ListOf[Annotated[ClearThinking | ClearToolUses, Field(discriminator="type")]], Field(max_length=2)
    ] = Field(default_factory=list)

    def apply(self, messages: list[Json], count: TokenCounter) -> tuple[list[Json], list[Json]]:
        """The edited messages, and a report of each edit that changed them."""
        applied = []
        for edit in self.edits:
            messages, report = edit.apply(messages, count)
            if report:
                applied.append({"type": edit.type, **report})
        return messages, applied


def _all_but_last(values: list[Any], num_kept: int) -> list[Any]:
    return values[: max(0, len(values) - num_kept)]


def _cleared(message: Json, without_result: dict[str, str], without_input: set[str]) -> Json:
    if message.get("tool_call_id") in without_result:
        return message | {"content": _CLEARED}
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": "{}"}} if call["id"] in without_input else call
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}
