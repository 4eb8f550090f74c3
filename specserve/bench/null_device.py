"""A GPU that does nothing, so that the host's share of a step can be timed on any machine."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.ops import Memory, Stopwatch

_MEMORY = 1 << 40


class _CountingStopwatch(Stopwatch):
    def __init__(self, calls: Counter[str]) -> None:
        super().__init__()
        self._calls = calls
        calls["events"] += 1

    def stop(self) -> None:
        super().stop()
        self._calls["events"] += 1


@dataclass
class NullDevice(CudaDevice):
    """Its memory is the host's. Copies are made, kernels and graphs are only counted, and nothing is ever late."""

    calls: Counter[str] = field(default_factory=Counter)

    @classmethod
    def like_an_h100(cls) -> Self:
        return cls("null device", 90, 132, 227 << 10, torch.device("cpu"))

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        self.calls["launches"] += 1

    def run(self, act: Callable[[], object]) -> None:
        self.calls["launches"] += 1
        act()

    def record(self, step: Callable[[], None]) -> Callable[[], None]:
        return self._replay

    def zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        """Only integers are ever read. The rest stays untouched, and so takes no memory."""
        return torch.zeros(shape, dtype=dtype) if dtype == torch.int32 else torch.empty(shape, dtype=dtype)

    def upload(self, words: NDArray[np.int32], into: torch.Tensor | None = None) -> torch.Tensor:
        self.calls["uploads"] += 1
        return super().upload(words, into)

    def download(self, sources: Sequence[torch.Tensor]) -> Callable[[], NDArray[np.int32]]:
        self.calls["downloads"] += 1
        return super().download(sources)

    def stopwatch(self) -> Stopwatch:
        return _CountingStopwatch(self.calls)

    def wait_and_measure_memory(self) -> Memory:
        return Memory(_MEMORY, _MEMORY)

    def _pinned(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone()

    def _event(self) -> Callable[[], None]:
        return lambda: self.calls.update(["waits"])

    def _replay(self) -> None:
        self.calls["graphs"] += 1
