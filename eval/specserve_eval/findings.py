"""Turns outcomes and tests into the figures and the sentences of a result."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from specserve_eval import statistics
from specserve_eval.explanations import explain
from specserve_eval.plan import Plan
from specserve_eval.results import SAME_RESULT, ChangedAnswer, Estimate, GuardResult, TaskResult, Verdict
from specserve_eval.rule import POOLED, LossTest
from specserve_eval.statistics import Tally
from specserve_eval.subject import Item, Subject
from specserve_eval.tasks.task import Task

_MOST_LOST_ITEMS = 20


def scores(plan: Plan, task: Task | None, items: Sequence[Item], candidate: Subject) -> TaskResult:
    """Of one task, or with None, of the labelled tasks pooled."""
    if task is None:
        planned = sum(len(plan.items(task)) for task in plan.labelled)
        return TaskResult(POOLED, "accuracy", len(items), planned, {}, _accuracy(items, candidate))
    outcomes = [candidate.outcomes[item] for item in items]
    metrics = {"candidate": task.aggregate(outcomes)}
    accuracy = _accuracy(items, candidate) if task.is_right_or_wrong else None
    cut_off = {"candidate": sum(outcome.is_cut_off for outcome in outcomes)} if task.is_generated else {}
    return TaskResult(task.name, task.metric, len(items), len(plan.items(task)), metrics, accuracy, cut_off=cut_off)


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
    if after.cut_off:
        after = replace(after, cut_off={"baseline": before.cut_off["candidate"], **after.cut_off})
    if task and task.is_unlabelled and tally:
        same = _share(tally.items - tally.lost, tally.items)
        before, after = replace(before, candidate=Estimate(100.0, 100.0, 100.0)), replace(after, candidate=same)
    if not (test and tally and before.candidate and after.candidate):
        return replace(after, metrics=metrics)
    low, high = statistics.difference_interval(tally)
    if after.metric == SAME_RESULT:
        low, high = after.candidate.low / 100 - 1, after.candidate.high / 100 - 1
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


def lost_items(items: Sequence[Item], baseline: Subject, candidate: Subject) -> list[ChangedAnswer]:
    """The first few."""
    lost = [item for item in items if item.task.difference(baseline.outcomes[item], candidate.outcomes[item]) < 0]
    candidate.write_answers(lost[:_MOST_LOST_ITEMS])
    return changed_answers(lost[:_MOST_LOST_ITEMS], baseline, candidate)


def changed_answers(items: Sequence[Item], baseline: Subject, candidate: Subject) -> list[ChangedAnswer]:
    """Of changed items. Those that became wrong first, then those that became right, then the rest."""
    changed = []
    for item in items:
        before, after = baseline.outcomes[item], candidate.outcomes[item]
        answers = baseline.answer(item), candidate.answer(item)
        difference = item.task.difference(before, after)
        changed.append(ChangedAnswer(item.task.name, before.prompt, before.expected, *answers, difference))
    return sorted(changed, key=lambda change: (not change.difference, change.difference))


def reasons(
    verdict: Verdict, tasks: Sequence[TaskResult], guards: Sequence[GuardResult], withheld: Collection[str] = ()
) -> list[str]:
    """What gave the verdict. `withheld` are tests whose verdicts a guard has set aside, and explains."""
    found = [_of_task(task) for task in tasks if task.verdict == verdict and task.name not in withheld]
    if verdict == Verdict.PASS:
        beyond = [explain(guard) for guard in guards if abs(guard.estimate.value) > guard.limit]
        return [*found, "No guard tripped.", *beyond]
    found += [explain(guard) for guard in guards if guard.verdict == verdict]
    if verdict == Verdict.INCONCLUSIVE and not any(task.verdict for task in tasks):
        found.append("No task is right or wrong, and a PASS needs one.")
    return found


def _accuracy(items: Sequence[Item], subject: Subject) -> Estimate:
    return _share(sum(subject.outcomes[item].score or 0 for item in items), len(items))


def _share(count: int, total: int) -> Estimate:
    low, high = statistics.accuracy_interval(count, total)
    return Estimate(100 * count / total, 100 * low, 100 * high)


def _of_task(task: TaskResult) -> str:
    what, limit = "loss", f"{task.margin:g} points"
    if task.metric == SAME_RESULT:
        what, limit = "share of changed results", f"{task.margin:g}%"
    if task.verdict != Verdict.INCONCLUSIVE:
        return (
            f"The {what} on {task.name} is shown to be {'below' if task.verdict == Verdict.PASS else 'above'} {limit}."
        )
    more = "no number would, if it stays on the margin"
    if task.items_to_decide and task.difference and task.margin:
        # A FAIL can come from fewer items than the least that a PASS takes.
        likely = Verdict.PASS if task.difference.value > -task.margin else Verdict.FAIL
        more = f"about {task.items_to_decide} would probably give a {likely}, if the others are like these"
    return f"{task.items} items of {task.name} do not show whether the {what} is below {limit}; {more}."
