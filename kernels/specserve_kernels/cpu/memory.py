"""Memory for weights, KV and activations, on huge pages where the system offers them."""

import contextlib
import mmap

import torch

HUGE_PAGE = 2 << 20
_REGION = 256 << 20
_ALIGNMENT = 4096


def allocate(size: int) -> torch.Tensor:
    """Zeroed bytes that cost nothing until they are touched. Huge pages make streaming reads much faster."""
    region = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if size >= HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):  # the system has no transparent huge pages
            region.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(region, dtype=torch.uint8)
    start = -memory.data_ptr() % HUGE_PAGE
    return memory[start : start + size]


class Arena:
    """Lays weights end to end, so that small ones share huge pages and a step reads memory in order."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        if size > len(self._free):
            self._free = allocate(max(size, _REGION))
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken
