"""The gate's rule on accuracy: which tests there are, and how their verdicts make one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from specserve_eval.results import Verdict
from specserve_eval.statistics import (
    EARLY_ALPHA,
    FINAL_ALPHA,
    Tally,
    accuracy_interval,
    critical_z,
    log_evidence,
    score_z,
)

POOLED = "all tasks"


def combine(verdicts: Iterable[Verdict]) -> Verdict:
    """A PASS needs every test, and at least one."""
    found = set(verdicts)
    if Verdict.FAIL in found:
        return Verdict.FAIL
    return Verdict.PASS if found == {Verdict.PASS} else Verdict.INCONCLUSIVE


@dataclass
class LossTest:
    margin: float
    verdict: Verdict = Verdict.INCONCLUSIVE

    def look(self, tally: Tally, is_last: bool, num_tests: int) -> None:
        """Any one of the tests can fail a model, so they share the chance of doing so wrongly."""
        if self.verdict != Verdict.INCONCLUSIVE or not tally.items:
            return
        below, above = log_evidence(tally, self.margin)
        is_below, is_above = self.final_test(tally, num_tests) if is_last else (False, False)
        if below >= -math.log(EARLY_ALPHA) or is_below:
            self.verdict = Verdict.PASS
        elif above >= -math.log(EARLY_ALPHA / num_tests) or is_above:
            self.verdict = Verdict.FAIL

    def final_test(self, tally: Tally, num_tests: int) -> tuple[bool, bool]:
        """Whether the loss is shown to be below the margin, and whether above."""
        z = score_z(tally, -self.margin)
        return z >= critical_z(FINAL_ALPHA), z <= -critical_z(FINAL_ALPHA / num_tests)


class ChangeTest(LossTest):
    """Without labels nothing is gained, so the changed items are binomial, and the final test can be exact."""

    def final_test(self, tally: Tally, num_tests: int) -> tuple[bool, bool]:
        high = accuracy_interval(tally.lost, tally.items, FINAL_ALPHA)[1]
        low = accuracy_interval(tally.lost, tally.items, FINAL_ALPHA / num_tests)[0]
        return high <= self.margin, low >= self.margin


class Rule:
    """A lone task is tested at the margin. Several are pooled at the margin, and each is tested at twice that,
    or at its entry in `least_margins` if that is more.

    Tasks without labels are not pooled: each is tested by itself, at `max_changed`.
    """

    def __init__(
        self,
        tasks: Sequence[str],
        margin: float,
        unlabelled: Sequence[str] = (),
        max_changed: float = 0.0,
        least_margins: Mapping[str, float] | None = None,
    ) -> None:
        self.pooled = list(tasks) if len(tasks) > 1 else []
        own = {task: max(2 * margin, (least_margins or {}).get(task, 0.0)) for task in self.pooled}
        self.tests = {task: LossTest(own.get(task, margin)) for task in tasks}
        self.tests |= {task: ChangeTest(max_changed) for task in unlabelled}
        if self.pooled:
            self.tests[POOLED] = LossTest(margin)

    def needs(self, task: str) -> bool:
        """Whether a test that is still open takes this task's items."""
        tests = [task, POOLED] if task in self.pooled else [task]
        return any(self.tests[name].verdict == Verdict.INCONCLUSIVE for name in tests)

    def tally_of(self, test: str, tallies: Mapping[str, Tally]) -> Tally:
        return sum((tallies[task] for task in self.pooled), Tally()) if test == POOLED else tallies[test]

    @property
    def verdict(self) -> Verdict:
        return combine(test.verdict for test in self.tests.values())

    def look(self, tallies: Mapping[str, Tally], is_last: bool) -> Verdict:
        """`tallies` has all items so far, by task. The first verdict stands, whatever later items show."""
        if self.verdict == Verdict.INCONCLUSIVE:
            for name, test in self.tests.items():
                test.look(self.tally_of(name, tallies), is_last, len(self.tests))
        return self.verdict
