"""The bodies of Anthropic's /v1/messages and /v1/messages/count_tokens, and the chat that they stand for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from specserve.errors import RequestError
from specserve.sampling_params import MAX_STOP_STRINGS
from specserve.server.api.context_edits import ContextManagement
from specserve.server.api.message_blocks import Transcript
from specserve.server.api.other_fields import REFUSED_IN_GENERATION, Refusals
from specserve.server.api.schemas import Body, ListOf, Prediction, SamplingFields
from specserve.server.http.json_body import MAX_TOOLS, written_again
from specserve.structured_outputs import MAX_SCHEMA_CHARACTERS

Json = dict[str, Any]

REFUSED_IN_MESSAGES: Refusals = {
    **REFUSED_IN_GENERATION,
    "compaction": (),
    "container": (),
    **dict.fromkeys(("guided_choice", "guided_grammar", "guided_json", "guided_regex"), ()),
    "mcp_servers": ([],),
    "n": (1,),
    "output_config.task_budget": (),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "resumption": ({"type": "disabled"},),
    "structured_outputs": (),
    "thread": (),
}
_PASSED_ON = {*SamplingFields.model_fields.keys() - {"n", "prompt_logprobs"}, "stream", "cache_salt", "prediction"}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class Effort(Strict):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None


class OutputFormat(Strict):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(Effort):
    format: OutputFormat | None = None


class InputMessage(Strict):
    role: Literal["user", "assistant", "system"]
    content: Any = ""  # blocks of many kinds, which `Transcript` tells apart
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: Effort | None = None


class ToolChoice(Strict):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class Thinking(Strict):
    type: Literal["enabled", "adaptive", "disabled", "between_tools"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None
    display: str | None = None

    @property
    def is_on(self) -> bool:
        return self.type in ("enabled", "adaptive")


class Metadata(Strict):
    user_id: str | None = None


class CountTokensBody(Body):
    """All that goes into the prompt."""

    REFUSED = REFUSED_IN_MESSAGES

    messages: Annotated[ListOf[InputMessage], Field(min_length=1)]
    system: str | ListOf[Json] | None = None
    tools: Annotated[ListOf[Json], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`
    context_management: ContextManagement | None = None
    chat_template_kwargs: Json | None = None

    def check(self) -> None:
        names = [tool.get("name") for tool in self.tools or ()]
        for number, tool in enumerate(self.tools or ()):
            _check_tool(tool, f"tools.{number}")
        if len(set(names)) < len(names):
            raise RequestError("two tools have the same name", "tools")
        if self.tool_choice and self.tool_choice.type == "tool" and not self.tool_choice.name:
            raise RequestError("tool_choice.name is required for the type tool", "tool_choice")
        if self.thinking and self.thinking.type == "enabled" and self.thinking.budget_tokens is None:
            raise RequestError("thinking.budget_tokens is required for the type enabled", "thinking")
        if self.output_format and self.output_config and self.output_config.format:
            raise RequestError("give only one of output_format and output_config.format", "output_format")

    def as_chat(self) -> Json:
        transcript = Transcript(self.system, [dict(message) for message in self.messages], self.tools or ())
        choice = self.tool_choice or ToolChoice(type="auto")
        if choice.type == "tool":
            transcript.load_tool(choice.name or "", "tool_choice")
        form = self.output_format or (self.output_config and self.output_config.format)
        is_prefilled = _take_prefill(transcript.messages)
        if is_prefilled and (form or choice.type in ("any", "tool")):
            message = "a final assistant message cannot be combined with an output format or a forced tool call"
            raise RequestError(message, "messages")
        return {
            "messages": transcript.messages,
            "reasoning_effort": self._reasoning_effort(),
            "include_reasoning": self.thinking is None or self.thinking.is_on,
            "chat_template_kwargs": self.chat_template_kwargs,
            "continue_final_message": is_prefilled,
            "add_generation_prompt": not is_prefilled,
            "tools": [*map(_as_chat_tool, transcript.tools)],
            "tool_choice": _TOOL_CHOICES.get(choice.type, {"type": "function", "function": {"name": choice.name}}),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
            "response_format": {"type": "json_schema", "json_schema": {"schema": form.definition}} if form else None,
        }

    def _reasoning_effort(self) -> str | None:
        """It also sets the chat template's switch for thinking. Anthropic's default effort is high."""
        if self.thinking and not self.thinking.is_on:
            return "none"
        configs = (self.output_config, *(message.output_config for message in self.messages))
        efforts = [config.effort for config in configs if config and config.effort]
        if efforts:
            return efforts[-1]
        return "high" if self.thinking else None


class MessagesBody(SamplingFields, CountTokensBody):
    max_tokens: Annotated[int, Field(ge=0)]
    stream: bool | None = None
    stop_sequences: Annotated[ListOf[str], Field(max_length=MAX_STOP_STRINGS)] | None = None
    metadata: Metadata | None = None
    cache_salt: str | None = None
    prediction: Prediction | None = None

    def check(self) -> None:
        super().check()
        if self.stop and self.stop_sequences:
            raise RequestError("give only one of stop and stop_sequences", "stop")
        if self.metadata and self.metadata.user_id:
            self.user = self.metadata.user_id  # which keeps a user on one variant during a rollout

    def as_chat(self) -> Json:
        fields = super().as_chat() | self.model_dump(include=_PASSED_ON, exclude_none=True)
        if self.thinking and self.thinking.type == "enabled":
            fields["thinking_token_budget"] = self.thinking.budget_tokens
        return fields | {"stop": self.stop_sequences or self.stop}


def _take_prefill(messages: list[Json]) -> bool:
    """Whether the reply continues the last message. One without text is removed."""
    if not messages or messages[-1]["role"] != "assistant":
        return False
    if "tool_calls" in messages[-1]:
        raise RequestError("the last message has tool_use blocks, but no tool_result follows", "messages")
    if not messages[-1]["content"]:
        messages.pop()
        return False
    return True


def _check_tool(tool: Json, place: str) -> None:
    if (kind := tool.get("type")) not in (None, "custom"):
        raise RequestError(
            f"{place}: tools of the type {str(kind)[:40]!r} are not supported, only custom ones", "tools"
        )
    if not (isinstance(tool.get("name"), str) and isinstance(tool.get("input_schema"), dict)):
        raise RequestError(f"{place} needs a name and an input_schema", "tools")
    if not isinstance(tool.get("description"), str | None):
        raise RequestError(f"{place}.description must be a string", "tools")
    if not isinstance(callers := tool.get("allowed_callers") or ["direct"], list) or "direct" not in callers:
        raise RequestError(f"{place}: allowed_callers without direct is not supported", "tools")


def _as_chat_tool(tool: Json) -> Json:
    _check_tool(tool, "tool_addition")  # the others have passed already
    description = tool.get("description") or ""
    if examples := tool.get("input_examples"):
        description = (
            f"{description}\nExample inputs: {written_again(examples, 'tools', MAX_SCHEMA_CHARACTERS)}".lstrip()
        )
    function = {"name": tool["name"], "description": description, "parameters": tool["input_schema"]}
    return {"type": "function", "function": function | ({"strict": True} if tool.get("strict") is True else {})}
