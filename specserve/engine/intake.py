"""Turns what a caller sent into a request that the engine can run to its end, or says why it cannot."""

import contextlib
import json
import random
import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from numbers import Integral
from typing import Any

from specserve.engine.messages import EngineInfo, Request
from specserve.errors import ContextError, RequestError
from specserve.models.tokenizer import Tokenizer
from specserve.sampling_params import SamplingParams

_PIECE_CHARACTERS = 1 << 17


def _flatten(message: Mapping[str, Any]) -> dict[str, Any]:
    """Templates expect the content as one string, however the API allows it to be sent."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError("each message must be an object with a role", "messages")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""
    if isinstance(content, list):
        for part in content:
            kind = part.get("type") if isinstance(part, Mapping) else None
            if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
                raise RequestError(f"only text content is supported, got a part of type {kind!r}", "messages")
        content = "\n".join(part[part["type"]] for part in content)
    if not isinstance(content, str):
        raise RequestError("a message's content must be a string or a list of text parts", "messages")
    flat = {key: value for key, value in message.items() if value is not None}
    if calls := flat.pop("tool_calls", None):  # templates take even an empty list for a call
        flat["tool_calls"] = _parse_tool_calls(calls)
    # Open models were trained on the older name of this role.
    return {**flat, "role": "system" if message["role"] == "developer" else message["role"], "content": content}


def _parse_tool_calls(calls: Any) -> list[dict[str, Any]]:
    """The API carries a call's arguments as JSON text; templates expect the object."""
    try:
        parsed = [{**call, "function": {**call["function"]}} for call in calls]
    except (TypeError, KeyError) as error:
        raise RequestError("tool_calls must be a list of objects, each with a function", "messages") from error
    for call in parsed:
        if isinstance(arguments := call["function"].get("arguments"), str):
            with contextlib.suppress(ValueError, RecursionError):  # a call that was cut off stays text
                call["function"]["arguments"] = json.loads(arguments or "{}")
    return parsed


class Intake:
    def __init__(self, info: EngineInfo, tokenizer: Tokenizer, seed: int | None = None) -> None:
        self.info, self.tokenizer = info, tokenizer
        self._seeds = random.Random(seed)

    def render_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None, **options: Any
    ) -> str:
        """The template writes every special token itself, so encode the result without adding any."""
        if not messages:
            raise RequestError("messages must not be empty", "messages")
        return self.tokenizer.render_chat([_flatten(message) for message in messages], variables or {}, **options)

    def encode(self, text: str, add_special_tokens: bool, param: str = "prompt") -> list[int]:
        context, what = self.info.limits.max_model_len, "the prediction" if param == "prediction" else "the prompt"
        if not text:
            raise RequestError(f"{what} is empty", param)
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"{what} is not valid Unicode: {error}", param) from error
        if len(text) > _PIECE_CHARACTERS:
            # Tokenizing takes hundreds of bytes a token, so a hopeless text is found out piece by piece.
            pieces = (text[start : start + _PIECE_CHARACTERS] for start in range(0, len(text), _PIECE_CHARACTERS))
            for count in accumulate(len(self.tokenizer.encode(piece, False)) for piece in pieces):
                if count > 2 * context:  # cutting adds a few tokens; a nearer miss is counted exactly
                    raise ContextError(f"{what} has about {count} tokens or more", context, param)
        return self.tokenizer.encode(text, add_special_tokens)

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
        self._check_tokens(prompt, param)
        self._check_tokens(params.stop_token_ids or (), "stop_token_ids")
        self._check_tokens(params.logit_bias or (), "logit_bias")
        if params.max_tokens is None:
            params.max_tokens = context - len(prompt)
        if params.seed in (None, -1):
            params.seed = self._seeds.getrandbits(64)
        tokens = [int(token) for token in prompt]
        return Request(uuid.uuid4().hex, tokens, params, prediction=self._prediction(params.prediction), scope=scope)

    def _prediction(self, text: str | None) -> list[int] | None:
        if not text:
            return None
        tokens, context = self.encode(text, False, "prediction"), self.info.limits.max_model_len
        if len(tokens) > context:
            raise ContextError(f"the prediction has {len(tokens)} tokens", context, "prediction")
        return [token for token in tokens if token < self.info.num_tokens]

    def _check_tokens(self, tokens: Iterable[object], param: str) -> None:
        for token in tokens:
            if isinstance(token, bool) or not isinstance(token, Integral) or not 0 <= int(token) < self.info.num_tokens:
                limit = self.info.num_tokens - 1
                raise RequestError(f"{param} has the token id {token!r}; this model's go from 0 to {limit}", param)
