"""Turns what a caller sent into a request that the engine can run to its end, or says why it cannot."""

import random
import reprlib
import uuid
from array import array
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

from specserve.chat.probing import profile_of
from specserve.chat.reasoning import REASONING_PARSERS, Reasoning
from specserve.chat.rendering import render_conversation
from specserve.chat.tool_formats import tool_format
from specserve.engine.messages import EngineInfo, Request
from specserve.errors import ContextError, RequestError
from specserve.grammar.thinking_budget import ThinkingBudget
from specserve.grammar.token_filter import TokenFilter
from specserve.grammar.trial import Trials
from specserve.grammar.writer import GrammarWriter
from specserve.process.abandonment import stop_if_abandoned, stopping_at_calls_of
from specserve.sampling_params import SamplingParams
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_kernels.sampling import NO_BIAS, LogitBias

_PIECE_CHARACTERS = 1 << 17
_PROMPT_END_TOKENS = 32  # enough to show whether the prompt opens the reasoning
_TOKENS_AT_ONCE = 1 << 16  # a call into C holds the GIL, and so every stream, until it returns


class InputProcessor:
    def __init__(
        self,
        info: EngineInfo,
        tokenizer: Tokenizer,
        seed: int | None = None,
        tool_parser: str | None = None,
        fixes_date: bool = False,
    ) -> None:
        self.info, self.tokenizer = info, tokenizer
        self.profile = profile_of(tokenizer.template_for(has_tools=True))
        self.tool_format = tool_format(tool_parser, self.profile.tool_format)
        self._fixes_date = fixes_date
        self._seeds = random.Random(seed)
        self.trials = Trials(partial(tokenizer.vocabulary, info.eos_tokens))

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        may_call: bool = True,
        **options: Any,
    ) -> str:
        """The template writes every special token itself, so encode the result without adding any."""
        own = options.get("chat_template")
        style = (own and profile_of(own).tool_format) or self.tool_format
        options |= {"may_call": may_call, "fixes_date": self._fixes_date}
        # Some templates read as many fields as the square of the messages.
        with stopping_at_calls_of("jinja2.sandbox"):
            return render_conversation(self.tokenizer, messages, variables or {}, style, **options)

    def marker_tokens(self, markers: Iterable[str]) -> dict[str, int]:
        return {marker: token for marker in markers if (token := self.tokenizer.token_of(marker)) is not None}

    def grammar_writer(self, markers: Iterable[str] = (), param: str = "structured_outputs") -> GrammarWriter:
        if not self.info.eos_tokens:
            raise RequestError("this model has no end token, so it cannot follow a grammar", param)
        tokens = self.marker_tokens(markers).items()
        return GrammarWriter({text: token for text, token in tokens if token in self.tokenizer.control_tokens})

    def encode(self, text: str, add_special_tokens: bool, param: str = "prompt") -> list[int]:
        context, what = self.info.limits.max_model_len, "the prediction" if param == "prediction" else "the prompt"
        stop_if_abandoned()
        if not text:
            raise RequestError(f"{what} is empty", param)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{what} is not valid Unicode: {error}", param) from error
        if count := self.counts_more_than(text, 2 * context):  # cutting adds tokens; a nearer miss is counted exactly
            raise ContextError(f"{what} has about {count} tokens or more", context, param)
        return self.tokenizer.encode(text, add_special_tokens)

    def counts_more_than(self, text: str, limit: int) -> int | None:
        """Tokenizing takes hundreds of bytes a token, so a hopeless text is found out piece by piece."""
        if len(text) <= _PIECE_CHARACTERS:
            return None
        pieces = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
        count = 0
        for piece in pieces:
            stop_if_abandoned()
            count += len(self.tokenizer.encode(piece, False))
            if count > limit:
                return count
        return None

    def request(
        self, prompt: Sequence[int], params: SamplingParams, param: str = "prompt", scope: bytes = b""
    ) -> Request:
        return self.with_prompt(self.template(params, scope), prompt, params.max_tokens, param)

    def template(self, params: SamplingParams, scope: bytes = b"") -> Request:
        """All of a request but its prompt. A call with many prompts checks and prepares this once."""
        params = replace(params)  # a copy, checked anew: the caller may have set fields since making it
        self.check_tokens(params.stop_token_ids or (), "stop_token_ids")
        self.check_tokens(params.logit_bias or (), "logit_bias")
        self.check_tokens(params.allowed_token_ids or (), "allowed_token_ids")
        return Request(
            "",
            (),
            replace(
                params,
                logit_bias=None,
                allowed_token_ids=None,
                bad_words=None,
                prediction=None,
                structured_outputs=None,
            ),
            prediction=self._prediction(params.prediction),
            scope=scope,
            grammar=self._grammar(params),
            bias=LogitBias(params.logit_bias) if params.logit_bias else NO_BIAS,
            token_filter=self._token_filter(params),
        )

    def with_prompt(self, template: Request, prompt: Sequence[int], max_tokens: int | None, param: str) -> Request:
        params, context = copy(template.params), self.info.limits.max_model_len
        if len(prompt) == 0:
            raise RequestError("the prompt is empty", param)
        wanted = max(1, params.min_tokens) if max_tokens is None else max_tokens
        if len(prompt) + wanted > context:
            demand = (
                f"the request needs {len(prompt) + wanted} ({len(prompt)} in the prompt and {wanted} for the reply)"
            )
            raise ContextError(demand, context, param)
        self.check_tokens(prompt, param)
        params.max_tokens = context - len(prompt) if max_tokens is None else max_tokens
        if params.seed in (None, -1):
            params.seed = self._seeds.getrandbits(64)
        request = replace(template, id=uuid.uuid4().hex, prompt=array("i", iter(prompt)), params=params)
        return request if params.thinking_token_budget is None else self.with_thinking_budget(request)

    def with_thinking_budget(self, request: Request, parsed: Reasoning | None = None) -> Request:
        """`parsed` is the reasoning that the reply's parser and grammar expect. Without it, the model's own counts."""
        num_tokens, max_tokens = request.params.thinking_token_budget, request.params.max_tokens
        if num_tokens is None or not 0 <= num_tokens < (max_tokens or 0):  # it cannot be reached, so it costs nothing
            return request
        reasoning = parsed
        if reasoning is None and (own := self._own_reasoning()):
            reasoning = own.after(self.tokenizer.decode(list(request.prompt[-_PROMPT_END_TOKENS:])))
        if reasoning is None:
            return request
        token = self.tokenizer.token_of(reasoning.closer)
        budget = ThinkingBudget(
            num_tokens,
            reasoning.opener.encode(),
            reasoning.closer.encode(),
            tuple(self.tokenizer.encode(reasoning.closer, False) if token is None else [token]),
            reasoning.is_open,
            reopener=(reasoning.next_message + reasoning.opener).encode() if reasoning.next_message else b"",
            precedes_grammar=parsed is not None,
        )
        return replace(request, thinking_budget=budget)

    def _own_reasoning(self) -> Reasoning | None:
        has_tokens = (one for one in REASONING_PARSERS.values() if self.tokenizer.token_of(one.opener))
        return self.profile.reasoning or next(has_tokens, None)

    def _grammar(self, params: SamplingParams) -> str | None:
        if params.structured_outputs is None:
            return None
        writer = self.grammar_writer()
        return self.trials.choose([writer.finish(writer.structure(params.structured_outputs))], "structured_outputs")

    def _token_filter(self, params: SamplingParams) -> TokenFilter | None:
        if not (params.allowed_token_ids or params.bad_words):
            return None
        words = params.bad_words or ()
        spellings = (self.encode(space + word.lstrip(), False, "bad_words") for word in words for space in ("", " "))
        bad_words = (tokens for tokens in spellings if tokens and max(tokens) < self.info.num_tokens)
        return TokenFilter(self.info.num_tokens, params.allowed_token_ids, bad_words)

    def _prediction(self, text: str | None) -> Sequence[int] | None:
        if not text:
            return None
        tokens, context = self.encode(text, False, "prediction"), self.info.limits.max_model_len
        if len(tokens) > context:
            raise ContextError(f"the prediction has {len(tokens)} tokens", context, "prediction")
        return array("i", [token for token in tokens if token < self.info.num_tokens])

    def check_tokens(self, tokens: Iterable[Any], param: str) -> None:
        remaining, highest = iter(tokens), self.info.num_tokens - 1
        while some := list(islice(remaining, _TOKENS_AT_ONCE)):
            stop_if_abandoned()
            if set(map(type, some)) == {int} and min(some) >= 0 and max(some) <= highest:
                continue  # twenty times as fast as the loop below
            for token in some:
                if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) <= highest:
                    shown = reprlib.repr(token)
                    raise RequestError(f"{param} has the token id {shown}; this model's go from 0 to {highest}", param)
