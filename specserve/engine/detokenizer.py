"""A reply's text, released token by token: never half a character, never part of a stop string."""

import codecs
from collections.abc import Callable, Sequence
from itertools import compress

from specserve.tokenizer.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # in bytes, so also in tokens


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skipped: frozenset[int]) -> None:
        self._token_bytes, self._skipped = tokenizer.token_bytes, skipped
        self._pending = b""  # the start of a character
        self.add(prompt[-_LONGEST_CHARACTER:])  # a prompt of token ids may end in the middle of a character

    def add(self, tokens: Sequence[int]) -> str:
        if not self._skipped.isdisjoint(tokens):
            tokens = [token for token in tokens if token not in self._skipped]
        added = self._token_bytes(tokens[0]) if len(tokens) == 1 else b"".join(map(self._token_bytes, tokens))
        content = self._pending + added
        text, used = codecs.utf_8_decode(content, "replace", False)
        self._pending = content[used:]
        return text

    @property
    def num_pending_bytes(self) -> int:
        return len(self._pending)

    def flush(self) -> str:
        """A character that the end of the reply has cut short."""
        text, self._pending = self._pending.decode(errors="replace"), b""
        return text


class StopScanner:
    def __init__(self, stops: Sequence[str], keep_stop: bool) -> None:
        self._stops, self._keep_stop = stops, keep_stop
        self._held = ""  # a tail that could still become a stop string
        self._is_shown: list[bool] = []  # for each character of it

    def add(self, text: str, may_stop: Callable[[str], bool], is_shown: bool = True) -> tuple[str, str | None]:
        """The text that can be released, and the stop string if one is now complete.

        `may_stop` is given the text that a stop would drop. Text that is not shown counts for stops that hold it.
        """
        if not self._stops:
            return text, None
        seen, self._held = len(self._held), self._held + text
        self._is_shown += [is_shown] * len(text)
        held = self._held
        # Only matches that end in the new text count: an earlier one has been passed over.
        stops = [stop for stop in self._stops if is_shown or text in stop]
        starts = [(held.find(stop, max(0, seen - len(stop) + 1)), len(stop), stop) for stop in stops]
        for start, _, stop in sorted(match for match in starts if match[0] >= 0):
            kept = stop if self._keep_stop else ""
            if may_stop(held[start + len(kept) :]):
                return self._release(start) + kept, stop
        openings = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        return self._release(next(openings, len(held))), None

    def flush(self) -> str:
        return self._release(len(self._held))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._is_shown))
        self._held, self._is_shown = self._held[count:], self._is_shown[count:]
        return text
