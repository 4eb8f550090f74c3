"""The body of /v1/responses, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from specserve.errors import RequestError
from specserve.server.api.other_fields import NEEDING_STATE, REFUSED_IN_RESPONSES, refuse
from specserve.server.api.schemas import Body, ListOf, MapOf, NumLogprobs, SamplingFields
from specserve.server.http.json_body import MAX_TOOLS

Json = dict[str, Any]

_PASSED_ON = (
    *SamplingFields.model_fields.keys() - {"n", "prompt_logprobs"},
    *("stream", "parallel_tool_calls", "cache_salt", "chat_template_kwargs", "structured_outputs", "include_reasoning"),
)


class TextFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    definition: Json | None = Field(None, alias="schema")
    strict: bool | None = None


class Text(BaseModel):
    format: TextFormat | None = None


class ReasoningOptions(BaseModel):
    effort: str | None = None


class ResponsesBody(SamplingFields, Body):
    REFUSED = REFUSED_IN_RESPONSES

    input: str | ListOf[Json]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    stream: bool | None = None
    tools: Annotated[ListOf[Json], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    text: Text | None = None
    reasoning: ReasoningOptions | None = None
    include: ListOf[str] | None = None
    top_logprobs: NumLogprobs | None = None
    metadata: MapOf[str] | None = None
    truncation: Literal["auto", "disabled"] | None = None
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None
    structured_outputs: Json | None = None
    include_reasoning: bool | None = None

    def check(self) -> None:
        refuse(self.model_extra, NEEDING_STATE, ": no conversation is kept, so send the whole input")

    def as_chat(self) -> Json:
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            _add_item(messages, item)
        form = self.text and self.text.format
        return self.model_dump(include=set(_PASSED_ON), exclude_none=True) | {
            "messages": messages,
            "max_tokens": self.max_output_tokens,
            "tools": [*map(_as_chat_tool, self.tools or ())],
            "tool_choice": _as_chat_tool(self.tool_choice),
            "response_format": {"type": form.type, "json_schema": {"schema": form.definition}} if form else None,
            "reasoning_effort": self.reasoning.effort if self.reasoning else None,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ()),
            "top_logprobs": self.top_logprobs,
        }


def _as_chat_tool(tool: Any) -> Any:
    match tool:
        case {"type": "function", **function}:
            return {
                "type": "function",
                "function": {key: value for key, value in function.items() if value is not None},
            }
        case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(_as_chat_tool, tools)]}}
    return tool


def _as_chat_content(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = ("input_text", "output_text", "reasoning_text")
    return [
        part | {"type": "text"} if isinstance(part, dict) and part.get("type") in texts else part for part in content
    ]


def _add_item(messages: list[Json], item: Json) -> None:
    """The items of one turn of the assistant become one message."""

    def turn() -> Json:
        if not messages or messages[-1].get("role") != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    match {"type": "message", **item}:
        case {"type": "message", "role": "assistant", "content": content} if not turn().get("content"):
            turn()["content"] = _as_chat_content(content)
        case {"type": "message", "role": role, "content": content}:
            messages.append({"role": role, "content": _as_chat_content(content)})
        case {"type": "function_call", "call_id": str(call_id), "name": str(name), "arguments": str(arguments)}:
            call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
            turn().setdefault("tool_calls", []).append(call)
        case {"type": "function_call_output", "call_id": str(call_id), "output": output}:
            messages.append({"role": "tool", "tool_call_id": call_id, "content": _as_chat_content(output)})
        case {"type": "reasoning", "content": [{"text": str(text)}, *_]}:
            turn()["reasoning"] = text
        case {"type": "reasoning"}:
            pass
        case {"type": kind}:
            raise RequestError(f"an input item of the type {str(kind)[:40]!r} is incomplete or not supported", "input")
