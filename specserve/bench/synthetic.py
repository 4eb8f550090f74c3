"""Imposes an acceptance rate, to time speculation on weights that cannot earn one. Nothing but `bench` reaches it."""

import random

from specserve.engine.verifier import Verifier
from specserve.scheduler.sequence import DraftRow


class SyntheticVerifier(Verifier):
    """Drafter and target do all their work, but a coin decides on each token of the trunk. Replies mean nothing."""

    def __init__(self, real: Verifier, acceptance: float) -> None:
        super().__init__(real.runner, real.num_tokens)
        self._acceptance, self._coin = acceptance, random.Random(0)

    def _accept(self, draft: list[DraftRow], drafted: list[int], chosen: list[int]) -> list[int]:
        length = 0
        while length < len(draft) and draft[length].parent == length - 1 and self._coin.random() < self._acceptance:
            chosen[length] = drafted[length]
            length += 1
        rejected = {token for token, row in zip(drafted, draft, strict=True) if row.parent == length - 1}
        while chosen[length] in rejected:
            chosen[length] = (chosen[length] + 1) % self.num_tokens
        return list(range(length))
