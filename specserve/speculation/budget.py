"""What one step may spend on drafts. The device ranks the guesses, and keeps those that reach these thresholds.

Everything is priced in seconds. A token that is accepted saves the seconds that its request would otherwise have
needed for it, and a guess is worth verifying if its chance times that saving exceeds what it adds to the step.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from specserve.runner.inputs import StepInputs
from specserve.speculation.costs import Floats, StepCost
from specserve_kernels.records import Records

# Where tokens are almost free, this keeps a tree from spending its cap on width.
LEAST_CHANCE = 0.04


@dataclass
class DraftBudget:
    """Its arrays have one entry for each request that decodes."""

    inputs: StepInputs
    # Those of `inputs`. On a CPU they become the backend's own, which can still change between passes.
    header: Records
    entries: Records
    cost: StepCost  # of the target
    is_fixed_length: bool  # then time is free, and every guess is verified that fits
    contexts: Floats
    token_values: Floats  # seconds that an accepted token saves
    weights: Floats  # the same, relative to an even share of the step
    tokens_to_come: Callable[[], Floats]  # an estimate, which few steps need
    request_odds: Floats  # [entries, drafters]
    # What a step in flight may still add to the requests.
    in_flight_depth: int
    in_flight_drafts: int
    # By drafter, if it is asked at all: the seconds that it may spend on catching up with one request.
    allowances: dict[int, float]

    def set_price(self, seconds: float) -> None:
        """Of one more token in the target's matmuls."""
        if not self.is_fixed_length:
            price = seconds + self.contexts * self.cost.per_pair
            self.entries["least_chance"] = np.maximum(price / self.token_values, LEAST_CHANCE)

    def reprice(self, trees: Records, nodes: Records, newcomers: int | None) -> None:
        """Where the host can see the trees: for so many further guesses, or for the final choice if None."""
        if self.is_fixed_length:
            return
        # In plain lists: a CPU has few guesses, and this runs between passes, when NumPy's code has left the cache.
        values: list[float] = []
        attention = (self.contexts * self.cost.per_pair).tolist()
        for entry, (count, value) in enumerate(
            zip(trees["num_nodes"].tolist(), self.token_values.tolist(), strict=True)
        ):
            chances = nodes["chance"][entry, 1:count].tolist()
            values += [chance * value - attention[entry] for chance in chances if chance >= LEAST_CHANCE]
        values.sort(reverse=True)
        tokens, most, count = self.inputs.num_tokens, min(len(values), self.inputs.max_draft_tokens), 0
        while count < most and values[count] >= self.cost.next_token(tokens + count):
            count += 1
        if newcomers is None:
            self.set_price(values[count - 1] * (1 - 1e-4) if count else np.inf)  # despite rounding, that one stays
        elif count == self.inputs.max_draft_tokens:
            self.set_price(values[count - 1])
        else:
            self.set_price(self.cost.next_token(tokens + count + newcomers // 2))
