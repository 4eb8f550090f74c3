"""A task of lm-eval's."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.samplers import ContextSampler, FirstNSampler
from lm_eval.models.utils import normalize_gen_kwargs

from specserve.config.checks import refuse_unknown
from specserve.errors import ConfigError, GateError
from specserve_eval.fingerprint import digest
from specserve_eval.lm import DEFAULT_REPLY_TOKENS
from specserve_eval.settings import TaskSpec
from specserve_eval.tasks.task import Outcome, Task, blaming, chance_of_guessing

HISTORY = "specserve_history"  # in an item of a user's file: the messages before its question, as JSON
_RIGHT_OR_WRONG = ("acc", "acc_norm", "exact_match")
_GRADED = re.compile(r".*perplexity|bits_per_byte|f1|mcc|brier_score|likelihood|ter|(bleu|chrf|rouge).*")


class LmEvalTask(Task):
    """The members of an lm-eval group count as one task: apart, each would be too small to show anything."""

    def __init__(self, name: str, members: Sequence[Any], spec: TaskSpec, is_chat: bool) -> None:
        if members[0].OUTPUT_TYPE == "generate_until":
            options = normalize_gen_kwargs(members[0].config.generation_kwargs or {}, DEFAULT_REPLY_TOKENS)
            self.usual_max_tokens = options["max_gen_toks"]
        for member in members:
            _prepare(member, spec)
        self._first = members[0]
        self.is_generated = self._first.OUTPUT_TYPE == "generate_until"
        self.has_choices = self._first.OUTPUT_TYPE == "multiple_choice"
        metrics = list(self._first.aggregation())
        default = min(metrics, key=lambda metric: (metric not in _RIGHT_OR_WRONG, bool(_GRADED.fullmatch(metric))))
        self.metric = _one_of(f"metric of {name}", spec.metric or default, metrics)
        filters = [entry["name"] for entry in self._first.config.filter_list or ()] or ["none"]
        self.filter = _one_of(f"filter of {name}", spec.filter or filters[0], filters)
        self.is_right_or_wrong = not _GRADED.fullmatch(self.metric)
        self._right_value = 0 if self._first.higher_is_better().get(self.metric) is False else 1

        self._docs = [(member, doc) for member in members for doc in member.eval_docs]
        super().__init__(name, spec, is_chat, [digest(doc) for _, doc in self._docs])
        first_requests = [request.args for request in self.requests(0, None)]
        self.digest = digest([self.data_digest, first_requests, self.metric, self.filter, is_chat])
        texts = [[part for part in arguments if isinstance(part, str)] for arguments in first_requests]
        self.content_digest = digest([self.data_digest, texts, self.metric, self.filter, is_chat])

    def chance(self, indexes: Sequence[int]) -> float:
        docs = [self._docs[index] for index in indexes]
        with blaming(self.name):
            if self.has_choices:
                return sum(1 / len(member.doc_to_choice(doc)) for member, doc in docs) / len(docs)
            return chance_of_guessing([str(member.doc_to_target(doc)) for member, doc in docs])

    def requests(self, index: int, render_chat: Callable[..., str] | None) -> list[Instance]:
        member, doc = self._docs[index]
        template, history = render_chat if self.is_chat else None, json.loads(doc.get(HISTORY) or "[]")
        if template and history:
            template = partial(_after_history, template, history)
        opening = "" if template else "".join(f"{message['content']}\n\n" for message in history)
        chat = {"apply_chat_template": template is not None, "chat_template": template}
        with blaming(f"{self.name} (item {index + 1})"):
            member.set_fewshot_seed(index)  # or the examples would depend on the items before
            if isinstance(sampler := getattr(member, "sampler", None), _OtherItems):
                sampler.item = doc
            context = member.fewshot_context(
                doc,
                num_fewshot=member.config.num_fewshot or 0,
                fewshot_as_multiturn=template is not None,
                gen_prefix=member.doc_to_prefix(doc),
                **chat,
            )
            context = opening + context if opening else context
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


def _after_history(render_chat: Callable[..., str], history: list[Any], messages: list[Any], **options: Any) -> str:
    return render_chat([*history, *messages], **options)


class _OtherItems:
    """A sampler of examples that never gives an item its own answer. lm-eval's does, if no split is named for them."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.item: Any = None

    def sample(self, n: int, **_: Any) -> Any:
        return self._sampler.sample(n=n, eval_doc=self.item)

    def set_rnd(self, seed: int | None) -> None:
        self._sampler.set_rnd(seed)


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
    if hasattr(member, "sampler"):
        member.sampler = _OtherItems(member.sampler)


def _one_of(what: str, asked: str, known: list[str]) -> str:
    by_case = {name.lower(): name for name in known}
    refuse_unknown(what, [asked.lower()], by_case)
    return by_case[asked.lower()]
