"""A reply's text, released token by token: never half a character, never part of a stop string."""

from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from specserve.models.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 8  # two characters at least


class Detokenizer:
    """Decodes new tokens behind a few old ones, since a token's leading space depends on there being any."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip_special_tokens = tokenizer, skip_special_tokens
        self._context = list(before[-_CONTEXT_TOKENS:])
        # Begin with a whole character: some decoders give up on a run of bytes that does not.
        while self._context and b"\x80" <= tokenizer.token_bytes(self._context[0]) < b"\xc0":
            del self._context[0]
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        text = self.flush()
        if text.endswith(_INCOMPLETE):
            return ""
        if text:  # a skipped special token is no context
            self._context = self._held
        elif not self._tokenizer.decode([token]):  # but a lone space, dropped at the start of a text, is
            self._context = [token]
        self._held = []
        return text

    def flush(self) -> str:
        """The text of the tokens still held, complete or not."""
        old, new = self._decode(self._context), self._decode(self._context + self._held)
        # Not just len(old): the prompt may end in part of a character that the reply completes.
        return new[sum(1 for _ in takewhile(bool, map(eq, old, new))) :]

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, self._skip_special_tokens)


class StopScanner:
    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self.held = ""  # a tail that could still become a stop string

    def add(self, text: str, may_stop: bool) -> tuple[str, str | None]:
        """The text that can be released, and the stop string if one is now complete."""
        seen, text = len(self.held), self.held + text
        # Only matches that end in the new text count: an earlier one was passed over for `min_tokens`.
        starts = [(text.find(stop, max(0, seen - len(stop) + 1)), len(stop), stop) for stop in self._stops]
        if may_stop and (matches := [match for match in starts if match[0] >= 0]):
            start, length, stop = min(matches)
            self.held = ""
            return text[: start + length * self._keep_stop], stop
        safe = next(
            (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self.held = text[safe:]
        return text[:safe], None
