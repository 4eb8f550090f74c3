"""Guesses by copying: a sequence goes on as it did where it, its prediction or an earlier request read the same."""

from collections.abc import Iterable
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from specserve.scheduler.sequence import Sequence
from specserve.speculation.corpus import Corpus
from specserve.speculation.drafter import BuiltInDrafter
from specserve.speculation.market import Market
from specserve.speculation.matching import as_text, confidence_of, ever_longer_matches
from specserve.speculation.odds import Odds
from specserve.speculation.prediction import CONVINCING
from specserve.speculation.tree import Guess, Tree

DEFAULT_SHORTEST = 2
# With a pinned length no estimate decides, and a model is right more often than a shorter match is.
SHORTEST_BESIDE_A_PINNED_MODEL = 6


def _copy(
    drafter: str, odds: Odds, tree: Tree, text: Iterable[str], matched: int, kind: str = "", rank: int = 0
) -> None:
    guess: Guess | None = tree.last_known
    for length, token in enumerate(map(ord, text), matched):
        if guess is None or token in tree.sequence.end_tokens:
            return
        guess, _ = tree.offer(drafter, odds, guess, token, confidence_of(length), kind, rank)


class LookupDrafter(BuiltInDrafter):
    name = "lookup"

    def __init__(self, shortest: int, longest: int, corpus: Corpus) -> None:
        self._shortest, self._longest, self._corpus = shortest, longest, corpus
        self._texts: WeakKeyDictionary[Sequence, str] = WeakKeyDictionary()

    def grow(self, trees: list[Tree], market: Market, odds: Odds) -> None:
        for tree in trees:
            text, reach = self._text(tree.sequence), tree.max_num_tokens + 1
            tail = text[-self._longest :]
            # A copy that reaches the end of the sequence goes on in the draft, which repeats a cycle.
            matches: list[tuple[int, Iterable[str], str]] = [
                (length, islice(cycle(text[end : end + reach]), reach), "own")
                for length, end in ever_longer_matches(text, tail, self._shortest, len(text) - 1)
            ]
            length, earlier, end = self._corpus.longest_match(tree.sequence.cache_salt, tail)
            if length >= self._shortest:
                matches.append((length, earlier[end : end + reach], "earlier"))
            matches.sort(key=lambda match: -match[0])
            for rank, (length, continuation, kind) in enumerate(matches[: 1 if market.is_pinned else 2]):
                _copy(self.name, odds, tree, continuation, length, kind, rank)

    def remember(self, sequence: Sequence) -> None:
        if sequence.num_generated:  # what came from the prefix cache is known already
            first = max(0, (sequence.num_cached or 0) - self._longest)
            self._corpus.add(sequence.cache_salt, self._text(sequence)[first:])

    def after_step(self) -> None:
        self._corpus.index_some()

    def forget(self) -> None:
        self._corpus.clear()

    def _text(self, sequence: Sequence) -> str:
        text = self._texts.get(sequence, "")
        self._texts[sequence] = text = text + as_text(sequence.tokens[len(text) : sequence.num_known])
        return text


class PredictionDrafter(BuiltInDrafter):
    name = "prediction"

    def grow(self, trees: list[Tree], market: Market, odds: Odds) -> None:
        for tree in trees:
            prediction = tree.sequence.prediction
            if prediction and (prediction.matched >= CONVINCING or not market.is_pinned):
                _copy(self.name, odds, tree, prediction.upcoming(tree.max_num_tokens + 1), prediction.matched)
