"""Checks of the sampler and the logprobs, with a request for each sampling parameter."""

import random
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from specserve.kernel_checks.harness import Check, Harness, Run, read_table, require_close, seeded, write_table
from specserve_kernels import records
from specserve_kernels.batch import Batch, Span
from specserve_kernels.errors import KernelError
from specserve_kernels.ops import Backend
from specserve_kernels.persistent_batch import Capacity, PersistentBatch
from specserve_kernels.records import Records
from specserve_kernels.reference.backend import ReferenceBackend
from specserve_kernels.sampling import LogitBias, SamplingRule, mask_size

_HISTORY, _PROMPT = 24, 8  # tokens
_CONFIDENCE_TOLERANCE, _LOGPROB_TOLERANCE = 1e-3, 2e-5
_LEAST_CONFIDENCE = 1e-6  # of a runner-up that is compared; a lower one may be 0 in FP32
# The requests that are special beyond their rule.
_WITH_PATH, _CONSTRAINED, _IN_PROMPT = 5, 7, 8


def _rules(best: list[list[int]]) -> list[SamplingRule]:
    """`best` has each request's likeliest tokens. Penalties and bans are aimed at those, so that they decide."""
    rules = [
        SamplingRule(num_logprobs=records.MAX_LOGPROBS),
        SamplingRule(temperature=1.0, num_logprobs=0),
        SamplingRule(temperature=6.0, top_k=20),
        SamplingRule(temperature=2.0, top_p=0.05),
        SamplingRule(temperature=6.0, min_p=0.6),
        SamplingRule(repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=0.3),
        SamplingRule(bias=LogitBias({best[6][0]: -9.0, best[6][-1]: 2.5}), early_banned=best[6][1:3], banned_until=99),
        SamplingRule(temperature=0.7, top_k=50, top_p=0.9),
        SamplingRule(prompt_length=_HISTORY + 1, num_prompt_logprobs=5),
    ]
    rng = random.Random(0)
    return [replace(rule, key=rng.getrandbits(64), prompt_length=rule.prompt_length or _PROMPT) for rule in rules]


class _Requests:
    """On one backend. The outputs of a step repeat the requests in turn."""

    def __init__(self, backend: Backend, capacity: Capacity, max_num_logits: int, logits: torch.Tensor) -> None:
        self._backend, self._distinct = backend, logits.to(backend.device)
        self.batch = Batch(PersistentBatch(backend, capacity), capacity.max_num_tokens)
        self.logits = backend.activations(backend.index(max_num_logits), logits.shape[1])
        self._best = logits[:, : capacity.vocab].topk(min(capacity.vocab, 8)).indices.tolist()
        self.rules = _rules(self._best)

    def admit(self) -> None:
        state, count, rng = self.batch.state, len(self.rules), random.Random(0)
        for row, rule in enumerate(self.rules):
            state.add_request(row, rng.choices(self._best[row][1:], k=_HISTORY + 1), 0, rule)
        state.flush()
        step, entries = np.zeros(1, records.STEP), np.zeros(count, records.ENTRY)
        step["num_ranks"], entries["is_constrained"][_CONSTRAINED] = records.MAX_RANKS, 1
        state.load_step(step, entries)
        allowed = rng.getrandbits(state.capacity.vocab) & ~(1 << self._best[_CONSTRAINED][0])
        allowed |= 1 << self._best[_CONSTRAINED][-1]
        state.load_masks(np.zeros(count, np.int64), [allowed.to_bytes(mask_size(state.capacity.vocab), "little")])
        self.batch.load([Span(row, 0, 0) for row in range(count)])

        outputs = np.zeros(len(self.logits.data), records.OUTPUT)
        outputs["span"] = np.arange(len(outputs)) % count
        outputs["position"] = outputs["num_history"] = _HISTORY
        if state.capacity.max_depth:  # its likeliest token is a draft token, which the penalties must count too
            nodes = np.zeros((count, state.max_nodes), records.NODE)
            nodes["token"][_WITH_PATH, 1], nodes["depth"][_WITH_PATH, 1] = self._best[_WITH_PATH][0], 1
            write_table(self._backend, state.nodes, nodes)
            outputs["node"][_WITH_PATH::count], outputs["position"][_WITH_PATH::count] = 1, _HISTORY + 1
        write_table(self._backend, self.batch.output_records, outputs)

    def results(self, count: int, run: Run) -> tuple[Records, Records]:
        """The choices and the scores of so many outputs."""
        self.logits.data[:count] = self._distinct[torch.arange(count) % len(self.rules)]
        self.logits.index.set(range(count))
        self.batch.choices.data.zero_()
        self.batch.scores.data.zero_()
        run()
        return read_table(self._backend, self.batch.choices, count), read_table(self._backend, self.batch.scores, count)

    def sample(self, is_draft: bool, uses_masks: bool, ops: Backend) -> None:
        ops.step_ops.sample(self.logits, self.batch, is_draft, uses_masks)
        if not is_draft:
            ops.step_ops.score(self.logits, self.batch)


