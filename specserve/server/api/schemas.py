"""What the bodies share, and that of a completion: OpenAI's fields, and vLLM's additions."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from specserve.errors import RequestError
from specserve.grammar.json_schema import has_constraint
from specserve.sampling_params import MAX_LOGPROBS
from specserve.server.api.other_fields import REFUSED_IN_GENERATION, Refusals, refuse
from specserve.server.http.json_body import parse_body
from specserve.server.http.keys import PRIORITY_RANGE
from specserve.structured_outputs import StructuredOutputsParams

T = TypeVar("T")
# Every list and map of a body is one of these. Otherwise pydantic describes each bad entry, which takes seconds.
ListOf = Annotated[list[T], Field(fail_fast=True)]
MapOf = Annotated[dict[str, T], Field(fail_fast=True)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")

    def wanted_schema(self) -> object:
        """Beside OpenAI's place for it, those that clients of other servers use. None asks for any object."""
        wrapper = self.json_schema or {}
        is_bare = "schema" not in wrapper and wrapper.keys() - {"name", "description", "strict"}
        given = [one for one in (wrapper if is_bare else wrapper.get("schema"), self.definition) if one is not None]
        if len(given) > 1:
            raise RequestError("response_format has two schemas", "response_format")
        if self.type == "json_schema" and self.json_schema is None and not given:
            raise RequestError("response_format needs a json_schema", "response_format")
        if is_bare and not has_constraint(wrapper):
            raise RequestError("response_format.json_schema needs its schema under the name schema", "response_format")
        return given[0] if given else None


class StructuredOutputs(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")

    definition: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: ListOf[str] | None = None
    grammar: str | None = None
    # vLLM's options. A value that asks for something has been refused, but for the first, which always holds here.
    disable_any_whitespace: bool | None = Field(None, exclude=True)
    disable_additional_properties: bool | None = Field(None, exclude=True)
    structural_tag: None = Field(None, exclude=True)
    whitespace_pattern: None = Field(None, exclude=True)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class Prediction(BaseModel):
    type: Literal["content"]
    content: str | ListOf[TextPart]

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
    logit_bias: MapOf[float] | None = None
    min_tokens: int | None = None
    stop: str | ListOf[str] | None = None
    stop_token_ids: ListOf[int] | None = None
    ignore_eos: bool | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    max_spec_tokens: int | None = None
    allowed_token_ids: ListOf[int] | None = None
    bad_words: ListOf[str] | None = None
    thinking_token_budget: int | None = None


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")
    REFUSED: ClassVar[Refusals] = {}

    model: str | None = None
    user: str | None = None
    priority: Annotated[int, Field(ge=PRIORITY_RANGE[0], le=PRIORITY_RANGE[1])] | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        return cls.of(parse_body(content))

    @classmethod
    def of(cls, fields: object) -> Self:
        refuse(fields, cls.REFUSED)
        try:
            body = cls.model_validate(fields)
        except ValidationError as error:
            # Of a union's arms, the one that got furthest. Their names in a location mean nothing to a client.
            faults = error.errors(include_input=False)
            fault = max(
                (one for one in faults if one["loc"][:1] == faults[0]["loc"][:1]), key=lambda one: len(one["loc"])
            )
            path = [str(part)[:64] for part in fault["loc"] if not re.fullmatch(r"str|[A-Z]\w+|.*\[.*", str(part))]
            raise RequestError(f"{'.'.join(path) or 'the body'}: {fault['msg']}", path[0] if path else None) from error
        body.check()
        return body

    @property
    def may_be_recorded(self) -> bool:
        """`store: false` is how a client of OpenAI's keeps a request out of evals and distillation."""
        return (self.model_extra or {}).get("store") in (None, True)

    def check(self) -> None:
        """What types alone cannot."""


class Invocation(Body):
    """That of a chat if it has messages, else that of a completion."""


class GenerationBody(SamplingFields, Body):
    REFUSED = REFUSED_IN_GENERATION

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    best_of: int | None = None
    return_token_ids: bool | None = None
    prediction: Prediction | None = None
    cache_salt: str | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # Older names, of vLLM's.
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: ListOf[str] | None = None
    guided_grammar: str | None = None

    def structure(self) -> tuple[StructuredOutputsParams | None, str]:
        """The form that the reply must have, and the field that asks for it."""
        asked: dict[str, dict[str, Any]] = {
            f"guided_{kind}": {kind: value}
            for kind in ("json", "regex", "choice", "grammar")
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.structured_outputs:
            asked["structured_outputs"] = self.structured_outputs.model_dump(by_alias=True)
        if (form := self.response_format) and form.type != "text":
            schema = form.wanted_schema()
            asked["response_format"] = {"json_object": True} if schema is None else {"json": schema}
        if len(asked) > 1:
            raise RequestError(f"only one of {' and '.join(asked)} may be given", min(asked))
        for param, fields in asked.items():
            try:
                return StructuredOutputsParams(**fields), param
            except RequestError as error:
                raise RequestError(str(error).replace("structured_outputs", param), param) from error
        return None, "tools"

    def check(self) -> None:
        if self.stream_options and not self.stream:
            raise RequestError("stream_options is only allowed when stream is true", "stream_options")
        if self.best_of not in (None, self.n or 1):
            raise RequestError("best_of is not supported, unless it equals n", "best_of")

    def sampling_fields(self) -> dict[str, Any]:
        fields = {name: value for name in SamplingFields.model_fields if (value := getattr(self, name)) is not None}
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
