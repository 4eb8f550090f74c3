"""The guarantee behind the estimates: a drafter is asked only while it has saved as much time as it has cost."""

from dataclasses import dataclass

from specserve.speculation.policy import PAYBACK_STEPS

# Of the engine's time. It lets a drafter that failed try again, and bounds what one that always fails can cost.
ALLOWANCE = 0.007
# In plain steps: what a drafter starts with, and how much of its gains it may lose again.
STAKE, MOST_SAVED = 4, 24


@dataclass
class Account:
    balance: float  # seconds
    debt: float = 0.0  # for catching up, which is paid in instalments so that the drafter gets to earn it back

    @property
    def is_solvent(self) -> bool:
        return self.balance > 0

    def settle(self, plain_step: float, saved: float = 0.0, spent: float = 0.0, invested: float = 0.0) -> None:
        """After each step, whether or not the drafter was asked."""
        instalment = (self.debt + invested) / PAYBACK_STEPS
        self.debt += invested - instalment
        self.balance = min(self.balance + ALLOWANCE * plain_step + saved - spent - instalment, MOST_SAVED * plain_step)
