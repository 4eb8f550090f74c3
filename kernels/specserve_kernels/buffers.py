"""The buffers that ops read and write.

They are allocated once, at their largest size, and carry their live count with them. So a recorded step keeps its
addresses and can be replayed on any batch, natively on a CPU or as a CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from specserve_kernels.records import Records


class Index:
    """A list of integers in host memory, of varying length."""

    def __init__(self, data: torch.Tensor) -> None:
        self.data, self.values = data, data[1:]  # int32: the count, then the values
        self._words = data.numpy()

    def set(self, values: Sequence[int]) -> None:
        self._words[0] = len(values)
        self._words[1 : 1 + len(values)] = values

    def expect(self, upper_bound: int) -> None:
        """Announces that an op will fill it. A device's launches are sized for this count."""

    def __len__(self) -> int:
        """The count; for a list on a device, an upper bound."""
        return int(self._words.item(0))

    @property
    def live(self) -> torch.Tensor:
        return self.values[: len(self)]


@dataclass(frozen=True)
class Activations:
    """One row for each entry of `index`."""

    data: torch.Tensor  # [capacity, width]
    index: Index

    @property
    def width(self) -> int:
        return self.data.shape[1]

    @property
    def live(self) -> torch.Tensor:
        return self.data[: len(self.index)]


def words_of(record: np.dtype[np.void]) -> int:
    return record.itemsize // 4


Part = tuple[int, ...]  # the start of a table: how many records, in each of its first dimensions
_MOST_PARTS_KEPT = 256


class Table:
    """An array of records in the backend's memory."""

    def __init__(self, words: torch.Tensor, record: np.dtype[np.void], *shape: int) -> None:
        self.data, self.record = words.view(*shape, words_of(record)), record
        self._parts: dict[Part, tuple[tuple[int, ...], torch.Tensor]] = {}

    def part(self, part: Part) -> tuple[tuple[int, ...], torch.Tensor]:
        """Its shape in records, and a view of its words, flat if that can be. Making a view takes microseconds."""
        if part not in self._parts:
            if len(self._parts) == _MOST_PARTS_KEPT:
                self._parts.clear()
            words = self.data[tuple(map(slice, part))]
            self._parts[part] = tuple(words.shape[:-1]), words.view(-1) if words.is_contiguous() else words
        return self._parts[part]

    def column(self, name: str) -> torch.Tensor:
        """A view of one integer field."""
        assert self.record.fields
        return self.data[..., self.record.fields[name][1] // 4]

    @cached_property
    def on_host(self) -> Records:
        """A view of the same memory. Only a backend that runs on the host has one."""
        return self._words.view(self.record)[..., 0]

    def copy_of(self, part: Part) -> Records:
        """On the host. It copies words, since NumPy would copy records field by field."""
        return self._words[tuple(map(slice, part))].copy().view(self.record)[..., 0]

    @cached_property
    def _words(self) -> NDArray[np.int32]:
        return self.data.numpy()
