"""A checked API call: the engine requests that it makes, and how their updates read as OpenAI objects."""

import hashlib
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from specserve.chat.reply_form import ReplyForm
from specserve.engine.messages import Request, Update, join_updates
from specserve.errors import RequestError
from specserve.sampling_params import SamplingParams
from specserve.server.api.events import EventTemplate
from specserve.server.api.recording import Recording
from specserve.server.api.schemas import GenerationBody
from specserve.server.http.errors import ApiError
from specserve.server.http.json_body import MAX_PROMPT_TOKENS
from specserve.server.recording.recorder import Slot
from specserve.server.settings import ServerConfig
from specserve_kernels.sampling import TokenScore

if TYPE_CHECKING:
    from specserve.engine.input_processor import InputProcessor

MAX_PROMPT_LOGPROBS = 1 << 20
_TOKENS_WORTH_A_THREAD = 64

Json = dict[str, Any]


def finite(logprob: float) -> float:
    """JSON has no infinity and no NaN; OpenAI writes -9999 for a token that is out of the question."""
    return logprob if logprob > -9999 else -9999.0


@dataclass(frozen=True)
class Context:
    """What a call depends on beside its body."""

    input_processor: "InputProcessor"
    model_name: str
    config: ServerConfig = field(default_factory=ServerConfig)
    scope: str = ""
    priority: int = 0
    traffic_slot: Slot | None = None  # if the call has been drawn for --record-traffic
    lora: str | None = None


