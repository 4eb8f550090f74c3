"""Turns outcomes and tests into the figures and the sentences of a result."""

from collections.abc import Sequence
from dataclasses import replace

from specserve_eval import statistics
from specserve_eval.plan import Plan
from specserve_eval.results import ChangedAnswer, Estimate, GuardResult, TaskResult, Verdict
from specserve_eval.rule import POOLED, LossTest
from specserve_eval.statistics import Tally
from specserve_eval.subject import Item, Subject
from specserve_eval.tasks.task import Task


def scores(plan: Plan, task: Task | None, items: Sequence[Item], candidate: Subject) -> TaskResult:
    """Of one task, or with None, of the judged tasks pooled."""
    if task is None:
        planned = sum(map(len, plan.batches))
        return TaskResult(POOLED, "accuracy", len(items), planned, {}, _accuracy(items, candidate))
    metrics = {"candidate": task.aggregate([candidate.outcomes[item] for item in items])}
    accuracy = _accuracy(items, candidate) if task.is_right_or_wrong else None
    return TaskResult(task.name, task.metric, len(items), len(plan.items(task)), metrics, accuracy)


def paired(
    plan: Plan,
    task: Task | None,
    items: Sequence[Item],
    baseline: Subject,
    candidate: Subject,
    test: LossTest | None,
    tally: Tally | None,
) -> TaskResult:
    before, after = scores(plan, task, items, baseline), scores(plan, task, items, candidate)
    metrics = {"baseline": before.metrics["candidate"], **after.metrics} if task else {}
    if not (test and tally and before.candidate and after.candidate):
        return replace(after, metrics=metrics)
    low, high = statistics.difference_interval(tally)
    is_open = test.verdict == Verdict.INCONCLUSIVE
    return replace(
        after,
        metrics=metrics,
        baseline=before.candidate,
        difference=Estimate(100 * tally.difference, 100 * low, 100 * high),
        recovery=after.candidate.value / before.candidate.value if before.candidate.value else None,
        gained=tally.gained,
        lost=tally.lost,
        margin=round(100 * test.margin, 9),
        verdict=test.verdict,
        items_to_decide=statistics.items_to_decide(tally, test.margin) if is_open else None,
    )


def changed_items(items: Sequence[Item], baseline: Subject, candidate: Subject) -> list[Item]:
    pairs = ((item, baseline.outcomes[item], candidate.outcomes[item]) for item in items)
    return [item for item, before, after in pairs if (before.answer, before.score) != (after.answer, after.score)]


def changed_answers(items: Sequence[Item], baseline: Subject, candidate: Subject) -> list[ChangedAnswer]:
    """Of changed items. Those that became wrong first, then those that became right, then the rest."""
    changed = []
    for item in items:
        before, after = baseline.outcomes[item], candidate.outcomes[item]
        answers = baseline.answer(item), candidate.answer(item)
        difference = (after.score or 0) - (before.score or 0)
        changed.append(ChangedAnswer(item.task.name, before.prompt, before.expected, *answers, difference))
    return sorted(changed, key=lambda change: (not change.difference, change.difference))


def reasons(verdict: Verdict, tasks: Sequence[TaskResult], guards: Sequence[GuardResult]) -> list[str]:
    """What gave the verdict."""
    found = [_of_task(task) for task in tasks if task.verdict == verdict]
    if verdict == Verdict.PASS:
        beyond = [_of_chance(guard) for guard in guards if abs(guard.estimate.value) > guard.limit]
        return [*found, "No guard tripped.", *beyond]
    found += [_of_guard(guard) for guard in guards if guard.verdict == verdict]
    if verdict == Verdict.INCONCLUSIVE and not any(task.verdict for task in tasks):
        found.append("No task is right or wrong, and a PASS needs one.")
    return found


def _accuracy(items: Sequence[Item], subject: Subject) -> Estimate:
    right = sum(subject.outcomes[item].score or 0 for item in items)
    low, high = statistics.accuracy_interval(right, len(items))
    return Estimate(100 * right / len(items), 100 * low, 100 * high)


def _of_task(task: TaskResult) -> str:
    if task.verdict != Verdict.INCONCLUSIVE:
        side = "below" if task.verdict == Verdict.PASS else "above"
        return f"The loss on {task.name} is shown to be {side} {task.margin:g} points."
    more = "no number would, if it stays on the margin"
    if task.items_to_decide and task.difference and task.margin:
        # A FAIL can come from fewer items than the least that a PASS takes.
        likely = Verdict.PASS if task.difference.value > -task.margin else Verdict.FAIL
        more = f"about {task.items_to_decide} would probably give a {likely}, if the others are like these"
    return f"{task.items} items of {task.name} do not show whether the loss is below {task.margin:g} points; {more}."


def _of_chance(guard: GuardResult) -> str:
    estimate = guard.estimate
    return (
        f"The {guard.name} shows a {estimate.value:+.0f}{guard.unit} and the limit is {guard.limit:g}, but chance can "
        f"explain that: its interval, {estimate.low:+.0f} to {estimate.high:+.0f}, is not wholly past the limit."
    )


def _of_guard(guard: GuardResult) -> str:
    estimate = guard.estimate
    if guard.verdict == Verdict.FAIL:
        return f"The {guard.name} guard tripped: {estimate.value:.3g} {guard.unit}, and the limit is {guard.limit:g}."
    setting = "guard_prompts" if guard.name == "KL" else "guard_samples"
    return (
        f"The {guard.name} is {estimate.value:.3g} {guard.unit}, but may be {estimate.high:.3g}, and the limit is "
        f"{guard.limit:g}; more {setting} would narrow that."
    )
