"""Which tokens may come next in one reply, after its committed tokens and any path of drafted ones."""

from collections.abc import Iterable

from llguidance import LLMatcher, LLTokenizer

from specserve.grammar.compiler import error_of
from specserve.grammar.thinking_budget import ThinkingCounter
from specserve.grammar.token_filter import TokenFilter, token_bits
from specserve_kernels.sampling import mask_size

Path = tuple[int, ...]


class _Parser:
    """Moves one matcher back and forth over the paths of a tree."""

    def __init__(self, start: LLMatcher) -> None:
        self._start = start
        self._matcher: LLMatcher | None = None  # a copy can be large, so a sequence that still waits has none
        self._settled = 0  # tokens of the reply that it never has to take back
        self._beyond: list[int] = []
        self.error = ""

    def allowed(self, reply: list[int], path: Path) -> int:
        self._matcher = matcher = self._matcher or self._start.deep_copy()
        wanted = [*reply[self._settled :], *path]
        pairs = enumerate(zip(wanted, self._beyond, strict=False))
        same = next((place for place, (new, old) in pairs if new != old), min(len(wanted), len(self._beyond)))
        if same < len(self._beyond):
            matcher.rollback(len(self._beyond) - same)
        matcher.consume_tokens(wanted[same:])
        self._settled, self._beyond = len(reply), list(path)
        mask = matcher.compute_bitmask()
        if matcher.is_error():  # perhaps only because of where drafts have led it, which must not show
            self._matcher = matcher = self._start.deep_copy()
            matcher.consume_tokens([*reply, *path])
            mask = matcher.compute_bitmask()
        if matcher.is_error():
            self.error = error_of(matcher)
            return 0
        return int.from_bytes(mask, "little")

    def accepts(self, reply: list[int], kept: int, ending: list[int]) -> bool:
        """Whether the grammar is complete after the first `kept` tokens of the reply and then `ending`."""
        self.allowed(reply, ())
        assert self._matcher
        matcher = self._matcher.deep_copy()
        matcher.rollback(len(reply) - kept)
        return matcher.consume_tokens(ending) and matcher.is_accepting()


class Constraint:
    def __init__(
        self,
        vocab: int,
        grammar: LLMatcher | None,
        token_filter: TokenFilter | None,
        end_tokens: Iterable[int],
        min_tokens: int,
        thinking: ThinkingCounter | None = None,
    ) -> None:
        self._vocab, self._min_tokens, self._ends = vocab, min_tokens, token_bits(end_tokens, vocab)
        self._parser = _Parser(grammar) if grammar else None
        self._filter = token_filter or TokenFilter(vocab, None, ())
        self._thinking = thinking
        self._reply: list[int] = []
        self._known: dict[Path, int] = {}

    @property
    def dead_end(self) -> str | None:
        """Why no token can follow the reply, if none can."""
        if self._next(()):
            return None
        return (self._parser and self._parser.error) or "the request's constraints leave no token to choose"

    def mask(self, path: Path) -> bytes:
        """Never empty, so that sampling is defined. What is sampled at a dead end is not committed."""
        return (self._next(path) or 1).to_bytes(mask_size(self._vocab), "little")

    def allows(self, path: Path, token: int) -> bool:
        return bool(self._next(path) >> token & 1)

    def forced(self, path: Path) -> int | None:
        bits = self._next(path)
        return bits.bit_length() - 1 if bits.bit_count() == 1 else None

    def is_complete_without(self, num_bytes: int, tokenizer: LLTokenizer) -> bool:
        """Whether the reply still has the form that its grammar asks for, if it loses so many bytes at its end."""
        assert self._parser
        kept, tail = len(self._reply), b""
        while len(tail) < num_bytes and kept:
            kept -= 1
            tail = tokenizer.decode_bytes([self._reply[kept]]) + tail
        return self._parser.accepts(self._reply, kept, tokenizer.tokenize_bytes(tail[:-num_bytes]))

    def advance(self, token: int) -> None:
        self._reply.append(token)
        if self._thinking:
            self._thinking.advance(token)
        self._known = {path[1:]: bits for path, bits in self._known.items() if path[:1] == (token,)}

    def _next(self, path: Path) -> int:
        if path not in self._known:
            start = max(0, len(self._reply) - self._filter.longest_opening)
            bits = self._filter.allowed_after([*self._reply[start:], *path])
            grammatical = self._parser.allowed(self._reply, path) if self._parser else -1  # every bit
            closer = self._thinking.forced(path) if self._thinking else None
            if closer is not None and grammatical >> closer & 1:  # the budget beats the filter, but not the grammar
                bits = 1 << closer
            bits &= grammatical
            if len(self._reply) + len(path) < self._min_tokens:  # a grammar that is complete beats min_tokens
                bits = bits & ~self._ends or bits
            self._known[path] = bits
        return self._known[path]
