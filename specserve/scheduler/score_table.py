"""Logprobs in arrays. As tuples, the million that a reply may hold would take long to send, and ten times the room."""

import math
from array import array
from collections.abc import Iterable, Iterator

from specserve_kernels.sampling import TokenScore


class ScoreTable:
    """A list of `TokenScore`s, all with the same number of top tokens."""

    def __init__(self, scores: Iterable[TokenScore] = ()) -> None:
        self._ranks = array("i")
        # [scores, 1 + top tokens], the scored token first
        self._tokens, self._logprobs = array("i"), array("d")
        self.extend(scores)

    def extend(self, scores: Iterable[TokenScore]) -> None:
        for score in scores:
            self._ranks.append(score.rank)
            self._tokens.extend([score.token, *(token for token, _ in score.top)])
            self._logprobs.extend([score.logprob, *(logprob for _, logprob in score.top)])

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[TokenScore]:
        width = len(self._tokens) // max(1, len(self._ranks))
        for index, rank in enumerate(self._ranks):
            row = slice(index * width, (index + 1) * width)
            (token, logprob), *top = zip(self._tokens[row], self._logprobs[row], strict=True)
            yield TokenScore(token, logprob, rank, top)


class PromptScores:
    """A score for each token of a prompt so far, and None for the first ones, which are not scored."""

    def __init__(self, num_unscored: int) -> None:
        self._num_unscored, self._scores = num_unscored, ScoreTable()
        self.has_nan = False

    def extend(self, scores: list[TokenScore]) -> None:
        self._scores.extend(scores)
        self.has_nan |= any(math.isnan(score.logprob) for score in scores)

    def __len__(self) -> int:
        return self._num_unscored + len(self._scores)

    def __iter__(self) -> Iterator[TokenScore | None]:
        yield from [None] * self._num_unscored
        yield from self._scores

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PromptScores) and list(self) == list(other)
