"""The guesses of the drafters on the host, gathered for one upload."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import repeat

import numpy as np

from specserve.scheduler.output import Flags, SchedulerOutput
from specserve.speculation.budget import DraftBudget
from specserve_kernels import records
from specserve_kernels.records import MAX_OFFERS, Records

LAST_KNOWN = -1  # as a parent


class Offers:
    """They start after the last token that the host knows. The device drops what a step in flight has overtaken."""

    def __init__(self, step: SchedulerOutput, budget: DraftBudget) -> None:
        self.step, self.budget = step, budget
        self._counts = Counter[int]()
        self._offers: list[tuple[int, int, int, int, int, float]] = []

    def reach(self, among: Flags | None = None) -> dict[int, int]:
        """For each entry that may draft: how many tokens after its last known one a guess may lie."""
        depths = self.budget.entries["max_depth"]
        entries = np.flatnonzero(depths if among is None else depths * among[: len(depths)])
        ahead = self.step.is_in_flight[entries] * (1 + self.budget.in_flight_depth)
        return dict(zip(entries.tolist(), (depths[entries] + ahead).tolist(), strict=True))

    def estimate(self, entry: int, drafter: int, confidence: float) -> float:
        """What the device will make of a confidence, if no other drafter guesses for the same place."""
        assert self.budget.inputs.calibration is not None
        stated = min(max(confidence, 1 - records.SUREST), records.SUREST)
        cell = drafter * records.CELLS_PER_DRAFTER + int(stated * records.CONFIDENCE_BANDS)
        odds = stated / (1 - stated) * self.budget.inputs.calibration[cell] * self.budget.request_odds[entry, drafter]
        return float(odds / (1 + odds))

    def add(self, entry: int, drafter: int, parent: int, position: int, token: int, confidence: float) -> int | None:
        """Returns the offer's number within its entry, or None if the entry has too many."""
        number = self._counts[entry]
        if number == MAX_OFFERS:
            return None
        self._counts[entry] += 1
        self._offers.append((entry, token, position, parent, drafter, confidence))
        return number

    def add_chain(self, entry: int, drafter: int, tokens: Sequence[int], confidences: Iterable[float]) -> None:
        first, start = self._counts[entry], len(self.step.sequences[entry].tokens)
        tokens = tokens[: MAX_OFFERS - first]
        self._counts[entry] += len(tokens)
        parents = [LAST_KNOWN, *range(first, first + len(tokens))]
        self._offers += zip(
            repeat(entry), tokens, range(start, start + len(tokens)), parents, repeat(drafter), confidences
        )

    def finish(self) -> Records | None:
        """Tells each entry where its offers are in the table that it returns."""
        if not self._offers:
            return None
        entry, token, position, parent, drafter, confidence = map(np.array, zip(*self._offers, strict=True))
        table, entries = np.zeros(len(entry), records.OFFER), self.budget.entries
        table["token"], table["position"], table["parent"] = token, position, parent
        table["drafter"], table["confidence"] = drafter, confidence
        table["odds"] = self.budget.request_odds[entry, drafter]
        entries["num_offers"] = counts = np.bincount(entry, minlength=len(entries))
        entries["first_offer"] = np.cumsum(counts) - counts
        self.budget.inputs.max_nodes += int(counts.max())
        return table[np.argsort(entry, kind="stable")]
