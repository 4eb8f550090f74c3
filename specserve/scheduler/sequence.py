"""One choice of one request. While it runs, its counts are in its row of `RunningRequests`."""

import hashlib
from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from specserve.scheduler.score_table import PromptScores
from specserve_kernels.sampling import SamplingRule

if TYPE_CHECKING:
    from specserve.grammar.constraint import Constraint
    from specserve.speculation.prediction import Prediction


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # committed: the prompt, then the reply
    max_length: int
    rule: SamplingRule
    end_tokens: frozenset[int] = frozenset()
    cache_salt: bytes = b""  # only sequences with equal salts share blocks, or draft from each other
    # None unless the prompt is to be scored. The choices of a request share them; one of them fills it.
    prompt_scores: PromptScores | None = None
    max_draft_tokens: int | None = None
    prediction: "Prediction | None" = None
    constraint: "Constraint | None" = None
    priority: int = 0  # the lower, the sooner
    caller: str = ""
    call: object = field(default_factory=object)  # the same for all choices of one API call
    context_length: int = 0  # tokens that are prefilled before any is evicted
    lora_slot: int = 0  # that holds its adapter, if it has one

    # The scheduler sets these.
    row: int | None = None  # while it runs
    num_cached: int | None = None  # prompt tokens found in the cache, once first scheduled
    arrival: int = 0  # its number in the scheduler
    turn: int = 0  # the round in which it is its caller's turn
    size_class: int = 0  # of what it had to compute when it was last queued
    # It shares blocks only within its generation of the prefix cache. See `KVCacheManager.replace_drafter`.
    _cache_generation: int = 0
    _block_hashes: list[bytes] = field(default_factory=list)

    @property
    def prompt_length(self) -> int:
        return self.rule.prompt_length

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def is_scoring(self) -> bool:
        return self.prompt_scores is not None and len(self.prompt_scores) < self.prompt_length

    @property
    def max_computed(self) -> int:
        """Nothing follows its last token, so that one is not computed. A prompt alone is, to fill the cache."""
        is_prompt_alone = self.max_length == self.prompt_length and not self.is_scoring
        return self.max_length if is_prompt_alone else self.max_length - 1

    @property
    def first_output(self) -> int:
        """The first position whose logits are still needed. Cached KV holds none, so a hit must end before it."""
        return len(self.prompt_scores or ()) - 1 if self.is_scoring else len(self.tokens) - 1

    def block_hashes(self, block_size: int) -> list[bytes]:
        """For each full block, a hash of all tokens up to its end. SHA-256, so that no prompt can forge a hit."""
        hashes = self._block_hashes
        for start in range(len(hashes) * block_size, len(self.tokens) - block_size + 1, block_size):
            parent = hashes[-1] if hashes else self._cache_generation.to_bytes(8) + self.cache_salt
            content = array("i", self.tokens[start : start + block_size]).tobytes()
            hashes.append(hashlib.sha256(parent + content).digest())
        return hashes

    def set_cache_generation(self, generation: int) -> None:
        if generation != self._cache_generation:
            self._cache_generation, self._block_hashes = generation, []

    def count_shared_blocks(self, hashes: list[bytes], block_size: int) -> int:
        """A hash covers all tokens before it, so the blocks that differ all come last."""
        own = self.block_hashes(block_size)
        return bisect_left(range(min(len(own), len(hashes))), True, key=lambda column: own[column] != hashes[column])

    def copy_block_hashes(self, sibling: "Sequence", block_size: int) -> None:
        """Takes the hashes of the prompt from another choice of the same request."""
        self._cache_generation = sibling._cache_generation
        self._block_hashes = sibling.block_hashes(block_size)[: self.prompt_length // block_size]
