"""A running estimate of what a model's pass costs."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from specserve.kv_cache.ops import Ints

Floats = NDArray[np.float64]
Amount = TypeVar("Amount", float, Floats)

_CATCH_UP_MEMORY = 0.7
_LEARNING_RATE = 0.1
_OUTLIER_RATIO = 1.5


class Load(NamedTuple):
    tokens: float = 0
    keys: float = 0  # tokens of context, summed over the requests
    pairs: float = 0  # the same, summed over the tokens


@dataclass
class StepCost:
    """The matmuls are bound by reading the weights up to some number of tokens, and by arithmetic beyond."""

    floor: float  # seconds to read the weights that one token needs
    per_token: float  # seconds of arithmetic
    per_key: float = 0.0  # seconds to read a token's keys and values
    per_pair: float = 0.0  # seconds for one token to attend to another
    windows: tuple[tuple[int, float], ...] = ()  # each sliding window, with its share of the layers
    expert_share: float = 0.0  # of `floor`, for the experts that a token is routed to
    expert_chance: float = 1.0  # that a token is routed to a given expert
    # Memory and arithmetic overlap, but not fully where they take about equally long. So their times are joined by
    # the norm of this order, which lies between their sum and their maximum.
    overlap: float = 3.0

    def fit(self, tokens: int, seconds: float) -> None:
        """Sets `per_token` from a pass of many tokens."""
        order = self.overlap
        excess = max(seconds**order - self._reading(float(tokens)) ** order, (0.1 * self.floor) ** order)
        self.per_token = excess ** (1 / order) / tokens

    def contexts(self, lengths: Ints) -> Floats:
        """The keys that a token reads in the mean layer, for requests that keep so many tokens."""
        keys: Floats = lengths.astype(np.float64)
        for window, share in self.windows:
            keys -= share * np.maximum(lengths - window, 0)
        return keys

    def matmuls(self, tokens: Amount) -> Amount:
        order = self.overlap
        seconds: Amount = (self._reading(tokens) ** order + (tokens * self.per_token) ** order) ** (1 / order)
        return seconds

    def next_token(self, tokens: Amount) -> Amount:
        """What one more adds to the matmuls of a pass with so many."""
        return self.matmuls(tokens + 1) - self.matmuls(tokens)

    def seconds(self, load: Load) -> float:
        return self.matmuls(load.tokens) + load.keys * self.per_key + load.pairs * self.per_pair

    def observe(self, load: Load, seconds: float) -> None:
        """Moves each term towards a measurement, by its share in the prediction."""
        predicted, matmuls = self.seconds(load), self.matmuls(load.tokens)
        error = min(max(seconds / predicted, 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
        step = error**_LEARNING_RATE
        reading = (self._reading(load.tokens) / matmuls) ** self.overlap
        self.floor *= step ** (matmuls * reading / predicted)
        self.per_token *= step ** (matmuls * (1 - reading) / predicted)
        self.per_key *= step ** (load.keys * self.per_key / predicted)
        self.per_pair *= step ** (load.pairs * self.per_pair / predicted)

    def rescale(self, one_token: float) -> None:
        """Moves all terms halfway to what a pass of one token, with no context, just took."""
        factor = math.sqrt(min(max(one_token / self.matmuls(1.0), 1 / _OUTLIER_RATIO**4), _OUTLIER_RATIO))
        self.floor *= factor
        self.per_token *= factor
        self.per_key *= factor
        self.per_pair *= factor

    def _reading(self, tokens: Amount) -> Amount | float:
        """More tokens are routed to more experts, each of which has to be read."""
        if not self.expert_share:
            return self.floor
        experts_read = (1 - (1 - self.expert_chance) ** tokens) / self.expert_chance
        seconds: Amount = self.floor * (1 - self.expert_share + self.expert_share * experts_read)
        return seconds


class CatchUpCost:
    """What a draft model takes to read tokens that it has fallen behind on.

    Its passes for drafts are short and have logits, so their price for a token can be three times that of a long read.
    Measurements only lower the price, or one stall could prevent every later catch-up, and so its own correction.
    """

    def __init__(self) -> None:
        self._measured = self._estimated = 0.0

    def seconds(self, cost: StepCost, unread: Floats, contexts: Floats) -> Floats:
        """`contexts` are the lengths at the end."""
        share = self._measured / self._estimated if self._estimated else 1.0
        return share * self._as_drafts(cost, unread, contexts)

    def observe(self, cost: StepCost, unread: Floats, contexts: Floats, seconds: float) -> None:
        estimated = float(self._as_drafts(cost, unread, contexts).sum())
        self._measured = _CATCH_UP_MEMORY * self._measured + min(seconds, estimated)
        self._estimated = _CATCH_UP_MEMORY * self._estimated + estimated

    @staticmethod
    def _as_drafts(cost: StepCost, unread: Floats, contexts: Floats) -> Floats:
        seconds: Floats = unread * (cost.per_token + np.maximum(contexts - unread / 2, 0) * cost.per_pair)
        return seconds
