"""An lm-eval task, taken item by item, so that two models can be paired on any part of it."""

import math
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.samplers import ContextSampler, FirstNSampler

from specserve.config.checks import refuse_unknown
from specserve.errors import ConfigError, GateError
from specserve_eval.fingerprint import digest
from specserve_eval.settings import TaskSpec

_RIGHT_OR_WRONG = ("acc", "acc_norm", "exact_match")
_GRADED = re.compile(r".*perplexity|bits_per_byte|f1|mcc|brier_score|likelihood|ter|(bleu|chrf|rouge).*")
# With so few different answers, each expected several times, a generated one can be right by chance.
_FEW_ANSWERS, _SEVERAL_TIMES = 10, 5


@contextmanager
def blaming(task: str) -> Iterator[None]:
    """A task's definition is code, and its data anything, so it may raise anything."""
    try:
        yield
    except (ConfigError, GateError):
        raise
    except Exception as error:
        raise GateError(f"cannot use the task {task}: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Outcome:
    """One model on one item."""

    score: int | None  # 1 or 0; None where the task is not right or wrong
    metrics: dict[str, Any]
    prompt: str
    answer: str | None  # None where scoring shows only that the model would not write the expected one
    expected: str


class Task:
    """The members of an lm-eval group count as one task: apart, each would be too small to show anything."""

    def __init__(self, name: str, members: Sequence[Any], spec: TaskSpec, is_chat: bool) -> None:
        self.name, self.is_chat = name, is_chat
        for member in members:
            _prepare(member, spec)
        self._first = members[0]
        self.is_generated: bool = self._first.OUTPUT_TYPE == "generate_until"
        self.has_choices: bool = self._first.OUTPUT_TYPE == "multiple_choice"
        metrics = list(self._first.aggregation())
        default = min(metrics, key=lambda metric: (metric not in _RIGHT_OR_WRONG, bool(_GRADED.fullmatch(metric))))
        self.metric = _one_of(f"metric of {name}", spec.metric or default, metrics)
        filters = [entry["name"] for entry in self._first.config.filter_list or ()] or ["none"]
        self.filter = _one_of(f"filter of {name}", spec.filter or filters[0], filters)
        self.is_right_or_wrong = not _GRADED.fullmatch(self.metric)
        self._right_value = 0 if self._first.higher_is_better().get(self.metric) is False else 1

        self._docs = [(member, doc) for member in members for doc in member.eval_docs]
        self.item_digests = [digest(doc) for _, doc in self._docs]
        self.data_digest = digest(self.item_digests)
        # The order follows from the data alone, so no change of model or margin draws a luckier sample.
        self.order = list(range(len(self._docs)))
        random.Random(self.data_digest).shuffle(self.order)
        self.max_items = spec.max_items
        first_requests = [request.args for request in self.requests(0, None)]
        self.digest = digest([self.data_digest, first_requests, self.metric, self.filter, is_chat])

    def chance(self, indexes: Sequence[int]) -> float:
        """The accuracy of guessing."""
        docs = [self._docs[index] for index in indexes]
        with blaming(self.name):
            if self.has_choices:
                return sum(1 / len(member.doc_to_choice(doc)) for member, doc in docs) / len(docs)
            answers = len({str(member.doc_to_target(doc)).casefold() for member, doc in docs})
        return 1 / answers if 2 <= answers <= min(_FEW_ANSWERS, len(docs) / _SEVERAL_TIMES) else 0.0

    def requests(self, index: int, render_chat: Callable[..., str] | None) -> list[Instance]:
        member, doc = self._docs[index]
        template = render_chat if self.is_chat else None
        chat = {"apply_chat_template": template is not None, "chat_template": template}
        with blaming(f"{self.name} (item {index + 1})"):
            member.set_fewshot_seed(index)  # or the examples would depend on the items before
            context = member.fewshot_context(
                doc,
                num_fewshot=member.config.num_fewshot or 0,
                fewshot_as_multiturn=template is not None,
                gen_prefix=member.doc_to_prefix(doc),
                **chat,
            )
            made = member.construct_requests(doc=doc, ctx=context, metadata=(member.config.task, index, 1), **chat)
        return made if isinstance(made, list) else [made]

    def outcome(self, index: int, answered: list[Instance]) -> Outcome:
        member, doc = self._docs[index]
        with blaming(f"{self.name} (item {index + 1})"):
            member._instances = answered  # the only way to hand requests to a task's filters
            member.apply_filters()
            metrics = member.process_results(doc, [request.filtered_resps[self.filter] for request in answered])
            score = metrics[self.metric] if self.is_right_or_wrong else None
            if self.is_right_or_wrong and not (np.isscalar(score) and score in (0, 1)):
                raise GateError(
                    f"the metric {self.metric} of {self.name} gave {score!r} on item {index + 1}; "
                    "the gate needs one that is 1 or 0, so choose another in a gate file"
                )
            is_right = None if score is None else int(score == self._right_value)
            return Outcome(is_right, metrics, *self._in_words(member, doc, answered))

    def aggregate(self, outcomes: Sequence[Outcome]) -> dict[str, float | None]:
        """Every metric of the task, as lm-eval reports it. None stands for a value that is not finite."""
        values = defaultdict(list)
        for outcome in outcomes:
            for metric, value in outcome.metrics.items():
                values[metric].append(value)
        totals: dict[str, float | None] = {}
        for metric, combine in self._first.aggregation().items():
            if metric in values:
                with blaming(self.name):
                    try:
                        total = float(combine(values[metric]))
                    except OverflowError:  # the perplexity of a ruined model
                        total = math.inf
                totals[metric] = total if math.isfinite(total) else None
        return totals

    def _in_words(self, member: Any, doc: dict[str, Any], answered: list[Instance]) -> tuple[str, str | None, str]:
        """The item without its examples, the model's answer, and the expected one."""
        question, target = member.doc_to_text(doc), member.doc_to_target(doc)
        responses = [request.resps[0] for request in answered]
        if member.OUTPUT_TYPE == "multiple_choice":
            choices = member.doc_to_choice(doc)
            per_character = self.metric == "acc_norm"
            likelihoods = [
                likelihood / (max(1, len(choice)) if per_character else 1)
                for choice, (likelihood, _) in zip(choices, responses, strict=False)
            ]
            if isinstance(question, int):  # the choices are contexts, and share their ending
                question, target = f"... {target}", question
            expected = choices[target] if isinstance(target, int) and target < len(choices) else target
            return str(question), choices[int(np.argmax(likelihoods))], str(expected)
        if member.OUTPUT_TYPE == "loglikelihood":
            return str(question), str(target) if responses[0][1] else None, str(target)
        if member.OUTPUT_TYPE == "generate_until":
            return str(question), responses[0], " | ".join(map(str, target if isinstance(target, list) else [target]))
        return "", "", ""


def _prepare(member: Any, spec: TaskSpec) -> None:
    name = member.config.task
    if getattr(member, "UNSAFE_CODE", False) or getattr(member, "MULTIMODAL", False) or member.config.repeats != 1:
        raise GateError(f"the task {name} runs the model's code, has images or sound, or repeats; the gate does none")
    if spec.num_fewshot is not None:
        member.set_config("num_fewshot", spec.num_fewshot)
    if spec.max_tokens is not None:
        if member.OUTPUT_TYPE != "generate_until":
            raise ConfigError(f"the task {name} generates nothing, so it takes no max_tokens")
        member.set_config("generation_kwargs", {"max_gen_toks": spec.max_tokens}, update=True)
    if type(getattr(member, "sampler", None)) is ContextSampler:
        member.sampler = FirstNSampler(member.sampler.fewshot_docs())  # so that all items share one cached prefix


def _one_of(what: str, asked: str, known: list[str]) -> str:
    by_case = {name.lower(): name for name in known}
    refuse_unknown(what, [asked.lower()], by_case)
    return by_case[asked.lower()]
