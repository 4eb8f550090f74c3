"""One choice of one request, as the scheduler and the drafters see it."""

import hashlib
import sys
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from specserve.scheduler.score_table import PromptScores
from specserve_kernels.sampling import SamplingRule, is_promise

if TYPE_CHECKING:
    from specserve.grammar.constraint import Constraint
    from specserve.scheduler.branches import Branch
    from specserve.speculation.prediction import Prediction


@dataclass(eq=False)
class Sequence:
    """There is no prefill phase and no decode phase, only tokens known and tokens computed.

    Between steps: 0 <= computed < len(tokens) <= max_length, and drafter_computed <= len(tokens).
    """

    tokens: list[int]  # committed: the prompt, then the reply
    max_length: int
    rule: SamplingRule
    end_tokens: frozenset[int] = frozenset()
    cache_salt: bytes = b""  # only sequences with equal salts share blocks, or draft from each other
    num_top_logprobs: int | None = None
    num_top_prompt_logprobs: int = 0
    # None unless the prompt is to be scored. The choices of a request share them; one of them fills it.
    prompt_scores: PromptScores | None = None
    max_draft_tokens: int | None = None
    prediction: "Prediction | None" = None
    constraint: "Constraint | None" = None
    priority: int = 0  # the lower, the sooner
    caller: str = ""
    call: object = field(default_factory=object)  # the same for all choices of one API call
    context_length: int = 0  # tokens that are read before any is evicted

    computed: int = 0  # tokens whose KV the target holds
    drafter_computed: int = 0  # tokens that the draft model or head has read
    blocks: list[int] = field(default_factory=list)
    num_published: int = 0  # leading blocks already offered to the prefix cache
    num_behind: int = 0  # leading blocks whose window pages it has let go
    evicted: int = 0  # tokens that compression has dropped; a position less this is a place in its blocks
    next_eviction: int = sys.maxsize  # when so many tokens are computed
    observed: int = 0  # tokens up to which compression has measured attention
    num_cached: int | None = None  # prompt tokens found in the cache, once first scheduled
    arrival: int = 0  # its number in the scheduler
    turn: int = 0  # the round in which it is its caller's turn
    size_class: int = 0  # of what it had to compute when it was last queued
    length_at_start: int = 0  # when it was last admitted
    _digests: list[bytes] = field(default_factory=list)

    @property
    def prompt_length(self) -> int:
        return self.rule.prompt_length

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def num_known(self) -> int:
        """All tokens but a promise, which is the last only while the step after its own is being scheduled."""
        return len(self.tokens) - is_promise(self.tokens[-1])

    @property
    def awaits_its_last_token(self) -> bool:
        return self.num_known < len(self.tokens) == self.max_length

    @property
    def is_decoding(self) -> bool:
        """Whether only the newest token of its reply is not computed."""
        return self.num_generated > 0 and self.computed == len(self.tokens) - 1

    @property
    def is_due_for_eviction(self) -> bool:
        return self.computed == self.next_eviction

    @property
    def is_scoring(self) -> bool:
        return self.prompt_scores is not None and len(self.prompt_scores) < self.prompt_length

    @property
    def num_needed(self) -> int:
        """Tokens to compute before there is a result. Nothing follows the last of a prompt that is only scored."""
        return len(self.tokens) - (self.is_scoring and len(self.tokens) == self.max_length)

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. Cached KV holds none, so a hit must end before it."""
        return len(self.prompt_scores or ()) - 1 if self.is_scoring else len(self.tokens) - 1

    def mask(self, drafted: tuple[int, ...]) -> bytes | None:
        """The tokens that may follow these drafted ones; None for all."""
        return self.constraint.mask(drafted) if self.constraint else None

    def digests(self, block_size: int) -> list[bytes]:
        """For each full block, a hash of all tokens up to its end. SHA-256, so that no prompt can forge a hit."""
        for start in range(len(self._digests) * block_size, self.num_known - block_size + 1, block_size):
            parent = self._digests[-1] if self._digests else self.cache_salt
            content = array("i", self.tokens[start : start + block_size]).tobytes()
            self._digests.append(hashlib.sha256(parent + content).digest())
        return self._digests

    def copy_digests(self, sibling: "Sequence", block_size: int) -> None:
        """Takes the hashes of the prompt from another choice of the same request."""
        self._digests = sibling.digests(block_size)[: self.prompt_length // block_size]


class DraftRow(NamedTuple):
    token: int
    parent: int  # its place in the draft; -1 for the sequence's last token
    position: int
    branch: "Branch"
    drafter: str


@dataclass(eq=False)
class Work:
    """A sequence's share of one step: its next `count` known tokens, then a draft, which may be empty."""

    sequence: Sequence
    count: int
    draft: list[DraftRow] = field(default_factory=list)  # a tree, depth first

    @property
    def end(self) -> int:
        return self.sequence.computed + self.count

    @property
    def is_decoding(self) -> bool:
        """Whether this step computes just the newest token of a reply. Only then may a draft follow."""
        return self.sequence.is_decoding

    @property
    def is_foreseeable(self) -> bool:
        """Whether the sequence's state after this step is known in advance, but for the value of one token.

        A constraint needs that value too.
        """
        sequence = self.sequence
        return self.end < sequence.next_eviction and not (
            self.draft or sequence.constraint or sequence.is_scoring or len(sequence.tokens) == sequence.max_length
        )
