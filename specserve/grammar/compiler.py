"""Compiles grammars for one model's tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_KEPT = 32
_LONGEST_ERROR = 400


@dataclass(frozen=True)
class Vocabulary:
    definition: str  # the text of a tokenizer.json
    size: int
    end_tokens: list[int]


def error_of(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:_LONGEST_ERROR]


class Compiler:
    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        """The vocabulary takes a third of a second to index, which waits for the first grammar."""
        self.vocabulary = vocabulary
        self._compiled = lru_cache(_KEPT)(self._compile)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        vocabulary = self.vocabulary()
        return LLTokenizer(vocabulary.definition, vocabulary.size, vocabulary.end_tokens)

    def matcher(self, grammar: str) -> LLMatcher:
        """At the start of a reply, or in its error state. It is shared: copy it before it consumes a token."""
        return self._compiled(grammar)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # some faults show only here, and it is the slowest mask
        return matcher
