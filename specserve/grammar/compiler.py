"""Compiles grammars for one model's tokens."""

from collections.abc import Callable
from functools import cached_property, lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from specserve.grammar.vocabulary import Encode, Vocabulary

_KEPT = 32
_LONGEST_ERROR = 400
# llguidance's own limits end a reply midway for grammars well within ours, such as 510 optional properties.
_LIMITS = {"max_items_in_row": 1 << 17, "step_max_items": 1 << 22, "step_lexer_fuel": 1 << 21}


def error_of(matcher: LLMatcher) -> str:
    return " ".join(matcher.get_error().split())[:_LONGEST_ERROR]


class Compiler:
    def __init__(self, vocabulary: Callable[[], Vocabulary], encode: Encode | None = None) -> None:
        """A large vocabulary takes a second to index, which waits until `tokenizer` is first used."""
        self._vocabulary, self._encode = vocabulary, encode
        self._compiled = lru_cache(_KEPT)(self._compile)

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        return self._vocabulary().index(self._encode)

    def matcher(self, grammar: str) -> LLMatcher:
        """At the start of a reply, or in its error state. It is shared: copy it before it consumes a token."""
        return self._compiled(grammar)

    def _compile(self, grammar: str) -> LLMatcher:
        limits = LLParserLimits(precompute_large_lexemes=True, verbose_errors=False, **_LIMITS)
        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()  # some faults show only here, and it is the slowest mask
        return matcher
