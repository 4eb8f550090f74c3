"""Prompts as dictionaries, under vLLM's names. Prompts share cached KV only with those of the same `cache_salt`."""

from typing import NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]  # only copied to the output
    cache_salt: NotRequired[str]
