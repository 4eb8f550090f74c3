"""Two checks beside accuracy, for harm that a task can miss: the KL from the baseline, and the length of answers."""

import json
import math
from collections.abc import Iterator, Sequence

import numpy as np
import safetensors.torch
import torch

from specserve.engine.logits import next_token_logits
from specserve.errors import GateError
from specserve_eval import guard_text
from specserve_eval.divergence import Sketch, divergence, sketch
from specserve_eval.guard_text import Document
from specserve_eval.plan import Plan
from specserve_eval.results import CUT_OFF_UNIT, KL_UNIT, LENGTH_UNIT, Estimate, GuardResult, Verdict
from specserve_eval.statistics import FINAL_ALPHA
from specserve_eval.subject import Subject
from specserve_eval.tasks.task import Outcome, unanswered_percent

_RESAMPLES = 2000
_MOST_DRAWS = 1 << 22  # at a time


class Guards:
    """Making it does the baseline's share of the work, and `check` does a candidate's."""

    def __init__(self, plan: Plan, baseline: Subject) -> None:
        self._plan, self._baseline, settings = plan, baseline, plan.settings
        self._answers = guard_text.write_answers(baseline, settings.guard_prompts, plan.context)
        self._documents = guard_text.documents(baseline, self._answers, settings.long_document_tokens, plan.context)
        if plan.own_text:
            self._documents += guard_text.own_documents(baseline, plan.own_text, plan.context)
        # Each of the user's texts has a guard of its own, so that none can hide a loss on another.
        self._own_guards = {"own": plan.own_text.guard_name} if plan.own_text else {}
        for task in (task for task in plan.tasks if task.is_unlabelled):
            baseline.score(items := plan.items(task)[: settings.guard_samples], plan.total)
            if documents := guard_text.task_documents(baseline, f"task {task.name}", items):
                self._documents += documents
                self._own_guards[documents[0].kind] = f"KL in {task.name}"
        for document in self._pending(baseline, "sketch"):
            summary, logprob = sketch(_logits(baseline, document), document.tokens[document.scored_from :])
            if math.isnan(logprob):
                raise GateError(f"the baseline {baseline.identity.model} gives logits that are not numbers")
            summary["total"] = torch.tensor(logprob, dtype=torch.float64)
            baseline.remember(self._question("sketch", document), safetensors.torch.save(summary))

    def check(self, candidate: Subject) -> tuple[list[GuardResult], dict[str, float | None]]:
        """The guards' results, and each model's perplexity on the passages."""
        settings = self._plan.settings
        answers = guard_text.write_answers(candidate, settings.guard_prompts, self._plan.context)
        if [answer.prompt for answer in answers] != [answer.prompt for answer in self._answers]:
            raise GateError(differing_prompts(candidate, self._baseline, "the guards"))
        for document in self._pending(candidate, "divergence"):
            following = document.tokens[document.scored_from :]
            sums = divergence(self._sketch(document), _logits(candidate, document), following)
            candidate.remember(self._question("divergence", document), json.dumps(sums).encode())

        documents = self._documents
        stored = [candidate.recall(self._question("divergence", document)) for document in documents]
        kl, logprobs = np.array([json.loads(sums or b"") for sums in stored]).T
        tokens = np.array([len(document.tokens) - document.scored_from for document in documents])
        kinds = np.array([document.kind for document in documents])
        own = np.array([float(self._sketch(document)["total"]) for document in documents])
        perplexity = {
            role: _perplexity(totals[kinds == "passage"].sum(), tokens[kinds == "passage"].sum())
            for role, totals in (("baseline", own), ("candidate", logprobs))
        }
        before, after = ([answer.text for answer in written] for written in (self._answers, answers))
        length = length_guard("answer length", before, after, settings.max_length_change)
        bundled = ~np.isin(kinds, list(self._own_guards))
        guards = [kl_guard(kl[bundled], tokens[bundled], kinds[bundled], settings.max_kl), length]
        for kind, name in self._own_guards.items():
            chosen = kinds == kind
            guards.append(kl_guard(kl[chosen], tokens[chosen], kinds[chosen], settings.max_kl, name))
        return guards, perplexity

    def _sketch(self, document: Document) -> Sketch:
        return safetensors.torch.load(self._baseline.recall(self._question("sketch", document)) or b"")

    def _question(self, kind: str, document: Document) -> list[object]:
        return [kind, self._baseline.identity.fingerprint, document]

    def _pending(self, subject: Subject, kind: str) -> Iterator[Document]:
        pending = [document for document in self._documents if subject.recall(self._question(kind, document)) is None]
        if pending:
            subject.model  # noqa: B018  loading has a progress bar of its own
            total, left = (sum(len(document.tokens) for document in some) for some in (self._documents, pending))
            with subject.stage.progress(f"{subject.name}: guard tokens", total - left, total) as advance:
                for document in pending:
                    yield document
                    advance(len(document.tokens))


