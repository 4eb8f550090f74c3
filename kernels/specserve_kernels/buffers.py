"""The buffers that ops read and write.

They are allocated once, at their largest size, and carry their live count with them. So a recorded step keeps its
addresses and can be replayed on any batch, natively on a CPU or as a CUDA graph.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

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
        return int(self._words[0])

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


class Table:
    """An array of records in the backend's memory."""

    def __init__(self, words: torch.Tensor, record: np.dtype[np.void], *shape: int) -> None:
        self.data, self.record = words.view(*shape, words_of(record)), record
        self._on_host: Records | None = None

    def column(self, name: str) -> torch.Tensor:
        """A view of one integer field."""
        assert self.record.fields
        return self.data[..., self.record.fields[name][1] // 4]

    @property
    def on_host(self) -> Records:
        """A view of the same memory. Only a backend that runs on the host has one."""
        if self._on_host is None:
            self._on_host = self.data.numpy().view(self.record)[..., 0]
        return self._on_host
