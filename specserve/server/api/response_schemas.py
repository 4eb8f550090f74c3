"""The body of /v1/responses, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from specserve.errors import RequestError
from specserve.server.api.other_fields import NEEDING_STATE, REFUSED_IN_RESPONSES, refuse
from specserve.server.api.response_items import as_messages, is_reference
from specserve.server.api.response_tools import Toolbox
from specserve.server.api.schemas import Body, ListOf, MapOf, NumLogprobs, SamplingFields
from specserve.server.http.json_body import MAX_TOOLS, written_again

Json = dict[str, Any]

MAX_METADATA_CHARACTERS = 1 << 18  # several events repeat it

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

    input: str | ListOf[Json] | None = None
    previous_response_id: str | None = None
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
        refuse(self.model_extra, NEEDING_STATE, ": send the whole input, or use previous_response_id")
        if self.input is None and not self.previous_response_id:
            raise RequestError("input: Field required", "input")
        if not isinstance((self.model_extra or {}).get("store"), bool | None):
            raise RequestError("store must be true or false", "store")
        written_again(self.metadata, "metadata", MAX_METADATA_CHARACTERS)

    @property
    def items(self) -> list[Json]:
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input or []

    @property
    def reads_store(self) -> bool:
        return bool(self.previous_response_id) or any(map(is_reference, self.items))

    def as_chat(self, items: list[Json], toolbox: Toolbox) -> Json:
        """`items` are those of the whole conversation."""
        form = self.text and self.text.format
        return self.model_dump(include=set(_PASSED_ON), exclude_none=True) | {
            "messages": as_messages(self.instructions, items),
            "max_tokens": self.max_output_tokens,
            "tools": toolbox.chat_tools,
            "tool_choice": toolbox.chat_choice(self.tool_choice),
            "response_format": {"type": form.type, "json_schema": {"schema": form.definition}} if form else None,
            "reasoning_effort": self.reasoning.effort if self.reasoning else None,
            "logprobs": bool(self.top_logprobs) or "message.output_text.logprobs" in (self.include or ()),
            "top_logprobs": self.top_logprobs,
        }
