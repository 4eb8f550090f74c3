"""A draft model's second head, over the commoner tokens only, and when to use it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from specserve.scheduler.sequence import Sequence
from specserve.speculation.costs import StepCost
from specserve.speculation.policy import Prices

_KEPT = 1 / 3
_LEAST_SAVING = 0.1
_RECENT = 48


@dataclass(frozen=True)
class ShortVocab:
    """A BPE tokenizer numbers its merges by frequency, so the commoner tokens are the lower ids."""

    common: int
    added: frozenset[int]  # such as the end tokens
    saving: float  # the share of the model's step

    @classmethod
    def of(cls, num_tokens: int, added: Iterable[int], head_share: float) -> Self | None:
        """None if the head is too small a share of the weights to matter."""
        saving = head_share * (1 - _KEPT)
        kept = frozenset(token for token in added if token < num_tokens)
        return cls(int(num_tokens * _KEPT), kept, saving) if saving >= _LEAST_SAVING else None

    @property
    def tokens(self) -> list[int]:
        return sorted({*range(self.common), *self.added})

    def pays(self, chances: Iterable[tuple[Sequence, float]], cost: StepCost, prices: Prices) -> bool:
        """A reply is expected to use rare tokens as often as it just did: hardly in plain English, much in Chinese."""
        loss = sum(
            chance * sum(token >= self.common and token not in self.added for token in sequence.tokens[-_RECENT:])
            for sequence, chance in chances
        )
        return loss / _RECENT < prices.of(self.saving * cost.floor)
