"""A running estimate of what a model's step costs."""

import math
from dataclasses import dataclass, fields
from typing import NamedTuple, Self

# Between max() and a sum: memory and arithmetic overlap, but not fully where they take about equally long.
_OVERLAP = 3.0
_LEARNING_RATE = 0.1
_OUTLIER_RATIO = 1.5


class Load(NamedTuple):
    rows: int = 0
    keys: int = 0  # tokens of context, summed over the spans
    pairs: int = 0  # the same, summed over the rows

    def plus(self, rows: int, context: int, spans: int = 1) -> "Load":
        return Load(self.rows + rows, self.keys + spans * context, self.pairs + rows * context)


@dataclass
class StepCost:
    """The matmuls are bound by reading the weights up to some number of rows, and by arithmetic beyond."""

    floor: float  # seconds to read the weights
    per_token: float  # seconds of arithmetic for a row
    per_key: float = 0.0  # seconds to read a token's keys and values
    per_pair: float = 0.0  # seconds for a row to attend to a token

    @classmethod
    def from_timings(cls, one_row: float, rows: int, many_rows: float) -> Self:
        excess = max(many_rows**_OVERLAP - one_row**_OVERLAP, (0.1 * one_row) ** _OVERLAP)
        return cls(one_row, excess ** (1 / _OVERLAP) / rows)

    def matmuls(self, rows: int) -> float:
        return math.pow(self.floor**_OVERLAP + (rows * self.per_token) ** _OVERLAP, 1 / _OVERLAP)

    def seconds(self, load: Load) -> float:
        return self.matmuls(load.rows) + load.keys * self.per_key + load.pairs * self.per_pair

    def observe(self, load: Load, seconds: float) -> None:
        """Moves each term towards a measurement, by its share in the prediction."""
        predicted, matmuls = self.seconds(load), self.matmuls(load.rows)
        step = min(max(seconds / predicted, 1 / _OUTLIER_RATIO), _OUTLIER_RATIO) ** (
            _LEARNING_RATE / predicted * matmuls
        )
        reading = (self.floor / matmuls) ** _OVERLAP
        self.floor *= step**reading
        self.per_token *= step ** (1 - reading)
        self.per_key *= step ** (load.keys * self.per_key / matmuls)
        self.per_pair *= step ** (load.pairs * self.per_pair / matmuls)

    def rescale(self, one_row: float) -> None:
        """Moves all terms halfway to what a step of one row, with no context, just took."""
        factor = math.sqrt(min(max(one_row / self.matmuls(1), 1 / _OUTLIER_RATIO**4), _OUTLIER_RATIO))
        for term in fields(self):
            setattr(self, term.name, getattr(self, term.name) * factor)
