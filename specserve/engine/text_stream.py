"""A reply's text, released token by token: never half a character, never part of a stop string."""

import codecs
from collections.abc import Sequence

from specserve.models.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # in bytes, so also in tokens


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: frozenset[int]) -> None:
        self._tokenizer, self._skipped = tokenizer, skipped
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")
        for token in prompt[-_LONGEST_CHARACTER:]:  # a prompt of token ids may end in the middle of a character
            self.add(token)

    def add(self, token: int) -> str:
        return "" if token in self._skipped else self._utf8.decode(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        """A character that the end of the reply has cut short."""
        return self._utf8.decode(b"", final=True)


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
