"""What goes into the engine and comes out of it. Plain data, so it can cross to another process."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any, Self

from msgspec import Struct

from specserve.checkpoint.sources import TokenizerSource
from specserve.config.limits import Limits
from specserve.config.lora import PinnedAdapter
from specserve.grammar.thinking_budget import ThinkingBudget
from specserve.grammar.token_filter import TokenFilter
from specserve.sampling_params import SamplingParams
from specserve.scheduler.score_table import PromptScores, ScoreTable
from specserve_kernels.sampling import NO_BIAS, LogitBias, TokenScore


@dataclass(frozen=True)
class EngineInfo:
    """What a front end needs in order to check requests in full."""

    folder: Path
    tokenizer: TokenizerSource
    device: str
    limits: Limits
    num_tokens: int
    eos_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]
    prefix_caching: bool
    max_draft_tokens: int
    loras: Mapping[str, PinnedAdapter] = field(default_factory=dict)  # that were loaded at the start, by name
    base_folder: Path | None = None  # if `folder` holds an adapter, that of the model into which it is merged


@dataclass(frozen=True)
class DrafterInfo:
    """The drafter with weights that an engine has."""

    name: str  # for people
    kind: str | None = None  # its label in the metrics; None if there is no such drafter
    # If it has replaced another:
    load_seconds: float | None = None  # in which the requests went on
    pause_seconds: float | None = None


@dataclass(frozen=True)
class Request:
    """Checked, with `params.seed` and `params.max_tokens` filled in.

    What can be large has moved from `params` to a field of its own, in the form that the engine uses. The requests
    of one call share those objects, so they are made, sent and held once.
    """

    id: str
    prompt: Sequence[int]
    params: SamplingParams
    # The first token that `prompt_logprobs` scores. What lies before it can come from the prefix cache.
    scored_from: int = 1
    prediction: Sequence[int] | None = None
    # Requests share cached KV, and draft from each other's text, only within one scope.
    scope: bytes = b""
    priority: int = 0  # the lower, the sooner
    caller: str = ""  # callers take turns in the queue
    grammar: str | None = None  # for llguidance, and tried already
    bias: LogitBias = NO_BIAS
    token_filter: TokenFilter | None = None
    thinking_budget: ThinkingBudget | None = None
    shown_tokens: frozenset[int] = frozenset()  # special ones that a parser must find in the text
    lora: str | None = None  # the name of an adapter that the engine holds
    # For a request that has lost its engine: the choices that had not ended, each with the tokens that it had.
    resumed: Mapping[int, Sequence[int]] | None = None

    @property
    def choices(self) -> Mapping[int, Sequence[int]]:
        return {index: [] for index in range(self.params.n)} if self.resumed is None else self.resumed

    @property
    def num_choices(self) -> int:
        return self.params.n if self.resumed is None else len(self.resumed)


class Update(Struct, gc=False):
    """What one choice gained in one step. A whole reply is its updates, joined.

    Both processes make one for every token, and a Struct is made several times faster than a dataclass.
    """

    request_id: str
    index: int
    tokens: list[int] = []
    text: str = ""
    scores: list[TokenScore] | ScoreTable = []  # one for each token, if asked for
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    error_code: str | None = None  # with the finish reason "error"
    # In a choice's first update only:
    prompt_scores: PromptScores | None = None
    num_cached: int = 0
    # In its last only, if there was a prediction:
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0

    def fail(self, code: str, reason: str) -> None:
        self.finish_reason, self.error_code, self.stop_reason = "error", code, reason

    def absorb(self, later: "Update") -> None:
        self.tokens += later.tokens
        self.text += later.text
        self.scores.extend(later.scores)
        self.finish_reason, self.stop_reason, self.error_code = later.finish_reason, later.stop_reason, later.error_code
        self.accepted_prediction_tokens = later.accepted_prediction_tokens
        self.rejected_prediction_tokens = later.rejected_prediction_tokens


def join_updates(requests: Sequence[Request], updates: Iterable[Update]) -> list[list[Update]]:
    """For each request, the whole reply of each of its choices."""
    joined: dict[tuple[str, int], Update] = {}
    for update in updates:
        if (first := joined.setdefault((update.request_id, update.index), update)) is not update:
            first.absorb(update)
    return [[joined[request.id, index] for index in range(request.params.n)] for request in requests]


@dataclass
class Stats:
    """Counts since the start, then the state of the moment."""

    steps: int = 0
    known_tokens: int = 0  # that the target has computed; drafts come on top
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    preemptions: int = 0
    drafts: int = 0
    # Tokens by drafter and by depth in the draft, from 0.
    drafted: Counter[tuple[str, int]] = field(default_factory=Counter)
    accepted: Counter[tuple[str, int]] = field(default_factory=Counter)
    decode_seconds: float = 0.0  # of drafting and verifying
    plain_decode_seconds: float = 0.0  # an estimate for the same tokens without speculation
    busy_seconds: float = 0.0  # in steps
    swapped_in_tokens: int = 0

    max_draft_tokens: int = 0
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    kv_fill: float = 1.0  # the share of the slots in use that hold a token

    @property
    def draft_tokens(self) -> int:
        return self.drafted.total()

    @property
    def computed_tokens(self) -> int:
        return self.known_tokens + self.draft_tokens

    @property
    def accepted_tokens(self) -> int:
        return self.accepted.total()

    @property
    def gain(self) -> float:
        return self.plain_decode_seconds / self.decode_seconds if self.decode_seconds else 1.0

    @property
    def drafted_by_position(self) -> list[int]:
        return self._by_position(self.drafted)

    @property
    def accepted_by_position(self) -> list[int]:
        return self._by_position(self.accepted)

    def copy(self) -> Self:
        """It shares the counters, which are replaced and never changed."""
        return copy(self)

    def after(self, earlier: "Stats") -> Self:
        """With the counts of the engine that this one has replaced."""
        counts = takewhile("max_draft_tokens".__ne__, (counter.name for counter in fields(self)))
        sums = {name: getattr(self, name) + getattr(earlier, name) for name in counts}
        return replace(self, **sums, max_draft_tokens=max(self.max_draft_tokens, earlier.max_draft_tokens))

    @classmethod
    def of_all(cls, engines: Sequence["Stats"]) -> "Stats":
        """Of engines that run side by side."""
        total = reduce(Stats.after, engines, cls())
        if engines:
            total.running, total.waiting = sum(one.running for one in engines), sum(one.waiting for one in engines)
            total.kv_usage = fmean(one.kv_usage for one in engines)
            total.kv_fill = fmean(one.kv_fill for one in engines)
        return total

    def _by_position(self, counts: Counter[tuple[str, int]]) -> list[int]:
        depth = max((position + 1 for _, position in self.drafted), default=0)
        totals = [0] * max(depth, self.max_draft_tokens)
        for (_, position), count in counts.items():
            totals[position] += count
        return totals