class Call(ABC):
    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str
    STREAM_END = b"data: [DONE]\n\n"
    KEEP_ALIVE = b""  # an event to repeat during a long prefill, if the API has one

    def __init__(self, body: GenerationBody, context: Context, form: ReplyForm | None = None) -> None:
        input_processor, options = context.input_processor, body.stream_options
        self._scope = hashlib.sha256(json.dumps([context.scope, body.cache_salt]).encode()).digest()
        structure, param = body.structure()
        self._form = form = replace(form or ReplyForm(), structure=structure)
        self._grammar_param = param = "tools" if form.must_call else param
        self._grammars = form.grammars(partial(input_processor.grammar_writer, form.markers, param), param)
        self._grammar = input_processor.trials.chosen(self._grammars) if self._grammars else None
        self._priority, self._caller = context.priority, hashlib.sha256(context.scope.encode()).hexdigest()
        self._lora, self.stream = context.lora, bool(body.stream)
        self.requests: list[Request] = []
        self.recording: Recording | None = None
        self._input_processor, self._tokenizer = input_processor, input_processor.tokenizer
        self._fields = body.sampling_fields()
        self._lists_prompt_logprobs = body.prompt_logprobs is not None
        self._lists_token_ids = self._repeats_prompt = bool(body.return_token_ids)
        self._streams_usage = bool(options and options.include_usage)
        self._always_streams_usage = bool(options and options.include_usage and options.continuous_usage_stats)
        # Whether the chunks between a choice's first and its last can differ in their text alone.
        self._fits_templates = not (self._lists_token_ids or self._always_streams_usage)
        self._templates: dict[tuple[int, str], EventTemplate] = {}  # by the choice's index and the kind of text
        self._header: Json = {
            "id": f"{self.ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": context.model_name,
        }
        self._numbers: dict[str, int] = {}
        self._begun: dict[tuple[str, int], int] = {}  # the index in the reply of each choice that has had an update
        self._prompt_tokens = self._generated = self._cached = self._predicted = self._mispredicted = 0
        self._usage_prompt_tokens = 0  # each prompt once, whatever n is

    @property
    def parses_reasoning(self) -> bool:
        return self._form.reasoning is not None

    @property
    def may_write_prose(self) -> bool:
        return not (self._form.must_call or self._form.structure)

    @property
    def has_untried_grammar(self) -> bool:
        return bool(self._grammars) and self._grammar is None

    def try_grammar(self) -> None:
        """Before the call runs. It may take seconds."""
        if self.has_untried_grammar:
            self._grammar = self._input_processor.trials.choose(self._grammars, self._grammar_param)
            self.requests = [replace(request, grammar=self._grammar) for request in self.requests]

    def running(self) -> AbstractContextManager[None]:
        """Entered for as long as the call waits or runs."""
        return nullcontext()

    def answered_by(self, fingerprint: str | None) -> None:
        if fingerprint and fingerprint != self._header.get("system_fingerprint"):
            self._header["system_fingerprint"] = fingerprint
            self._templates.clear()

    def whole(self, updates: list[Update]) -> Json:
        """The reply that is not streamed: the same updates, joined. Like a chunk, it is for `json_pieces`."""
        choices = (self._whole(update) for reply in join_updates(self.requests, updates) for update in reply)
        return {**self._header, "object": self.OBJECT, "choices": choices, "usage": self._usage}

    def is_quick_to_write(self, update: Update) -> bool:
        """Whether the event loop may make this update's chunks itself."""
        is_first = (update.request_id, update.index) not in self._begun
        repeats_prompt = self._repeats_prompt or update.prompt_scores is not None
        return len(update.tokens) <= _TOKENS_WORTH_A_THREAD and not (is_first and repeats_prompt)

    def chunks(self, update: Update) -> Iterator[Json]:
        index, is_first = self._take(update)
        additions = self._additions(update, is_first)
        for choice in self._chunk_choices(update, is_first, bool(additions)):
            yield self._choice_chunk(index, choice | additions)
            additions = {}

    def events_from_templates(self, update: Update) -> bytes | None:
        """The fast path for an update that only adds text: the bytes that `chunks` would be written as.

        For any other update it returns None and changes nothing.
        """
        index, num_tokens = self._begun.get((update.request_id, update.index)), len(update.tokens)
        if index is None or not self._fits_templates or update.finish_reason or update.scores:
            return None
        if num_tokens > _TOKENS_WORTH_A_THREAD:
            return None
        self._generated += num_tokens
        if self.recording:
            self.recording.note(update)
        return self._text_events(update, index)

    def last_chunks(self) -> Iterator[Json]:
        if self._streams_usage:
            yield self._chunk([]) | {"usage": self._usage()}

    def failure_chunks(self, error: ApiError) -> Iterator[Json]:
        """The events that end a stream which cannot go on."""
        yield error.body()

    @abstractmethod
    def _whole_choice(self, update: Update) -> Json: ...

    @abstractmethod
    def _chunk_choices(self, update: Update, is_first: bool, even_if_empty: bool) -> Iterator[Json]: ...

    @abstractmethod
    def _text_events(self, update: Update, index: int) -> bytes: ...

    @abstractmethod
    def _template_choice(self, kind: str) -> Json:
        """A chunk's choice that holds `TEXT_SLOT` as that kind of text."""

    def _text_event(self, index: int, kind: str, text: str) -> bytes:
        template = self._templates.get((index, kind))
        if template is None:
            template = EventTemplate(self._choice_chunk(index, self._template_choice(kind)))
            self._templates[index, kind] = template
        return template.fill(text)

    def _chunks_of_all(self, updates: list[Update]) -> Iterator[Json]:
        """For an API with one choice, whose whole reply is what its stream ends with."""
        ((whole,),) = join_updates(self.requests, updates)
        return self.chunks(whole)

    def _whole(self, update: Update) -> Json:
        index, _ = self._take(update)
        return {"index": index, **self._whole_choice(update), **self._additions(update, True)}

    def _add_requests(
        self,
        prompts: Iterable[list[int]],
        param: str,
        max_tokens: int | None,
        usual_max_tokens: int | None,
        **fields: Any,
    ) -> None:
        """The request's fields beat the server's and the model's defaults."""
        info = self._input_processor.info
        settings: Json = {"max_tokens": usual_max_tokens, **info.sampling_defaults, **fields, **self._fields}
        default_max_tokens = settings.pop("max_tokens")
        params = SamplingParams(max_tokens=max_tokens, **settings)
        template = replace(
            self._input_processor.template(params, self._scope),
            priority=self._priority,
            caller=self._caller,
            lora=self._lora,
            grammar=self._grammar,
            shown_tokens=frozenset(self._input_processor.marker_tokens(self._form.markers).values()),
        )
        for prompt in prompts:
            most = max_tokens
            if max_tokens is None and default_max_tokens is not None:  # a default gives way to what was asked for
                most = max(1, params.min_tokens, min(default_max_tokens, info.limits.max_model_len - len(prompt)))
            request = self._input_processor.with_prompt(template, prompt, most, param)
            self._count_against_limits(request, param)
            self._numbers[request.id] = len(self.requests)
            self.requests.append(request)
            self._usage_prompt_tokens += len(prompt)

    def _count_against_limits(self, request: Request, param: str) -> None:
        """Each choice holds its prompt, and repeats its logprobs, so a small body can ask for gigabytes."""
        tokens = request.params.n * (len(request.prompt) + len(request.prediction or ()))
        self._prompt_tokens += tokens
        if self._prompt_tokens > MAX_PROMPT_TOKENS:
            raise RequestError(f"prompt tokens times n may be at most {MAX_PROMPT_TOKENS}; split the request", param)
        num_top = request.params.prompt_logprobs
        if num_top is not None and self._prompt_tokens * (num_top + 1) > MAX_PROMPT_LOGPROBS:
            raise RequestError(
                f"a reply may hold at most {MAX_PROMPT_LOGPROBS} prompt logprobs; split the request", param
            )

    def _take(self, update: Update) -> tuple[int, bool]:
        """Counts an update. Returns its choice's index in the reply, and whether it is that choice's first."""
        index = self._numbers[update.request_id] * self.requests[0].params.n + update.index
        is_first = (update.request_id, update.index) not in self._begun
        self._begun[update.request_id, update.index] = index
        self._generated += len(update.tokens)
        self._cached += update.num_cached if update.index == 0 else 0
        self._predicted += update.accepted_prediction_tokens
        self._mispredicted += update.rejected_prediction_tokens
        if self.recording:
            self.recording.note(update)
        return index, is_first

    def _chunk(self, choices: list[Json]) -> Json:
        return {**self._header, "object": self.CHUNK_OBJECT, "choices": choices}

    def _choice_chunk(self, index: int, choice: Json) -> Json:
        chunk = self._chunk([{"index": index, **choice}])
        if self._streams_usage:
            chunk["usage"] = self._usage() if self._always_streams_usage else None
        return chunk

    def _usage(self) -> Json:
        prompt, details = self._usage_prompt_tokens, self._token_details()
        return {
            "prompt_tokens": prompt,
            "completion_tokens": self._generated,
            "total_tokens": prompt + self._generated,
            "prompt_tokens_details": {"cached_tokens": self._cached},
        } | ({"completion_tokens_details": details} if details else {})

    def _token_details(self) -> Json:
        counts = {"accepted_prediction_tokens": self._predicted, "rejected_prediction_tokens": self._mispredicted}
        return counts if "prediction" in self._fields else {}

    def _additions(self, update: Update, is_first: bool) -> Json:
        """vLLM's extra fields of a choice, where they were asked for."""
        additions: Json = {}
        if self._lists_token_ids:
            additions["token_ids"] = iter(update.tokens)
            if is_first:
                additions["prompt_token_ids"] = self.requests[self._numbers[update.request_id]].prompt
        if self._lists_prompt_logprobs and update.prompt_scores is not None:
            additions["prompt_logprobs"] = (score and self._by_token_id(score) for score in update.prompt_scores)
        return additions

    def _by_token_id(self, score: TokenScore) -> Json:
        return {
            str(token): {"logprob": finite(logprob), "rank": rank, "decoded_token": self._tokenizer.token_text(token)}
            for token, logprob, rank in score.ranked()
        }

    def _ending(self, update: Update) -> Json:
        return {"finish_reason": update.finish_reason, "stop_reason": update.stop_reason}
