"""The gate's rule on accuracy: which tests there are, and how their verdicts make one."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from specserve_eval.results import Verdict
from specserve_eval.statistics import EARLY_ALPHA, FINAL_ALPHA, Tally, critical_z, log_evidence, score_z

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
        z = score_z(tally, -self.margin) if is_last else 0
        if below >= -math.log(EARLY_ALPHA) or z >= critical_z(FINAL_ALPHA):
            self.verdict = Verdict.PASS
        elif above >= -math.log(EARLY_ALPHA / num_tests) or z <= -critical_z(FINAL_ALPHA / num_tests):
            self.verdict = Verdict.FAIL


class Rule:
    """A lone task is tested at the margin. Several are pooled at the margin, and each is tested at twice that."""

    def __init__(self, tasks: Sequence[str], margin: float) -> None:
        self.tests = {task: LossTest(margin if len(tasks) == 1 else 2 * margin) for task in tasks}
        if len(tasks) > 1:
            self.tests[POOLED] = LossTest(margin)

    @property
    def verdict(self) -> Verdict:
        return combine(test.verdict for test in self.tests.values())

    def look(self, tallies: Mapping[str, Tally], is_last: bool) -> Verdict:
        """`tallies` has all items so far, by task. The first verdict stands, whatever later items show."""
        if self.verdict == Verdict.INCONCLUSIVE:
            for name, test in self.tests.items():
                test.look(sum(tallies.values(), Tally()) if name == POOLED else tallies[name], is_last, len(self.tests))
        return self.verdict
