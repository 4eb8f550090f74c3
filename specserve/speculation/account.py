"""The guarantee behind the estimates: a drafter is asked only while it has saved as much time as it has cost."""

import math
from dataclasses import dataclass

# Of the engine's time. It lets a drafter that failed try again, and bounds what one that always fails can cost.
ALLOWANCE = 0.007
# In plain steps: what a drafter starts with, how much of its gains it may lose again, and may owe for catching up.
INITIAL_STEPS, MOST_SAVED, CREDIT = 3, 24, 8
# A step that costs more than this times the last is taken for a stall of the machine.
_STALL = 4


@dataclass
class Account:
    """In seconds. A drafter that does well catches up on credit, so that it gets to make the drafts that repay it."""

    balance: float
    debt: float = 0.0
    # For one request's catching up. Without credit, it is what the balance can spare.
    prefill_allowance: float = math.inf
    _last_spent: float = math.inf

    @property
    def is_enabled(self) -> bool:
        return self.balance > 0

    def settle(self, plain_step: float, saved: float = 0.0, spent: float = 0.0, invested: float = 0.0) -> None:
        """After each step, whether or not the drafter was asked."""
        if self.prefill_allowance < math.inf:
            spent, invested = spent + invested, 0.0
        if spent > 0:
            self._last_spent = spent = min(spent, _STALL * max(self._last_spent, plain_step / 2))
        balance = self.balance + ALLOWANCE * plain_step + saved - spent
        repaid = min(self.debt + invested, max(0.0, balance - INITIAL_STEPS * plain_step))
        self.debt += invested - repaid
        self.balance = min(balance - repaid, MOST_SAVED * plain_step)
        has_credit = self.debt <= CREDIT * plain_step and self.balance >= INITIAL_STEPS / 2 * plain_step
        self.prefill_allowance = math.inf if has_credit else self.balance / 2
