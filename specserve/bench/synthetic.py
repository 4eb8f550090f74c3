"""Imposes an acceptance rate, to time speculation on weights that cannot earn one. Nothing but `bench` reaches it."""

import random

from specserve.engine.verifier import Verdict, Verifier


class SyntheticVerifier(Verifier):
    """Drafter and target do all their work, but a coin decides on each drafted token. The replies mean nothing."""

    def __init__(self, real: Verifier, acceptance: float) -> None:
        super().__init__(real.runner, real.num_tokens)
        self._acceptance, self._coin = acceptance, random.Random(0)

    def _next_token(self, verdict: Verdict, chosen: int) -> int:
        if len(verdict.tokens) == len(verdict.work.draft):
            return chosen
        drafted = verdict.work.draft[len(verdict.tokens)]
        if self._coin.random() < self._acceptance:
            return drafted
        return chosen if chosen != drafted else (chosen + 1) % self.num_tokens
