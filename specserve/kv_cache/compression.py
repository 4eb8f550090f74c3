"""When a request's KV is compressed. The positions follow from its prompt's length, so a replay meets them again."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from specserve.config.limits import Limits
from specserve.kv_cache.ops import Ints

if TYPE_CHECKING:
    from specserve.scheduler.sequence import Sequence

NEVER = 2**30


class CompressionState(NamedTuple):
    num_evicted: int  # a position less this is a place in the request's blocks
    next_eviction: int  # when so many tokens are computed
    num_measured: int  # tokens up to which attention has been added up


class CompressionSchedule:
    """The state of each row. Without compression, no eviction is ever due."""

    def __init__(self, limits: Limits) -> None:
        self.settings = limits.compression
        self.num_evicted = np.zeros(limits.max_num_seqs, np.int64)
        self.next_eviction = np.full(limits.max_num_seqs, NEVER, np.int64)
        self.num_measured = np.zeros(limits.max_num_seqs, np.int64)

    def initial_state(self, sequence: "Sequence") -> CompressionState:
        if not self.settings:
            return CompressionState(0, NEVER, 0)
        return CompressionState(0, max(sequence.context_length, self.settings.budget + self.settings.stride), 0)

    def get(self, row: int) -> CompressionState:
        return CompressionState(int(self.num_evicted[row]), int(self.next_eviction[row]), int(self.num_measured[row]))

    def set(self, row: int, state: CompressionState) -> None:
        self.num_evicted[row], self.next_eviction[row], self.num_measured[row] = state

    def measures_prefill(self, sequence: "Sequence", state: CompressionState) -> bool:
        """Such a prompt is measured chunk by chunk, and takes no cache hit. All at once would stall the others."""
        is_certain = state.next_eviction == sequence.context_length < sequence.max_length - 1
        return self.settings is not None and self.settings.accumulates and is_certain

    def rerun_from(self, state: CompressionState) -> int:
        """The first token that the next measurement runs again."""
        if not self.settings or not self.settings.measures_attention:
            return NEVER
        return state.num_measured if self.settings.accumulates else state.next_eviction - self.settings.recent

    def earliest_tokens(self, rows: Ints, num_computed: Ints) -> Ints:
        """The first position of each row that will still be computed, anew or again."""
        if not self.settings or not self.settings.measures_attention:
            return num_computed
        if self.settings.accumulates:
            return np.minimum(num_computed, self.num_measured[rows])
        return np.minimum(num_computed, self.next_eviction[rows] - self.settings.recent)
