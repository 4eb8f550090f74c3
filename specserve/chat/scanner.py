"""Reads a text that is still arriving. A method that needs more of it yields, and goes on after the next `extend`."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], None]

_SPACE = re.compile(r"\s*")


@cache
def _pattern_for(markers: tuple[str, ...]) -> re.Pattern[str]:
    """Finds a marker, or the beginning of one at the end of the text. Markers come from the few formats."""
    beginnings = {marker[:size] for marker in markers for size in range(1, len(marker))}
    alternatives = [*map(re.escape, markers), *(re.escape(one) + r"\Z" for one in sorted(beginnings))]
    return re.compile("|".join(alternatives) or "(?!)")


class Scanner:
    def __init__(self) -> None:
        # What has been read is set aside in pieces, so that a token costs the same at any length of the reply.
        self._behind: list[str] = []
        self._text, self._start, self._at = "", 0, 0  # `_text` begins at position `_start`
        self._has_ended = False

    def extend(self, text: str, is_last: bool) -> None:
        if self._at:
            self._behind.append(self._text[: self._at])
            self._text, self._start, self._at = self._text[self._at :], self._start + self._at, 0
        self._text += text
        self._has_ended = is_last

    @property
    def position(self) -> int:
        return self._start + self._at

    def rewind(self, position: int) -> None:
        pieces = [self._text]
        while self._start > position:
            pieces.append(self._behind.pop())
            self._start -= len(pieces[-1])
        self._text, self._at = "".join(reversed(pieces)), position - self._start

    def peek(self) -> Reading[str]:
        """Empty at the end of the text."""
        while self._at == len(self._text) and not self._has_ended:
            yield
        return self._text[self._at : self._at + 1]

    def read(self, count: int = 1) -> Reading[str]:
        while len(self._text) - self._at < count and not self._has_ended:
            yield
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        return text

    def take(self, word: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(word)]) != word:
            if self._has_ended or not word.startswith(ahead):
                return False
            yield
        self._at += len(word)
        return True

    def take_loosely(self, text: str, may_be_cut: bool = False) -> Reading[bool]:
        """All of the text or nothing, with any whitespace where it has some, before it and before its tags."""
        start = self.position
        for word in text.replace("<", " <").split():
            yield from self.skip()
            if (yield from self.take(word)):
                continue
            if may_be_cut and self._has_ended and word.startswith(self._text[self._at : self._at + len(word)]):
                self._at = len(self._text)
            else:
                self.rewind(start)
            return False
        return True

    def is_at(self, text: str) -> Reading[bool]:
        start = self.position
        is_there = yield from self.take_loosely(text)
        self.rewind(start)
        return is_there

    def run(self, pattern: re.Pattern[str], emit: Emit | None = None) -> Reading[str]:
        """The longest run of some characters; `pattern` is their class, with a star. It is emitted or returned."""
        pieces: list[str] = []
        while True:
            found = pattern.match(self._text, self._at)
            assert found
            (emit or pieces.append)(found[0])
            self._at = found.end()
            if self._at < len(self._text) or self._has_ended:
                return "".join(pieces)
            yield

    def skip(self, pattern: re.Pattern[str] = _SPACE) -> Reading[str]:
        return self.run(pattern)

    def until(self, markers: tuple[str, ...], emit: Emit) -> Reading[str]:
        """Emits the text before the first marker, and takes and returns that. It is empty at the end of the text."""
        search = _pattern_for(markers).search
        while True:
            text, start = self._text, self._at
            found = search(text, start)
            while found and self._has_ended and found[0] not in markers:  # it can no longer become one
                found = search(text, found.start() + 1)
            self._at = found.start() if found else len(text)
            if self._at > start:
                emit(text[start : self._at])
            if found and found[0] in markers:
                self._at = found.end()
                return found[0]
            if self._has_ended:
                return ""
            yield