def differing_prompts(candidate: Subject, baseline: Subject, where: str) -> str:
    return (
        f"{candidate.identity.model} and {baseline.identity.model} get different prompts in {where}, "
        "so they cannot be paired: their tokenizers or chat templates differ"
    )


def kl_guard(kl: np.ndarray, tokens: np.ndarray, kinds: np.ndarray, limit: float, name: str = "KL") -> GuardResult:
    """By document: its summed KL, its tokens and its kind. It holds only if the whole interval is within the limit."""
    found = _ratio(kl, tokens, kinds)
    estimate = Estimate(*(max(0.0, bound) for bound in (found.value, found.low, found.high)))
    undecided = Verdict.FAIL if estimate.value > limit else Verdict.INCONCLUSIVE
    return GuardResult(name, estimate, limit, KL_UNIT, Verdict.PASS if estimate.high <= limit else undecided)


def length_guard(name: str, baseline: Sequence[str], candidate: Sequence[str], limit: float) -> GuardResult:
    """Answers part ways by chance and then differ in length, so it trips only if the whole interval is outside."""
    before, after = (np.array([len(text) + 1 for text in texts]) for texts in (baseline, candidate))  # with its end
    change = _ratio(100.0 * (after - before), before, np.zeros(len(before)))
    verdict = Verdict.FAIL if change.low > limit or change.high < -limit else Verdict.PASS
    return GuardResult(name, change, limit, LENGTH_UNIT, verdict)


def cut_off_guard(task: str, baseline: Sequence[Outcome], candidate: Sequence[Outcome], limit: float) -> GuardResult:
    """Replies that end before their answer count alike for any two models, so they show nothing."""
    high = max(map(unanswered_percent, (baseline, candidate)))
    verdict = Verdict.PASS if high <= limit else Verdict.INCONCLUSIVE
    return GuardResult(f"cut-off replies in {task}", Estimate(high, high, high), limit, CUT_OFF_UNIT, verdict)


def _ratio(numerators: np.ndarray, denominators: np.ndarray, kinds: np.ndarray) -> Estimate:
    """Of the sums, with a bootstrap interval. Each kind is resampled by itself, as their mix is fixed."""
    random, pairs = np.random.default_rng(0), np.stack([numerators, denominators], axis=1).astype(float)
    sums = np.zeros((_RESAMPLES, 2))
    for kind in np.unique(kinds):
        own = pairs[kinds == kind]
        for part in np.array_split(sums, 1 + _RESAMPLES * len(own) // _MOST_DRAWS):
            part += own[random.integers(len(own), size=(len(part), len(own)))].sum(axis=1)
    low, high = np.quantile(sums[:, 0] / sums[:, 1], [FINAL_ALPHA, 1 - FINAL_ALPHA]).tolist()
    value = float(numerators.sum() / denominators.sum())
    return Estimate(value, min(low, value), max(high, value))


def _logits(subject: Subject, document: Document) -> Iterator[torch.Tensor]:
    for rows in next_token_logits(subject.model.engine, document.tokens[:-1], document.scored_from - 1, subject.lora):
        yield rows[:, : subject.plan.checkpoint.num_tokens]


def _perplexity(logprob: float, tokens: int) -> float | None:
    return math.exp(-logprob / tokens) if -logprob / tokens < 700 else None
