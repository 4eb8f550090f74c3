"""Requests at the API's limits, and some past them, for a model with 49,152 tokens and a context of 131,072."""

import random
import string
from collections.abc import Callable
from typing import Any

_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_VOCAB, _LONG = 49152, 130_000
_HI = [{"role": "user", "content": "Hi"}]

Body = dict[str, Any]


def _words(count: int, length: int) -> list[str]:
    rng = random.Random(0)
    return ["".join(rng.choices(string.ascii_lowercase, k=length)) for _ in range(count)]


def _prompts(count: int, length: int) -> list[list[int]]:
    """Of one digit a token, so that the most fit a body, and with no common prefix."""
    rng = random.Random(0)
    return [rng.choices(range(3, 10), k=length) for _ in range(count)]


def _many_choices(**fields: Any) -> tuple[str, Body]:
    return _COMPLETIONS, {"prompt": "Hi", "n": 128, "max_tokens": 50, **fields}


def _properties(count: int) -> Body:
    return {"type": "object", "properties": {name: {"type": "string"} for name in _words(count, 12)}}


def _tools() -> list[Body]:
    return [{"type": "function", "function": {"name": name, "parameters": _properties(8)}} for name in _words(512, 12)]


HEAVY_REQUESTS: dict[str, Callable[[], tuple[str, Body]]] = {
    "allowed-token-ids": lambda: _many_choices(allowed_token_ids=[token % _VOCAB for token in range(300_000)]),
    "bad-words": lambda: _many_choices(bad_words=_words(1024, 256)),
    "stops": lambda: _many_choices(stop=_words(32, 256), stop_token_ids=list(range(1024)), min_tokens=50),
    "logit-bias": lambda: (
        _COMPLETIONS,
        {"prompt": _prompts(2048, 4), "logit_bias": dict.fromkeys(range(_VOCAB), 1), "top_p": 0.99},
    ),
    "messages": lambda: (_CHAT, {"messages": [{"role": "user", "content": "a"}] * 16384, "max_tokens": 1}),
    "batch": lambda: (_COMPLETIONS, {"prompt": _prompts(2048, 2000), "max_tokens": 1}),
    "long-prompts": lambda: (_COMPLETIONS, {"prompt": _prompts(32, _LONG), "max_tokens": 1}),
    "long-prompt-choices": lambda: (_COMPLETIONS, {"prompt": _prompts(1, 32_000), "n": 128, "repetition_penalty": 2}),
    "prediction": lambda: _many_choices(n=32, prediction={"type": "content", "content": " the" * _LONG}),
    "prompt-logprobs": lambda: (
        _COMPLETIONS,
        {"prompt": _prompts(1, 390), "n": 128, "echo": True, "logprobs": 20, "prompt_logprobs": 20, "max_tokens": 1},
    ),
    "logprobs": lambda: (_CHAT, {"messages": _HI, "n": 128, "max_tokens": 200, "logprobs": True, "top_logprobs": 20}),
    "responses": lambda: (
        "/v1/responses",
        {"input": "Hi", "max_output_tokens": 4000, "top_logprobs": 20, "ignore_eos": True, "stream": True},
    ),
    "schema": lambda: _many_choices(guided_json=_properties(500)),
    "choice": lambda: _many_choices(guided_choice=_words(2000, 100)),
    "regex": lambda: _many_choices(guided_regex=r"(\w{1,20} ){1,500}"),
    "tools": lambda: (_CHAT, {"messages": _HI, "tools": _tools(), "tool_choice": "required", "max_tokens": 50}),
    "tokenize": lambda: ("/tokenize", {"prompt": " the" * 1_040_000, "return_token_strs": True}),
    "detokenize": lambda: ("/detokenize", {"tokens": [token % _VOCAB for token in range(1 << 20)]}),
    "unknown-fields": lambda: _many_choices(n=1, unknown=[[{"a": "b", "c": "d"}] * 65000] * 2),
    "past-stop-token-ids": lambda: _many_choices(stop_token_ids=[-1] * 1_000_000),
    "past-messages": lambda: (_CHAT, {"messages": [{"role": "user", "content": ""}] * 250_000}),
}
