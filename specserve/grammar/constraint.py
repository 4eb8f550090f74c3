"""Which tokens may come next in one reply, after its committed tokens and any path of drafted ones."""

from collections.abc import Iterable, Sequence

from llguidance import LLMatcher

from specserve.grammar.compiler import error_of
from specserve_kernels.sampling import mask_size

Path = tuple[int, ...]


def _bits(tokens: Iterable[int], vocab: int) -> int:
    mask = bytearray(mask_size(vocab))
    for token in tokens:
        mask[token >> 3] |= 1 << (token & 7)
    return int.from_bytes(mask, "little")


class _Parser:
    """Moves one matcher back and forth over the paths of a tree."""

    def __init__(self, start: LLMatcher) -> None:
        self._start, self._matcher = start, start.deep_copy()
        self._settled = 0  # tokens of the reply that it never has to take back
        self._beyond: list[int] = []
        self.error = ""

    def allowed(self, reply: list[int], path: Path) -> int:
        matcher, wanted = self._matcher, [*reply[self._settled :], *path]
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


class Constraint:
    def __init__(
        self,
        vocab: int,
        grammar: LLMatcher | None,
        allowed_tokens: Iterable[int] | None,
        bad_words: Iterable[Sequence[int]],
        end_tokens: Iterable[int],
        min_tokens: int,
    ) -> None:
        self._vocab, self._min_tokens, self._ends = vocab, min_tokens, _bits(end_tokens, vocab)
        self._parser = _Parser(grammar) if grammar else None
        self._allowed = (1 << vocab) - 1 if allowed_tokens is None else _bits(allowed_tokens, vocab)
        self._banned_after: dict[Path, list[int]] = {}
        for *opening, last in bad_words:
            self._banned_after.setdefault(tuple(opening), []).append(last)
        self._allowed &= ~_bits(self._banned_after.pop((), ()), vocab)
        self._longest_opening = max(map(len, self._banned_after), default=0)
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

    def advance(self, token: int) -> None:
        self._reply.append(token)
        self._known = {path[1:]: bits for path, bits in self._known.items() if path[:1] == (token,)}

    def _next(self, path: Path) -> int:
        if path not in self._known:
            bits = self._allowed & self._parser.allowed(self._reply, path) if self._parser else self._allowed
            recent = (*self._reply[max(0, len(self._reply) - self._longest_opening) :], *path)
            for length in range(1, min(len(recent), self._longest_opening) + 1):
                if banned := self._banned_after.get(recent[-length:]):
                    bits &= ~_bits(banned, self._vocab)
            if len(self._reply) + len(path) < self._min_tokens:  # a grammar that is complete beats min_tokens
                bits = bits & ~self._ends or bits
            self._known[path] = bits
        return self._known[path]
