"""How much a match of a sequence's last tokens says of the next.

On the host, tokens are compared as text, a character each, so that the standard library does the scanning.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain, repeat

# From each match length on, a first estimate of the next token matching too.
_STEPS = {0: 0.12, 1: 0.2, 2: 0.33, 3: 0.45, 4: 0.56, 6: 0.7, 10: 0.84, 16: 0.9, 32: 0.95}
LONGEST = max(_STEPS)
CONFIDENCES = [[*_STEPS.values()][bisect_right([*_STEPS], length) - 1] for length in range(LONGEST + 1)]

DEFAULT_SHORTEST = 2
# With a pinned length no estimate decides, and a model is right more often than a shorter match is.
SHORTEST_BESIDE_A_PINNED_MODEL = 6


def as_text(tokens: Iterable[int]) -> str:
    return "".join(map(chr, tokens))


def confidences_from(matched: int) -> Iterator[float]:
    """For each token that is copied after a match of this length."""
    return chain(CONFIDENCES[matched:], repeat(CONFIDENCES[-1]))


def common_start(one: str, other: str) -> int:
    length, most = 0, min(len(one), len(other))
    while length < most and one[length] == other[length]:
        length += 1
    return length


def common_ending(text: str, end: int, tail: str) -> int:
    """How many of the last characters of `tail` are those before `end` in `text`."""
    length, most = 0, min(end, len(tail))
    while length < most and text[end - length - 1] == tail[-length - 1]:
        length += 1
    return length
