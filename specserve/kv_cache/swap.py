"""Keeps the blocks of preempted requests in host memory, where that is cheaper than computing them again."""

from dataclasses import dataclass
from typing import NamedTuple

from specserve.kv_cache.compression import CompressionState


@dataclass(frozen=True)
class SwapSpace:
    num_blocks: int
    # In seconds, as measured at start-up.
    fixed_cost: float  # of any round trip
    block_cost: float  # of each block's
    token_cost: float  # of computing a token
    state_blocks: int = 0  # as many as a request's recurrent state is large

    def pays(self, num_blocks: int, num_tokens: int) -> bool:
        return self.fixed_cost + num_blocks * self.block_cost < num_tokens * self.token_cost


class SwappedRequest(NamedTuple):
    num_computed: int
    compression: CompressionState
    columns: list[range]  # that it held in each KV cache group; the saved blocks are in this order
    state_blocks: int

    @property
    def num_blocks(self) -> int:
        return sum(map(len, self.columns)) + self.state_blocks
