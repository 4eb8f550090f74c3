"""A step's trees, competing for its rows."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from specserve.speculation.policy import Prices, rows_that_pay
from specserve.speculation.tree import Guess, Tree

if TYPE_CHECKING:
    from specserve_kernels.ops import Stopwatch


@dataclass
class Market:
    prices: Prices
    trees: list[Tree]
    rows: int  # that the step has without drafts
    max_num_tokens: int
    may_invest: float = 0.0  # seconds that the drafter which is being asked may spend on catching up with a request
    # What drafters leave for the controller: the time that each spent on catching up, and what to do after the step.
    investments: dict[str, "Stopwatch"] = field(default_factory=dict)
    afterwards: list[Callable[[], None]] = field(default_factory=list)

    @property
    def is_pinned(self) -> bool:
        return self.prices.tokens_per_second == 0

    def winners(self) -> list[Guess]:
        """The guesses that get a row, if no others are made. With each, its ancestors do."""
        valued = sorted((entry for tree in self.trees for entry in tree.valued(self.prices)), key=lambda e: -e[0])
        del valued[self.max_num_tokens - self.rows :]
        return [guess for _, guess in valued[: rows_that_pay([value for value, _ in valued], self.rows, self.prices)]]

    def row_price(self, newcomers: int) -> float:
        """What each of that many further guesses must be worth."""
        taken = self.rows + len(self.winners())
        return 1.0 if taken >= self.max_num_tokens else self.prices.of_row(taken + newcomers // 2)
