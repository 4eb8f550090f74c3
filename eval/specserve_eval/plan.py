"""What will be asked, and in which order. It is fixed before the candidate answers anything."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from specserve.errors import GateError
from specserve.server.settings import ChatSettings
from specserve_eval import guard_text, statistics
from specserve_eval.fingerprint import digest
from specserve_eval.front_end import FrontEnd
from specserve_eval.outlook import with_labels, without_labels
from specserve_eval.own_text import OwnText
from specserve_eval.rule import POOLED, ChangeTest, Rule
from specserve_eval.settings import GateSettings, TaskSpec
from specserve_eval.statistics import EARLY_ALPHA, FINAL_ALPHA
from specserve_eval.subject import Item, Subject
from specserve_eval.tasks import load_tasks, retrieval
from specserve_eval.tasks.request_task import RequestTask
from specserve_eval.tasks.task import Task, unanswered_percent

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT = 8192
# An optional task on which the baseline has not beaten chance by then is not worth more time.
_OPTIONAL_TASK_ITEMS = 200
_BUDGETS_IN_A_TEXT = 4  # or the gate might never see a token evicted


@dataclass(frozen=True)
class Plan:
    settings: GateSettings
    tasks: list[Task]
    optional: list[Task]
    context: int
    left_out: dict[str, str] = field(default_factory=dict)  # optional tasks, and why
    own_text: OwnText | None = None
    chat: ChatSettings = field(default_factory=ChatSettings)
    tried: list[Task] = field(default_factory=list)  # those that were left out

    @classmethod
    def make(cls, settings: GateSettings, subjects: Sequence[Subject]) -> Self:
        first, budget = subjects[0], max(subject.config.kv_budget or 0 for subject in subjects)
        settings = replace(
            settings, long_document_tokens=max(settings.long_document_tokens, _BUDGETS_IN_A_TEXT * budget)
        )
        positions = min(subject.positions for subject in subjects)
        context = first.config.max_model_len or default_context(settings, positions)
        if context < min(2 * budget, positions):
            raise GateError(
                f"max_model_len {context} is too short to judge a kv_budget of {budget}; give at least twice that"
            )
        for subject in subjects:
            rope = subject.plan.checkpoint.model_config.rope
            # All are scored with one context, and that would choose another rope than the one that is to be judged.
            if (rope.longer or rope.is_longer) and subject.config.max_model_len != first.config.max_model_len:
                raise GateError(f"the rope of {subject.name} depends on max_model_len, so give all models the same")
        specs = settings.all_tasks
        # Short items cannot show what a lossy cache forgets.
        has_lossy_cache = budget or any(subject.plan.kv_dtype.itemsize == 1 for subject in subjects)
        length = min(settings.long_document_tokens, context)
        if (
            has_lossy_cache
            and length >= retrieval.SHORTEST
            and all(spec.name.lower() != retrieval.NAME for spec in specs)
        ):
            specs.append(TaskSpec(retrieval.NAME))
        tasks = load_tasks(
            specs,
            settings.data_dir,
            first.tokenizer.has_chat_template,
            lambda: retrieval.load(guard_text.passages(), first.tokenizer, length),
            settings.max_tokens,
        )
        for subject in subjects:
            subject.prepare(context, any(task.has_choices for task in tasks))
        own_text, chat = None, first.stage.chat
        if source := settings.guard_text:
            own_text = OwnText.read(source, settings.guard_samples, first.plan.checkpoint, context, chat)
        check_requests(tasks, settings, first.front_end)
        return cls(settings, tasks, tasks[len(settings.tasks) :], context, own_text=own_text, chat=chat)

    @property
    def judged(self) -> list[Task]:
        return [task for task in self.tasks if task.is_judged]

    @property
    def labelled(self) -> list[Task]:
        return [task for task in self.tasks if task.is_right_or_wrong]

    def new_rule(self) -> Rule:
        unlabelled = [task.name for task in self.tasks if task.is_unlabelled]
        margin, max_changed = self.settings.margin / 100, self.settings.max_changed / 100
        least = {retrieval.NAME: self.settings.retrieval_margin / 100} if self._has_optional_retrieval else {}
        return Rule([task.name for task in self.labelled], margin, unlabelled, max_changed, least)

    @property
    def _has_optional_retrieval(self) -> bool:
        return any(task.name == retrieval.NAME and task in self.optional for task in self.tasks)

    @property
    def total(self) -> int:
        return sum(len(self.items(task)) for task in self.tasks)

    def items(self, task: Task) -> list[Item]:
        return [Item(task, number) for number in task.order[: _most_items(task, self.settings)]]

    def in_batches(self, items: Sequence[Item]) -> list[Sequence[Item]]:
        size = self.settings.batch_items
        return [items[start : start + size] for start in range(0, len(items), size)]

    @cached_property
    def batches(self) -> list[Sequence[Item]]:
        """The judged tasks' items, mixed at random. The gate looks after each batch."""
        tasks = sorted(self.judged, key=lambda task: task.data_digest)
        turns = [task for task in tasks for _ in self.items(task)]
        random.Random(digest([task.data_digest for task in tasks])).shuffle(turns)
        queues = {task: iter(self.items(task)) for task in tasks}
        return self.in_batches([next(queues[task]) for task in turns])

    def describe(self, *subjects: Subject) -> dict[str, Any]:
        settings = self.settings
        terms = {
            "tasks": {task.name: self._describe_task(task) for task in self.tasks},
            "left_out": self.left_out,
            "margin": settings.margin,
            "batch_items": settings.batch_items,
            "max_kl": settings.max_kl,
            "max_length_change": settings.max_length_change,
            "guard_prompts": settings.guard_prompts,
            "long_document_tokens": min(settings.long_document_tokens, self.context),
            "context": self.context,
        }
        if self._has_optional_retrieval:
            terms["retrieval_margin"] = settings.retrieval_margin
        if self.tried:
            terms["left_out_tasks"] = {task.name: self._describe_task(task) for task in self.tried}
        if self.own_text:
            terms["guard_text"] = self.own_text.describe()
        if has_unlabelled := any(task.is_unlabelled for task in self.tasks):
            terms["max_changed"] = settings.max_changed
        if self.own_text or has_unlabelled:
            terms["guard_samples"] = settings.guard_samples
        if any(task.is_generated for task in self.judged):
            terms["max_cut_off"] = settings.max_cut_off
        if any(task.needs_parsers for task in self.tasks):
            terms["parsers"] = {name: getattr(self.chat, name) for name in ("reasoning_parser", "tool_call_parser")}
        return {"id": digest([terms, [subject.identity.fingerprint for subject in subjects]])[:16], **terms}

    def _describe_task(self, task: Task) -> dict[str, Any]:
        return {
            "metric": task.metric,
            "filter": task.filter,
            "chat": task.is_chat,
            "items": len(self.items(task)),
            "sha256": task.digest,
            "available": len(task.order),
            "options": task.spec.options(),
            "source": task.source,
            "content_sha256": task.content_digest,
            "usual_max_tokens": task.usual_max_tokens,
            "refused": task.num_refused,
            "unlabelled": task.is_unlabelled,
        }

    def outlook(self) -> list[str]:
        """What these items can and cannot show."""
        sizes = {task.name: len(self.items(task)) for task in self.judged}
        sizes[POOLED] = sum(sizes[task.name] for task in self.labelled)
        lines = [
            (without_labels if isinstance(test, ChangeTest) else with_labels)(name, sizes[name], test.margin)
            for name, test in self.new_rule().tests.items()
        ]
        unjudged = [task.name for task in self.tasks if not task.is_judged]
        return lines + [f"{name} is not right or wrong, so it is reported and can give no PASS" for name in unjudged]

    def screened(self, baseline: Subject) -> Self:
        """Refuses a task on which the baseline is not shown to beat chance by its margin: anything would pass it."""
        left_out: dict[str, str] = {}
        for task in self.judged:
            if weakness := (self._silence if task.is_unlabelled else self._weakness)(task, baseline):
                if task not in self.optional or len(left_out) + 1 == len(self.tasks):
                    raise GateError(
                        f"{task.name} cannot judge this model: {weakness}; choose other tasks or more items"
                    )
                logger.warning("Leaving out %s: %s", task.name, weakness)
                left_out[task.name] = weakness
        kept = [task for task in self.tasks if task.name not in left_out]
        return replace(self, tasks=kept, left_out=left_out, tried=[task for task in self.tasks if task not in kept])

    def _silence(self, task: Task, baseline: Subject) -> str | None:
        """Without labels, the test of chance is a model that answers nothing. Cut-off replies have their own guard."""
        baseline.score(items := self.items(task)[: self.settings.batch_items], self.total)
        outcomes = [baseline.outcomes[item] for item in items]
        answered = sum(bool(outcome.result) or outcome.is_unanswered for outcome in outcomes)
        if 100 * answered / len(items) > self.settings.max_changed:
            return None
        what = "called a tool" if task.spec.match == "tool_call" else "gave an answer or a call"
        return f"the baseline {what} for only {answered} of {len(items)} prompts, so a silent model would pass"

    def _lack_of_room(self, items: Sequence[Item], baseline: Subject) -> str | None:
        """An optional task is better left out than left to block every verdict."""
        outcomes = [baseline.outcomes[item] for item in items]
        if unanswered_percent(outcomes) <= self.settings.max_cut_off:
            return None
        unanswered = sum(outcome.is_unanswered for outcome in outcomes)
        return f"max_tokens cut off {unanswered} of the baseline's {len(items)} replies, so raise --max-tokens"

    def _weakness(self, task: Task, baseline: Subject) -> str | None:
        items = self.items(task)[: _OPTIONAL_TASK_ITEMS if task in self.optional else None]
        chance, right, seen = task.chance([item.number for item in items]), 0, 0
        margin = self.new_rule().tests[task.name].margin
        for batch in self.in_batches(items):
            baseline.score(batch, self.total)
            right, seen = right + sum(baseline.outcomes[item].score or 0 for item in batch), seen + len(batch)
            low, high = statistics.accuracy_interval(right, seen, FINAL_ALPHA if seen == len(items) else EARLY_ALPHA)
            if low > chance + margin:
                return self._lack_of_room(items[:seen], baseline) if task in self.optional else None
            if high < chance + margin:
                break
        unanswered = sum(baseline.outcomes[item].is_unanswered for item in items[:seen])
        cut_off = f"; max_tokens cut off {unanswered} of its replies, so raise --max-tokens" if unanswered else ""
        return (
            f"the baseline got {right} of {seen} right, which does not show that it beats chance "
            f"({chance:.0%}) by its margin of {100 * margin:g} points{cut_off}"
        )


def default_context(settings: GateSettings, positions: int) -> int:
    return min(max(DEFAULT_CONTEXT, settings.long_document_tokens), positions)


def _most_items(task: Task, settings: GateSettings) -> int | None:
    return min(filter(None, (task.spec.max_items, settings.max_items)), default=None)


def check_requests(tasks: Sequence[Task], settings: GateSettings, front_end: FrontEnd) -> None:
    """Finds those that the server would refuse, before any is run."""
    for task in tasks:
        if isinstance(task, RequestTask):
            task.check(front_end, _most_items(task, settings))
