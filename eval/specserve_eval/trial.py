"""One candidate against its baseline under one plan, from the first item to the verdict."""

import logging
from collections.abc import Sequence

from specserve.errors import GateError
from specserve_eval import findings
from specserve_eval.guards import Guards, differing_prompts, length_guard
from specserve_eval.plan import Plan
from specserve_eval.results import GateResult, Verdict
from specserve_eval.rule import POOLED, Rule, combine
from specserve_eval.statistics import Tally
from specserve_eval.subject import Item, Subject

logger = logging.getLogger(__name__)


def check_comparable(candidate: Subject, baseline: Subject) -> None:
    if candidate.tokenizer.vocab() != baseline.tokenizer.vocab():
        raise GateError(differing_prompts(candidate, baseline, "every task"))
    if candidate.identity.fingerprint == baseline.identity.fingerprint:
        if baseline.plan.checkpoint.format:
            raise GateError(f"{candidate.identity.model} cannot be its own baseline; give the unquantized model")
        logger.warning("%s is the same as the baseline, so it cannot lose anything", candidate.identity.model)
    elif baseline.plan.checkpoint.format:
        logger.warning("The baseline is quantized itself, so a PASS says nothing of the loss from the original")


def score_alone(plan: Plan, subject: Subject) -> GateResult:
    results = []
    for task in plan.tasks:
        for batch in plan.in_batches(plan.items(task)):
            subject.score(batch, plan.total)
        results.append(findings.scores(plan, task, plan.items(task), subject))
    reasons = ["There is no baseline, so these are scores and no evidence. Give --baseline for a verdict."]
    return GateResult(Verdict.INCONCLUSIVE, reasons, subject.identity, None, plan.describe(subject), results)


class Trial:
    def __init__(self, plan: Plan, guards: Guards, baseline: Subject, candidate: Subject) -> None:
        self._plan, self._guards, self._baseline, self._candidate = plan, guards, baseline, candidate
        self._rule = Rule([task.name for task in plan.judged], plan.margin)
        self._tallies = {task.name: Tally() for task in plan.judged}
        self.paired: list[Item] = []

    def run(self, may_stop_early: bool) -> GateResult:
        plan = self._plan
        self._score_baseline_ahead(plan.batches)
        guards, perplexity = self._guards.check(self._candidate)
        is_tripped = any(guard.verdict == Verdict.FAIL for guard in guards)
        for number, batch in enumerate(plan.batches):
            self._score_baseline_ahead(plan.batches[number:])
            self._pair(batch)
            verdict = self._rule.look(self._tallies, is_last=number + 1 == len(plan.batches))
            self._log_progress()
            if may_stop_early and (is_tripped or verdict != Verdict.INCONCLUSIVE):
                break
        stopped_early = len(self.paired) < sum(map(len, plan.batches))
        if not (may_stop_early and (is_tripped or self._rule.verdict == Verdict.FAIL)):
            self._pair([item for task in plan.tasks if task not in plan.judged for item in plan.items(task)])

        tasks = []
        for task in plan.tasks:
            if items := [item for item in self.paired if item.task is task]:
                test, tally = self._rule.tests.get(task.name), self._tallies.get(task.name)
                tasks.append(findings.paired(plan, task, items, self._baseline, self._candidate, test, tally))
                if task.is_generated:
                    before, after = ([model.answer(item) for item in items] for model in self._both)
                    name = f"answer length in {task.name}"
                    guards.append(length_guard(name, before, after, plan.settings.max_length_change))
        if POOLED in self._rule.tests:
            judged = [item for item in self.paired if item.task.is_right_or_wrong]
            test, tally = self._rule.tests[POOLED], sum(self._tallies.values(), Tally())
            tasks.append(findings.paired(plan, None, judged, self._baseline, self._candidate, test, tally))
        verdict = combine([self._rule.verdict, *(guard.verdict for guard in guards)])
        return GateResult(
            verdict=verdict,
            reasons=findings.reasons(verdict, tasks, guards),
            candidate=self._candidate.identity,
            baseline=self._baseline.identity,
            plan=plan.describe(self._candidate, self._baseline),
            tasks=tasks,
            guards=guards,
            perplexity=perplexity,
            stopped_early=stopped_early,
        )

    @property
    def _both(self) -> tuple[Subject, Subject]:
        return self._baseline, self._candidate

    def _score_baseline_ahead(self, batches: Sequence[Sequence[Item]]) -> None:
        """The next batch, and more while that is cheaper than loading the baseline again."""
        for number, batch in enumerate(batches):
            if number and not self._baseline.should_stay:
                break
            self._baseline.score(batch, self._plan.total)

    def _pair(self, items: Sequence[Item]) -> None:
        baseline, candidate = self._both
        for subject in self._both:
            subject.score(items, self._plan.total)
        for item in items:
            if baseline.prompt_digests[item] != candidate.prompt_digests[item]:
                raise GateError(differing_prompts(candidate, baseline, f"{item.task.name}, item {item.number + 1}"))
            before, after = baseline.outcomes[item].score, candidate.outcomes[item].score
            if before is not None and after is not None:
                self._tallies[item.task.name] += Tally.of([after - before])
        self.paired += items

    def _log_progress(self) -> None:
        tally = sum(self._tallies.values(), Tally())
        planned = sum(map(len, self._plan.batches))
        logger.info(
            "%s: %d of %d items, %d gained and %d lost",
            *(self._candidate.name, tally.items, planned, tally.gained, tally.lost),
        )