def sampler_check(width: int, is_draft: bool = False, uses_masks: bool = True) -> Check:
    """`width` is that of the logits, whose padding is beyond the harness's vocabulary."""
    name = "sampler for drafts" if is_draft else "sampler and logprobs"
    masks = "" if uses_masks else ", without masks"
    return Check(f"{name}: {width} logits{masks}", partial(_check_sampler, width, is_draft, uses_masks))


def _check_sampler(width: int, is_draft: bool, uses_masks: bool, harness: Harness) -> float:
    count, capacity = _IN_PROMPT + 1, harness.capacity
    logits = 3 * torch.randn(count, width, generator=seeded())
    logits[0, capacity.vocab // 2] = logits[0].max()  # a tie
    logits[:, capacity.vocab :] += 9  # padding, which must never win
    small = capacity._replace(num_requests=count, max_length=2 * _HISTORY, max_num_tokens=count, max_blocks=1)
    own = _Requests(harness.backend, capacity, harness.max_num_logits, logits)
    reference = _Requests(ReferenceBackend(), small, count, logits)
    launchers = harness.capture(partial(own.sample, is_draft, uses_masks), own.logits.index)
    own.admit()
    reference.admit()

    choices, scores = own.results(count, launchers.recorded)
    expected = reference.results(count, partial(reference.sample, is_draft, uses_masks, ReferenceBackend()))
    errors = [_compare_choices(own.rules, choices, expected[0])]
    if not is_draft:
        errors.append(_compare_scores(own.rules, scores, expected[1]))
    for outputs, run, where in harness.runs(launchers, harness.max_num_logits):
        for actual, distinct in zip(own.results(outputs, run), (choices, scores), strict=True):
            if actual.tobytes() != distinct[np.arange(outputs) % count].tobytes():
                raise KernelError(f"a token or its logprobs change {where}")
    return max(errors)


def _compare_choices(rules: list[SamplingRule], actual: Records, expected: Records) -> float:
    is_compared = expected["confidence"] > _LEAST_CONFIDENCE
    has_top_p = np.array([rule.top_p < 1 for rule in rules])
    is_compared[has_top_p, 1:] = False  # with top-p, a backend owes only the winner
    if (is_wrong := is_compared & (actual["token"] != expected["token"])).any():
        own, wanted = actual["token"][is_wrong][0], expected["token"][is_wrong][0]
        raise KernelError(f"it samples token {own} for test request {is_wrong.nonzero()[0][0]}, and torch {wanted}")
    is_compared[has_top_p] = False
    own, wanted = (torch.tensor(choices["confidence"][is_compared]) for choices in (actual, expected))
    return require_close(own, wanted, _CONFIDENCE_TOLERANCE, "a token's confidence")


def _compare_scores(rules: list[SamplingRule], actual: Records, expected: Records) -> float:
    errors = []
    for row, rule in enumerate(rules):
        num_top = rule.num_prompt_logprobs if row == _IN_PROMPT else rule.num_logprobs
        if num_top is None:
            continue
        pair = actual[row], expected[row]
        own, wanted = ([score["token"], score["rank"], *score["top_tokens"][:num_top]] for score in pair)
        if own != wanted:
            raise KernelError(f"its logprobs for test request {row} list other tokens or ranks than torch's")
        # Beside a constant, so that the tolerance is an absolute one where all logprobs are near 0.
        logprobs = [torch.tensor([10.0, score["logprob"], *score["top_logprobs"][:num_top]]) for score in pair]
        errors.append(require_close(logprobs[0], logprobs[1], _LOGPROB_TOLERANCE, "a logprob"))
    return max(errors)
