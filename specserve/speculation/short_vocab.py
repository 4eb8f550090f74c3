"""A draft model's second head, over the commoner tokens only, and when to use it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from specserve.kv_cache.ops import Ints
from specserve.speculation.costs import Floats

_KEPT = 1 / 3
_LEAST_SAVING = 0.1
_RECENT = 48


@dataclass(frozen=True)
class ShortVocab:
    """A BPE tokenizer numbers its merges by frequency, so the commoner tokens are the lower ids."""

    common: int
    added: frozenset[int]  # common ones with higher ids, such as the end tokens
    saving: float  # the share of the model's pass

    @classmethod
    def of(cls, num_tokens: int, added: Iterable[int], head_share: float) -> Self | None:
        """None if the head is too small a share of the weights to matter."""
        saving = head_share * (1 - _KEPT)
        kept = frozenset(token for token in added if token < num_tokens)
        return cls(int(num_tokens * _KEPT), kept, saving) if saving >= _LEAST_SAVING else None

    @property
    def tokens(self) -> list[int]:
        return sorted({*range(self.common), *self.added})


class RareTokenRates:
    """A reply is expected to use rare tokens as often as it just did: hardly in plain English, much in Chinese."""

    def __init__(self, short_vocab: ShortVocab, vocab: int, num_rows: int) -> None:
        self.saving = short_vocab.saving
        self._is_rare = np.ones(vocab, np.bool_)
        self._is_rare[short_vocab.tokens] = False
        self.rates: Floats = np.zeros(num_rows)

    def begin_request(self, row: int, tokens: Sequence[int]) -> None:
        self.rates[row] = self._is_rare[tokens[-_RECENT:]].sum() / _RECENT

    def note(self, rows: Ints, tokens: Ints, counts: Ints) -> None:
        """Each row has gained the first so many of its tokens."""
        num_rare = (self._is_rare[tokens] & (np.arange(tokens.shape[1]) < counts[:, None])).sum(axis=1)
        self.rates[rows] = self.rates[rows] * (1 - 1 / _RECENT) ** counts + num_rare / _RECENT
