"""Finds where a sequence's last tokens occurred before, and how much that says of the next.

Tokens are searched as text, a character each: the standard library then scans them, and no index need be kept.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator

# From each match length on, a first estimate of the next token matching too.
_CONFIDENCES = {0: 0.12, 1: 0.2, 2: 0.33, 3: 0.45, 4: 0.56, 6: 0.7, 10: 0.84, 16: 0.9, 32: 0.95}
_LENGTHS = list(_CONFIDENCES)
LONGEST = _LENGTHS[-1]


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def confidence_of(matched: int) -> float:
    return _CONFIDENCES[_LENGTHS[bisect_right(_LENGTHS, matched) - 1]]


def common_ending(text: str, end: int, tail: str) -> int:
    """How many of the last characters of `tail` are those before `end` in `text`."""
    length, most = 0, min(end, len(tail))
    while length < most and text[end - length - 1] == tail[-length - 1]:
        length += 1
    return length


def ever_longer_matches(text: str, tail: str, shortest: int, stop: int) -> Iterator[tuple[int, int]]:
    """(length, end): the latest match of the end of `tail` before `stop`, then each earlier one that is longer."""
    length = shortest
    while length <= len(tail) and (start := text.rfind(tail[-length:], 0, stop)) >= 0:
        end = start + length
        length = common_ending(text, end, tail)
        yield length, end
        length, stop = length + 1, end - 1
