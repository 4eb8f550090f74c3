"""The buffers that ops read and write.

They are allocated once, at their largest size, and carry their live row count with them. So a recorded step
keeps its addresses and can be replayed on any batch, natively on a CPU or as a CUDA graph.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch


def _int32(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, dtype=torch.int32)


class Index:
    """A list of integers, of varying length."""

    def __init__(self, capacity: int) -> None:
        self.values = _int32(capacity)
        self.count = _int32(1)
        self._values, self._count = self.values.numpy(), self.count.numpy()

    def set(self, values: Sequence[int]) -> None:
        self._values[: len(values)] = values
        self._count[0] = len(values)

    def __len__(self) -> int:
        return int(self._count[0])

    @property
    def live(self) -> torch.Tensor:
        return self.values[: len(self)]


@dataclass(frozen=True)
class Activations:
    """Activations, one row for each entry of `index`."""

    data: torch.Tensor  # [capacity, width]
    index: Index

    @property
    def width(self) -> int:
        return self.data.shape[1]

    @property
    def live(self) -> torch.Tensor:
        return self.data[: len(self.index)]


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's rows in a step: a prompt chunk, a decode row, a decode row and its draft, or a branch."""

    tokens: Sequence[int]
    start: int  # the position of the first token; the cache holds everything before it
    blocks: Sequence[int]  # the sequence's KV blocks, covering at least these tokens
    num_outputs: int  # how many of the last rows need logits
    # For a branch of a tree: (from, to) for each slot before `start` that its own first block must be given.
    copies: Sequence[tuple[int, int]] = ()
    evicted: int = 0  # tokens before `start` that compression has dropped, so that the others have closed ranks

    @property
    def places(self) -> range:
        """Where its rows lie in its blocks."""
        return range(self.start - self.evicted, self.start - self.evicted + len(self.tokens))


class Batch(ABC):
    """A ragged batch: the spans of one step, laid end to end."""

    def __init__(self, tokens: Index, outputs: Index, block_size: int) -> None:
        self.tokens, self.block_size = tokens, block_size
        self.outputs = outputs  # the rows that need logits

    def load(self, spans: Sequence[Span]) -> None:
        tokens: list[int] = []
        outputs: list[int] = []
        for span in spans:
            tokens += span.tokens
            outputs += range(len(tokens) - span.num_outputs, len(tokens))
        self.place(spans)
        self.tokens.set(tokens)
        self.outputs.set(outputs)

    @abstractmethod
    def place(self, spans: Sequence[Span]) -> None:
        """Fills the tables that say where each row stands in its sequence and in the cache."""


class HostBatch(Batch):
    def __init__(self, max_num_tokens: int, max_sequences: int, max_blocks: int, block_size: int) -> None:
        super().__init__(Index(max_num_tokens), Index(max_num_tokens), block_size)
        self.positions, self.places = _int32(max_num_tokens), _int32(max_num_tokens)
        self.slots = _int32(max_num_tokens)  # block * block_size + offset
        self.num_sequences = _int32(1)
        self.row_starts = _int32(max_sequences + 1)
        self.block_table = _int32(max_sequences, max_blocks)
        tensors = (self.positions, self.places, self.slots, self.num_sequences, self.row_starts, self.block_table)
        self._arrays = [tensor.numpy() for tensor in tensors]

    def place(self, spans: Sequence[Span]) -> None:
        positions, places, slots, num_sequences, row_starts, block_table = self._arrays
        rows = slice(0, 0)
        for sequence, span in enumerate(spans):
            rows = slice(rows.stop, rows.stop + len(span.tokens))
            row_starts[sequence + 1] = rows.stop
            block_table[sequence, : len(span.blocks)] = span.blocks
            if len(span.tokens) == 1:  # decoding, where the array operations below would take five times as long
                row, place = rows.start, span.start - span.evicted
                positions[row], places[row] = span.start, place
                slots[row] = span.blocks[place // self.block_size] * self.block_size + place % self.block_size
                continue
            positions[rows] = range(span.start, span.start + len(span.tokens))
            places[rows] = positions[rows] - span.evicted
            block_index, offset = np.divmod(places[rows], self.block_size)
            # Indexing only this span's blocks turns a missing block into an error, not a write to a stale one.
            slots[rows] = block_table[sequence, : len(span.blocks)][block_index] * self.block_size + offset
        num_sequences[0] = len(spans)
