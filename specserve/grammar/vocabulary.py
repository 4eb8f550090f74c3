"""A model's tokens as llguidance sees them.

Left to read tokenizer.json itself, llguidance takes every added token in angle brackets for a special one, and spells
a fixed text such as "<b>" with tokens that its own grammar then refuses.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from llguidance import LLTokenizer, TokenizerWrapper

Encode = Callable[[str], list[int]]

_SPECIAL_PREFIX = b"\xff"  # llguidance's mark of a token that no text matches
_SEPARATOR = "\0"  # merges with no text


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[bytes]  # what each stands for
    special_tokens: frozenset[int]
    end_tokens: list[int]

    def index(self, encode: Encode | None = None) -> LLTokenizer:
        """Where a grammar leaves no choice of text, the tokens are those of `encode`, which the model expects."""
        return LLTokenizer(TokenizerWrapper(_Speller(self, encode)), len(self.tokens), self.end_tokens)


class _Speller:
    """Turns text into ordinary tokens that stand for exactly its bytes. TokenizerWrapper reads the attributes."""

    def __init__(self, vocabulary: Vocabulary, encode: Encode | None) -> None:
        special = vocabulary.special_tokens
        self.tokens = [
            _SPECIAL_PREFIX + text if token in special else text for token, text in enumerate(vocabulary.tokens)
        ]
        self.eos_token_id, self.bos_token_id = vocabulary.end_tokens[0], None
        self._encode = encode

    def __call__(self, content: bytes) -> list[int]:
        if self._encode:
            text = content.decode()
            if self._spells(tokens := self._encode(text), content):
                return tokens
            # SentencePiece puts a space at the start of a text.
            tokens = self._encode(_SEPARATOR + text)[len(self._encode(_SEPARATOR)) :]
            if self._spells(tokens, content):
                return tokens
        return self._longest_first(content)

    def _spells(self, tokens: list[int], content: bytes) -> bool:
        known = all(token < len(self.tokens) for token in tokens)
        return known and b"".join(self.tokens[token] for token in tokens) == content

    @cached_property
    def _token_of(self) -> dict[bytes, int]:
        return {text: token for token, text in enumerate(self.tokens)}

    def _longest_first(self, content: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(content):
            ends = range(min(len(content), start + 32), start, -1)
            end = next((end for end in ends if content[start:end] in self._token_of), None)
            if end is None:
                break
            tokens.append(self._token_of[content[start:end]])
            start = end
        return tokens
