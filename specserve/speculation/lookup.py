"""N-gram lookup: guesses that a sequence goes on as it did the last time that it read the same."""

from bisect import bisect_right
from functools import partial
from itertools import count
from weakref import WeakKeyDictionary

from specserve.scheduling.sequence import Sequence, Work
from specserve.speculation.drafter import Drafter, DraftPlan, Guesses, Observer
from specserve.speculation.estimates import HitRate

DEFAULT_SHORTEST = 2
# Beside a draft model, which is right more often than a shorter match is.
DEFAULT_SHORTEST_WITH_MODEL = 6
DEFAULT_LONGEST = 32

_OCCURRENCES_TRIED = 8
# From each match length on, the starting estimate of the next token matching too.
_PRIORS = {1: 0.2, 2: 0.35, 3: 0.45, 4: 0.55, 6: 0.7, 10: 0.85, 16: 0.9, 32: 0.95}
_LENGTHS = list(_PRIORS)


class _NgramIndex:
    def __init__(self, size: int) -> None:
        self._size = self._indexed = size
        self._ends: dict[tuple[int, ...], list[int]] = {}

    def longest_match(self, tokens: list[int], known: int, longest: int) -> tuple[int, int]:
        """The length of the best earlier occurrence of the known tokens' tail, and its end. The latest wins ties."""
        for end in range(self._indexed, known):
            self._ends.setdefault(tuple(tokens[end - self._size : end]), []).append(end)
        self._indexed = max(self._indexed, known)
        best = (0, 0)
        for end in self._ends.get(tuple(tokens[max(0, known - self._size) : known]), [])[-_OCCURRENCES_TRIED:]:
            length = self._size
            while length < min(end, longest) and tokens[end - length - 1] == tokens[known - length - 1]:
                length += 1
            best = max(best, (length, end))
        return best


class LookupDrafter(Drafter):
    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        self._indexes: WeakKeyDictionary[Sequence, _NgramIndex] = WeakKeyDictionary()
        self._rates = [HitRate(prior) for prior in _PRIORS.values()]

    def propose(self, candidates: list[Work], plan: DraftPlan) -> Observer:
        matches = []
        for work in candidates:
            sequence = work.sequence
            if sequence not in self._indexes:
                self._indexes[sequence] = _NgramIndex(self._shortest)
            length, source = self._indexes[sequence].longest_match(sequence.tokens, sequence.num_known, self._longest)
            if length:
                matches.append((length, source, work))
        # Rows get dearer as the step fills, so the surest go first.
        matches.sort(key=lambda match: -match[0])
        return partial(self._observe, [self._copy(work, source, length, plan) for length, source, work in matches])

    def _copy(self, work: Work, source: int, matched: int, plan: DraftPlan) -> Guesses:
        sequence, known = work.sequence, work.sequence.num_known
        guesses = Guesses(sequence, known)
        for copied in count():
            # A copy that reaches the end of the sequence goes on in the draft, which repeats a cycle.
            token = sequence.tokens[source + copied % (known - source)]
            guesses.add(token, self._rates[bisect_right(_LENGTHS, matched + copied) - 1])
            is_promised = known + copied < len(sequence.tokens)  # then it has its row, and only lowers the chance
            if token in sequence.end_tokens or not (is_promised or plan.extend(work, token, guesses.chance)):
                break
        return guesses

    def _observe(self, chains: list[Guesses]) -> None:
        for guesses in chains:
            guesses.settle()
        for rate in self._rates:
            rate.fade()
