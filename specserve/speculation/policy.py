"""What is worth its time. Pure functions of costs and chances.

Time is priced in tokens: a second costs what the engine now commits in a second. Whatever is expected to yield more
than its price raises that rate, and whatever yields less lowers it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from specserve.speculation.costs import Load, StepCost

_LOOKAHEAD = 3


class Prices(NamedTuple):
    target: StepCost
    tokens_per_second: float  # 0 makes time free

    def of(self, seconds: float) -> float:
        return seconds * self.tokens_per_second

    def of_row(self, rows_before: int) -> float:
        return self.of(self.target.matmuls(rows_before + 1) - self.target.matmuls(rows_before))

    def of_attention(self, context: int, starts_branch: bool = False) -> float:
        return self.of(context * (self.target.per_pair + starts_branch * self.target.per_key))


def rows_that_pay(values: Sequence[float], rows: int, prices: Prices) -> int:
    """How many of the drafted tokens to verify in a step that has `rows`. Their values are in falling order."""
    return next((count for count, value in enumerate(values) if value < prices.of_row(rows + count)), len(values))


def gain_of_guessing(chance: float, outlook: Sequence[float], rivals: Sequence[float], row_price: float) -> float:
    """The tokens that a step of a model adds, after a guess with this `chance`, beyond the price of their rows.

    `outlook` has equally likely chances of its next guess. `rivals` has those of the guesses that others have made
    for the places that follow. It may pay to repeat a rival's guess in order to get past it, hence the lookahead.
    """
    best = total = 0.0
    for steps, rival in enumerate([*rivals, 0.0][:_LOOKAHEAD], 1):
        total += sum(max(0.0, chance * share - max(row_price, rival)) for share in outlook) / len(outlook)
        best, chance = max(best, total / steps), chance * sum(outlook) / len(outlook)
    return best


def gain_of_a_round(outlook: Sequence[float], row_price: float, step_price: float) -> tuple[float, float]:
    """For a model that guesses as long as that pays: its net gain, and the tokens of the round."""
    chance, gain, tokens = 1.0, 0.0, 1.0
    while tokens < 16 and (more := gain_of_guessing(chance, outlook, (), row_price) - step_price) > 0.01:
        chance *= sum(outlook) / len(outlook)
        gain, tokens = gain + more, tokens + chance
    return gain, tokens


def tokens_to_come(generated: int, remaining: int, recent_lengths: Sequence[int]) -> float:
    """As in the recent replies that got this far. One that has outlasted them is taken to go on as long again."""
    rests = [length - generated for length in recent_lengths if length > generated]
    return min(remaining, max(generated, sum(rests) / max(1, len(rests))))


def share_a_step(
    gains: Sequence[float], contexts: Sequence[int], cost: StepCost, prices: Prices, rows_each: int = 1
) -> list[int]:
    """Which of the candidates a drafter's step should take, the best first. None, unless together they pay for it."""
    order = sorted(range(len(gains)), key=lambda index: -gains[index])
    load, total, best, count = Load(), 0.0, 0.0, 0
    for taken, index in enumerate(order, 1):
        load, total = load.plus(rows_each, contexts[index]), total + gains[index]
        if (profit := total - prices.of(cost.seconds(load))) > best:
            best, count = profit, taken
    return order[:count]
