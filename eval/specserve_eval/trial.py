"""One candidate against its baseline under one plan, from the first item to the verdict."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from specserve.errors import GateError
from specserve.quantization.record import RECORD_FILE as QUANTIZATION_RECORD
from specserve_eval import findings
from specserve_eval.explanations import explain
from specserve_eval.fingerprint import have_same_weights
from specserve_eval.guards import Guards, cut_off_guard, differing_prompts, length_guard
from specserve_eval.plan import Plan
from specserve_eval.results import GateResult, GuardResult, TaskResult, Verdict
from specserve_eval.rule import POOLED, combine
from specserve_eval.statistics import Tally
from specserve_eval.subject import Item, Subject
from specserve_eval.tasks.task import Task, unanswered_percent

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
        self._rule = plan.new_rule()
        self._tallies = {task.name: Tally() for task in plan.judged}
        self.paired: list[Item] = []

    def run(self, may_stop_early: bool) -> GateResult:
        plan, needed = self._plan, partial(self._needed, may_stop_early)
        self._score_baseline_ahead(plan.batches)
        guards, perplexity = self._guards.check(self._candidate)
        is_tripped = any(guard.verdict == Verdict.FAIL for guard in guards)
        for number in range(len(plan.batches)):
            self._score_baseline_ahead(needed(batch) for batch in plan.batches[number:])
            self._pair(needed(plan.batches[number]))
            verdict = self._rule.look(self._tallies, is_last=number + 1 == len(plan.batches))
            self._log_progress()
            if may_stop_early and (is_tripped or verdict != Verdict.INCONCLUSIVE):
                break
        stopped_early = len(self.paired) < sum(map(len, plan.batches))
        if not (may_stop_early and (is_tripped or self._rule.verdict == Verdict.FAIL)):
            self._pair([item for task in plan.tasks if task not in plan.judged for item in plan.items(task)])

        by_task = {task: items for task in plan.tasks if (items := [one for one in self.paired if one.task is task])}
        guards += [guard for task, items in by_task.items() for guard in self._guards_of(task, items)]
        withheld = self._withhold_verdicts(by_task)
        tasks = [self._result(task, items) for task, items in by_task.items()]
        if self._rule.pooled and (labelled := [item for item in self.paired if item.task.is_right_or_wrong]):
            tasks.append(self._result(None, labelled))
        verdict = combine([self._rule.verdict, *(guard.verdict for guard in guards)])
        reasons = findings.reasons(verdict, tasks, guards, withheld)
        if self._may_be_retrained(guards):
            reasons.append("If the candidate was trained further, judge it with --gate retrained.")
        return GateResult(
            verdict=verdict,
            reasons=reasons,
            candidate=self._candidate.identity,
            baseline=self._baseline.identity,
            plan=plan.describe(self._candidate, self._baseline),
            tasks=tasks,
            guards=[replace(guard, explanation=explain(guard)) for guard in guards],
            perplexity=perplexity,
            stopped_early=stopped_early,
            lost_items=findings.lost_items(self.paired, *self._both),
        )

    @property
    def _both(self) -> tuple[Subject, Subject]:
        return self._baseline, self._candidate

    def _needed(self, may_stop_early: bool, batch: Sequence[Item]) -> Sequence[Item]:
        return [item for item in batch if not may_stop_early or self._rule.needs(item.task.name)]

    def _guards_of(self, task: Task, items: Sequence[Item]) -> Iterator[GuardResult]:
        settings = self._plan.settings
        wanted, actual = ([model.outcomes[item] for item in items] for model in self._both)
        if task.is_judged and any(outcome.is_unanswered for outcome in (*wanted, *actual)):
            yield cut_off_guard(task.name, wanted, actual, settings.max_cut_off)
        if task.is_generated:
            before, after = ([model.answer(item) for item in items] for model in self._both)
            yield length_guard(f"answer length in {task.name}", before, after, settings.max_length_change)

    def _withhold_verdicts(self, by_task: Mapping[Task, Sequence[Item]]) -> set[str]:
        """Where even the baseline often has no room for its answer, a task measures brevity, so it fails nobody."""
        withheld = set()
        for task, items in by_task.items():
            unanswered = unanswered_percent([self._baseline.outcomes[item] for item in items])
            if task.is_judged and unanswered > self._plan.settings.max_cut_off:
                withheld |= {task.name, POOLED} if task.name in self._rule.pooled else {task.name}
        for name in withheld:
            self._rule.tests[name].verdict = Verdict.INCONCLUSIVE
        return withheld

    def _result(self, task: Task | None, items: Sequence[Item]) -> TaskResult:
        name = task.name if task else POOLED
        test = self._rule.tests.get(name)
        tally = self._rule.tally_of(name, self._tallies) if test else None
        return findings.paired(self._plan, task, items, self._baseline, self._candidate, test, tally)

    def _may_be_retrained(self, guards: Sequence[GuardResult]) -> bool:
        """It has weights of its own that we did not quantize, a guard has tripped, and no loss has shown."""
        tally, candidate = sum(self._tallies.values(), Tally()), self._candidate
        is_other = not have_same_weights(candidate.identity.parts, self._baseline.identity.parts)
        is_ours = (candidate.plan.checkpoint.folder / QUANTIZATION_RECORD).exists()
        is_tripped = any(guard.verdict == Verdict.FAIL for guard in guards)
        return is_tripped and is_other and not is_ours and tally.gained >= tally.lost

    def _score_baseline_ahead(self, batches: Iterable[Sequence[Item]]) -> None:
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
            if item.task.is_judged:
                difference = item.task.difference(baseline.outcomes[item], candidate.outcomes[item])
                self._tallies[item.task.name] += Tally.of([difference])
        self.paired += items

    def _log_progress(self) -> None:
        tally = sum(self._tallies.values(), Tally())
        planned = sum(map(len, self._plan.batches))
        logger.info(
            "%s: %d of %d items, %d gained and %d lost",
            *(self._candidate.name, tally.items, planned, tally.gained, tally.lost),
        )
