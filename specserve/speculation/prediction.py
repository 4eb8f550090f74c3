"""Follows a reply through the text that its request predicted, and finds its place again after an edit."""

from collections.abc import Sequence

from specserve.speculation.matching import LONGEST, as_text, common_ending

# A shorter run is likely to be chance.
MIN_MATCH_LENGTH = 3
_NEARBY = 48


class Prediction:
    """Its state follows from the two texts alone, so the counts in `usage` do not depend on the engine's load."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text, self._tail = as_text(tokens), ""
        self._place = self._anchor = 0  # of the token that is expected next; where the last convincing run ended
        self.matched = 2 * MIN_MATCH_LENGTH  # tokens before `_place`. The start of the reply counts as a match.
        self._found: set[int] = set()
        self._uncounted = 0  # of the reply's last tokens

    @property
    def num_accepted(self) -> int:
        return len(self._found)

    @property
    def num_rejected(self) -> int:
        return len(self._text) - len(self._found)

    def upcoming(self, count: int) -> str:
        return self._text[self._place : self._place + count]

    def follow(self, token: int) -> None:
        self._tail = self._tail[1 - LONGEST :] + chr(token)
        self._uncounted += 1
        if self.upcoming(1) == chr(token):
            self._place, self.matched = self._place + 1, self.matched + 1
        else:
            self._find_place()
        if self.matched >= MIN_MATCH_LENGTH:
            self._found.update(range(self._place - min(self.matched, self._uncounted), self._place))
            self._anchor, self._uncounted = self._place, 0

    def _find_place(self) -> None:
        """The longest match; among equals the next one ahead, else the last one behind."""
        text, anchor = self._text, self._anchor
        self._place, self.matched = anchor + 1, 0  # with none, as if one token had been replaced
        if (nearby := text.find(self._tail[-1], anchor, anchor + _NEARBY)) >= 0:
            self._place, self.matched = nearby + 1, common_ending(text, nearby + 1, self._tail)
        while (length := max(2, self.matched + 1)) <= len(self._tail):
            ending = self._tail[-length:]
            start = text.find(ending, max(0, anchor + 1 - length))
            if start < 0 and (start := text.rfind(ending, 0, anchor)) < 0:
                return
            self._place = start + length
            self.matched = common_ending(text, self._place, self._tail)
