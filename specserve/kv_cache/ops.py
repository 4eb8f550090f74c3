"""What the KV cache manager asks of the runner. The ops of a step run in order, before its forward passes."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]  # NumPy would convert any narrower index at each use


class BlockUpdates(NamedTuple):
    """block_tables[groups, rows, columns] = blocks"""

    groups: Ints
    rows: Ints
    columns: Ints
    blocks: Ints


class SwapOut(NamedTuple):
    key: int
    blocks: list[int]
    state_slot: int | None = None


class SwapIn(NamedTuple):
    """Copies some of the saved blocks back, and drops all of them."""

    key: int
    saved: list[int]  # places in `SwapOut.blocks`
    blocks: list[int]
    state_slot: int | None = None


class CopyState(NamedTuple):
    """From one slot of the recurrent layers to another."""

    source: int
    target: int


class MeasureAttention(NamedTuple):
    """Runs computed tokens again, and adds up the attention that each key gets from them."""

    key: int
    tokens: list[int]
    start: int
    num_evicted: int
    block_tables: list[list[int]]  # for each KV cache group
    lora_slot: int = 0


class ForgetAttention(NamedTuple):
    key: int


class Evict(NamedTuple):
    """Moves the tokens that a request keeps into its new blocks, which may be among the old."""

    key: int
    num_tokens: int  # in the old blocks
    old_blocks: list[int]
    new_blocks: list[int]
    moves_drafter: bool  # whether the draft model has read enough to be worth moving too


CacheOp = SwapOut | SwapIn | CopyState | MeasureAttention | ForgetAttention | Evict
