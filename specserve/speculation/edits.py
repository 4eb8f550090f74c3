"""Repeats a reply's edits. A reply that copies a text and has changed a name in it will probably do so again.

A plain copy goes wrong at each such name, wastes the guesses after it, and takes some steps to find its place again.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from specserve.speculation.matching import LONGEST, as_text, common_ending, common_start, confidences_from

_SHORTEST_COPY = 6
_LONGEST_EDIT = 8  # tokens that it removes, and that it adds
_CONTEXT = 3  # equal tokens before an edit. They show that the copy went on there, and did not come from elsewhere.
_MOST_EDITS = 8
_WINDOW = 256  # tokens of a copy that are looked at, on either side of its place
# That an edit is made again, as counted in the history of a code base. A single token is often common, like a comma.
_OF_ONE_TOKEN, _OF_SEVERAL_TOKENS, _ONCE_REPEATED = 0.2, 0.4, 0.9


@dataclass
class _Edit:
    """An insertion has the tokens before it in both texts."""

    old: str
    new: str
    confidence: float


class EditedCopy:
    """Follows one reply through the part of its own sequence that it copies."""

    def __init__(self) -> None:
        self._text = ""
        self._expected = ""  # the tokens after `_text`; empty while it has no place
        self._matched = 0
        self._edits: dict[str, _Edit] = {}  # by their old text, and the latest last
        self._edits_ahead: dict[int, _Edit] = {}  # by the position of the first token that they change
        self._last_start = 0  # of a copy in the reply. Each start teaches once, or a refuted edit would come back.
        self._last_repeat = -LONGEST  # the position of an edit

    @property
    def has_place(self) -> bool:
        return bool(self._expected)

    def follow(self, tokens: Sequence[int]) -> None:
        """`tokens` are all of the sequence."""
        added = as_text(tokens[len(self._text) :])
        # A step's last token is the one that was not guessed, so it is where a copy often ends.
        self._advance(added[:-1])
        if not self.has_place:
            self._find_place()
        self._advance(added[-1:])

    def guesses(self, count: int) -> tuple[list[int], list[float]]:
        """Tokens and their confidences. There are none far from an edit, where a plain copy guesses the same."""
        start = len(self._text)
        ahead = {position - start: edit for position, edit in self._edits_ahead.items() if position < start + count}
        if not ahead and start >= self._last_repeat + LONGEST:
            return [], []
        tokens = [*map(ord, self._expected[:count])]
        copied = zip(range(len(tokens)), confidences_from(self._matched), strict=False)
        return tokens, [ahead[index].confidence if index in ahead else confidence for index, confidence in copied]

    def _advance(self, added: str) -> None:
        agreed = common_start(added, self._expected)
        end = len(self._text) + agreed
        self._text += added
        for position in [position for position in self._edits_ahead if position < end]:
            self._edits_ahead.pop(position).confidence = _ONCE_REPEATED
            self._last_repeat = position
        if agreed == len(added):
            self._expected, self._matched = self._expected[agreed:], self._matched + agreed
            return
        if refuted := self._edits_ahead.get(end):
            del self._edits[refuted.old]
        self._expected, self._edits_ahead = "", {}

    def _find_place(self) -> None:
        """At the longest match. It also learns the edit after which that match begins."""
        text, tail = self._text, self._text[-_WINDOW:]
        place, matched = len(text), _SHORTEST_COPY - 1
        while matched < len(tail) and (start := text.rfind(tail[-matched - 1 :], 0, place - 1)) >= 0:
            place = start + matched + 1
            matched = common_ending(text, place, tail)
        if matched < _SHORTEST_COPY:
            return
        if matched < len(tail) and len(text) - matched > self._last_start:
            self._last_start = len(text) - matched
            self._learn_edit(place - matched, self._last_start)
        self._matched = matched
        self._expect(text[place : place + _WINDOW])

    def _learn_edit(self, source_end: int, reply_end: int) -> None:
        """Looks for the shortest edit that ends at these two positions."""
        text, earliest = self._text, max(0, source_end - _LONGEST_EDIT - _CONTEXT)
        for start in reversed(range(max(reply_end - _LONGEST_EDIT, _CONTEXT), reply_end + 1)):
            context = text[start - _CONTEXT : start]
            found = text.rfind(context, earliest, source_end)
            if 0 <= found < start - _CONTEXT:
                old, new = text[found + _CONTEXT : source_end], text[start:reply_end]
                self._remember(*((old, new) if old else (context, context + new)))
                return

    def _remember(self, old: str, new: str) -> None:
        edit = _Edit(old, new, _OF_ONE_TOKEN if len(old) == 1 else _OF_SEVERAL_TOKENS)
        if (earlier := self._edits.pop(old, None)) and earlier.new == new:
            edit.confidence = _ONCE_REPEATED
        self._edits[old] = edit
        if len(self._edits) > _MOST_EDITS:
            del self._edits[next(iter(self._edits))]

    def _expect(self, source: str) -> None:
        self._expected, self._edits_ahead = "", {}
        while found := [(source.index(old), old) for old in self._edits if old in source]:
            at, old = min(found)
            edit = self._edits[old]
            unchanged = common_start(old, edit.new)
            is_inserted_already = unchanged == len(old) and source.startswith(edit.new, at)
            if not is_inserted_already:
                self._edits_ahead[len(self._text) + len(self._expected) + at + unchanged] = edit
            self._expected += source[:at] + edit.new
            source = source[at + len(edit.new if is_inserted_already else old) :]
        self._expected += source
