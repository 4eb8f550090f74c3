"""The bodies of the two generation routes: OpenAI's fields, and vLLM's additions."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from specserve.errors import RequestError
from specserve.sampling_params import MAX_LOGPROBS

# Fields that would change the reply and that we do not implement, each with the values that ask for nothing.
# Ignoring one would pass off an unconstrained reply as a success. Other unknown fields are ignored, as in vLLM.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "response_format": ({"type": "text"},),
    "functions": ([],),
    "function_call": ("none",),
    "modalities": (["text"],),
    "suffix": ("",),
    "bad_words": ([],),
    "use_beam_search": (False,),
    **dict.fromkeys(["audio", "web_search_options", "moderation", "prompt_embeds", "chat_template"], ()),
    **dict.fromkeys(["allowed_token_ids", "truncate_prompt_tokens", "thinking_token_budget"], ()),
    **dict.fromkeys(["structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar"], ()),
}

NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Prediction(BaseModel):
    type: Literal["content"]
    content: str | Annotated[list[TextPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class SamplingFields(BaseModel):
    """Those that pass to SamplingParams as they are, and are checked there. Null means the default."""

    n: int | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    max_spec_tokens: int | None = None


class GenerationBody(SamplingFields):
    model_config = ConfigDict(strict=True, extra="allow")

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    best_of: int | None = None
    return_token_ids: bool | None = None
    prediction: Prediction | None = None
    cache_salt: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        try:
            body = cls.model_validate_json(content.decode("utf-8-sig"))
        except UnicodeDecodeError as error:
            raise RequestError(f"the body is not UTF-8: {error}") from error
        except ValidationError as error:
            fault = error.errors(include_input=False)[0]
            field = str(fault["loc"][0]) if fault["loc"] else None
            # Past the field, a location also names the arms of unions, which mean nothing to a client.
            path = ".".join(str(part) for part in fault["loc"] if part not in ("str", "list[str]", "list[TextPart]"))
            raise RequestError(f"{path or 'the body'}: {fault['msg']}", field) from error
        body.check()
        return body

    def check(self) -> None:
        for name, value in (self.model_extra or {}).items():
            if value is not None and value not in _UNSUPPORTED.get(name, (value,)):
                raise RequestError(f"{name} is not supported", name)
        if self.stream_options and not self.stream:
            raise RequestError("stream_options is only allowed when stream is true", "stream_options")
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of is not supported, unless it equals n", "best_of")

    def sampling_fields(self) -> dict[str, Any]:
        fields = self.model_dump(include=set(SamplingFields.model_fields), exclude_none=True)
        return fields | ({"prediction": self.prediction.text} if self.prediction else {})


class CompletionBody(GenerationBody):
    prompt: Any  # four shapes; `prompts` tells them apart without a union's four passes over a long list
    max_tokens: Annotated[int, Field(ge=0)] | None = None
    logprobs: NumLogprobs | None = None
    echo: bool | None = None
    add_special_tokens: bool = True

    def prompts(self) -> list[str | list[int]]:
        prompt = self.prompt
        is_batch = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts: list[str | list[int]] = prompt if is_batch else [prompt]
        if not all(isinstance(one, str | list) for one in prompts):
            raise RequestError("prompt must be a string, a list of token ids, or a list of either", "prompt")
        return prompts


class Message(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Any = None


class ChatBody(GenerationBody):
    messages: Annotated[list[Message], Field(fail_fast=True)]
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    logprobs: bool | None = None
    top_logprobs: NumLogprobs | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None

    def check(self) -> None:
        super().check()
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if self.tool_choice != "none" and (self.tools or self.tool_choice not in (None, "auto")):
            raise RequestError('tool calls are not supported; tools are accepted only with tool_choice "none"', "tools")
        if (self.model_extra or {}).get("echo"):
            raise RequestError("echo is not supported in a chat", "echo")
