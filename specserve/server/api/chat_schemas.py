"""The body of a chat."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from specserve.chat.reply_form import Function
from specserve.chat.tool_formats import FUNCTION_NAME
from specserve.errors import RequestError
from specserve.grammar.json_schema import types_of
from specserve.server.api.schemas import Body, GenerationBody, ListOf, NumLogprobs
from specserve.server.http.json_body import MAX_TOOLS
from specserve.structured_outputs import check_size


class Message(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None


class Conversation(Body):
    """All that goes into a chat's prompt."""

    messages: ListOf[Message]
    tools: Annotated[ListOf[dict[str, Any]], Field(max_length=MAX_TOOLS)] | None = None  # templates see them as sent
    documents: ListOf[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None

    def functions(self) -> tuple[list[Function], bool]:
        """Those that may be called, and whether one must be."""
        check_size(self.tools, "tools")
        offered = {function.name: function for function in map(_function, self.tools or ())}
        if len(offered) < len(self.tools or ()):
            raise RequestError("two tools have the same name", "tools")
        match self.tool_choice:
            case "none":
                return [], False
            case None | "auto" | "required" as mode:
                names = list(offered)
            case {"type": "function"} as named:
                names, mode = [_function(named, "tool_choice").name], "required"
            case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*allowed]}}:
                names = [_function(tool, "tool_choice").name for tool in allowed]
            case _:
                raise RequestError(
                    "tool_choice must be none, auto, required, a function or allowed_tools", "tool_choice"
                )
        if missing := [name for name in names if name not in offered]:
            raise RequestError(f"tool_choice names {missing[0]}, which is not among the tools", "tool_choice")
        if mode == "required" and not names:
            raise RequestError("tool_choice requires a call, but there are no tools", "tool_choice")
        return [offered[name] for name in dict.fromkeys(names)], mode == "required"


def _function(tool: object, param: str = "tools") -> Function:
    match tool:
        case {"type": "function", "function": {"name": str(name)} as function} if FUNCTION_NAME.fullmatch(name):
            parameters = function.get("parameters")
            if not isinstance(parameters, dict | None) or "object" not in types_of(parameters or {}):
                raise RequestError(f"the parameters of {name} must be the JSON Schema of an object", param)
            return Function(name, parameters, function.get("strict") is True)
        case {"type": str(kind)} if kind != "function":
            raise RequestError(f"tools of the type {kind[:40]!r} are not supported, only functions", param)
    raise RequestError("a tool needs the type function, and a name of up to 128 letters, digits and _.:-", param)


class ChatBody(GenerationBody, Conversation):
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    echo: bool | None = None

    @property
    def may_call_several(self) -> bool:
        is_named = isinstance(self.tool_choice, dict) and self.tool_choice.get("type") == "function"
        return self.parallel_tool_calls is not False and not is_named

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
