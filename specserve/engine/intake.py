"""Turns what a caller sent into a request that the engine can run to its end, or says why it cannot."""

import random
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from numbers import Integral
from typing import Any

from specserve.chat.messages import for_template
from specserve.chat.tool_formats import tool_format
from specserve.engine.messages import EngineInfo, Request
from specserve.errors import ContextError, RequestError
from specserve.grammar.compiler import Compiler
from specserve.grammar.trial import Trials
from specserve.grammar.writer import GrammarWriter
from specserve.models.tokenizer import Tokenizer
from specserve.sampling_params import SamplingParams

_PIECE_CHARACTERS = 1 << 17


class Intake:
    def __init__(
        self, info: EngineInfo, tokenizer: Tokenizer, seed: int | None = None, tool_parser: str | None = None
    ) -> None:
        self.info, self.tokenizer = info, tokenizer
        self.tool_format = tool_format(tool_parser, tokenizer.template_text)
        self._seeds = random.Random(seed)
        self._compiler = Compiler(partial(tokenizer.vocabulary, info.eos_tokens))
        self.trials = Trials(self._compiler)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any] | None = None,
        may_call: bool = True,
        **options: Any,
    ) -> str:
        """The template writes every special token itself, so encode the result without adding any."""
        template, tools = options.get("chat_template") or self.tokenizer.template_text, options.get("tools") or ()
        flat = for_template(messages, tools if may_call else (), template, self.tool_format)
        return self.tokenizer.render_chat(flat, variables or {}, **options)

    def marker_tokens(self, markers: Iterable[str]) -> dict[str, int]:
        return {marker: token for marker in markers if (token := self.tokenizer.token_of(marker)) is not None}

    def grammar_writer(self, markers: Iterable[str] = (), param: str = "structured_outputs") -> GrammarWriter:
        if not self.info.eos_tokens:
            raise RequestError("this model has no end token, so it cannot follow a grammar", param)
        tokens = self.marker_tokens(markers).items()
        return GrammarWriter(
            {text: token for text, token in tokens if self._compiler.tokenizer.is_special_token(token)}
        )

    def encode(self, text: str, add_special_tokens: bool, param: str = "prompt") -> list[int]:
        context, what = self.info.limits.max_model_len, "the prediction" if param == "prediction" else "the prompt"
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
        counts = accumulate(len(self.tokenizer.encode(piece, False)) for piece in pieces)
        return next((count for count in counts if count > limit), None)

    def request(
        self, prompt: Sequence[int], params: SamplingParams, param: str = "prompt", scope: bytes = b""
    ) -> Request:
        params = replace(params)  # a copy, checked anew: the caller may have set fields since making it
        context = self.info.limits.max_model_len
        if len(prompt) == 0:
            raise RequestError("the prompt is empty", param)
        wanted = max(1, params.min_tokens) if params.max_tokens is None else params.max_tokens
        if len(prompt) + wanted > context:
            demand = (
                f"the request needs {len(prompt) + wanted} ({len(prompt)} in the prompt and {wanted} for the reply)"
            )
            raise ContextError(demand, context, param)
        self.check_tokens(prompt, param)
        self.check_tokens(params.stop_token_ids or (), "stop_token_ids")
        self.check_tokens(params.logit_bias or (), "logit_bias")
        self.check_tokens(params.allowed_token_ids or (), "allowed_token_ids")
        if params.max_tokens is None:
            params.max_tokens = context - len(prompt)
        if params.seed in (None, -1):
            params.seed = self._seeds.getrandbits(64)
        tokens = [int(token) for token in prompt]
        return Request(
            uuid.uuid4().hex,
            tokens,
            params,
            prediction=self._prediction(params.prediction),
            scope=scope,
            grammar=self._grammar(params),
            bad_words=self._bad_words(params.bad_words or ()),
        )

    def _grammar(self, params: SamplingParams) -> str | None:
        if params.structured_outputs is None:
            return None
        writer = self.grammar_writer()
        self.trials.check(grammar := writer.finish(writer.structure(params.structured_outputs)), "structured_outputs")
        return grammar

    def _bad_words(self, words: Iterable[str]) -> list[list[int]]:
        spellings = (self.encode(space + word.lstrip(), False, "bad_words") for word in words for space in ("", " "))
        return [tokens for tokens in spellings if tokens and max(tokens) < self.info.num_tokens]

    def _prediction(self, text: str | None) -> list[int] | None:
        if not text:
            return None
        tokens, context = self.encode(text, False, "prediction"), self.info.limits.max_model_len
        if len(tokens) > context:
            raise ContextError(f"the prediction has {len(tokens)} tokens", context, "prediction")
        return [token for token in tokens if token < self.info.num_tokens]

    def check_tokens(self, tokens: Iterable[object], param: str) -> None:
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < self.info.num_tokens:
                limit = self.info.num_tokens - 1
                raise RequestError(f"{param} has the token id {token!r}; this model's go from 0 to {limit}", param)
