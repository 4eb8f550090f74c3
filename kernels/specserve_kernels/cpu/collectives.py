"""Collectives through shared memory. They are native ops, so a recorded pass stays one native call."""

import ctypes
import mmap
import os
from collections.abc import Callable, Mapping
from datetime import timedelta

import torch

from specserve_kernels.buffers import Activations, Index
from specserve_kernels.collectives import Collectives
from specserve_kernels.cpu import abi
from specserve_kernels.cpu.library import Library, Op
from specserve_kernels.operands import expect, expect_gather, expect_rows

# 256 KiB: a slot stays in L2 between its copy and its sum, and still takes far longer to fill than ranks take to meet.
_SLOT_WORDS = 1 << 16


def new_shared_memory() -> int:
    """A descriptor to hand to every rank.

    The memory has no name. So it does not count against the size of /dev/shm, and the system frees it when the last
    rank ends, however that happens.
    """
    if not hasattr(os, "memfd_create"):
        raise OSError("this Python was built without memfd_create")
    return os.memfd_create("specserve-ranks")


class SharedMemoryCollectives(Collectives):
    def __init__(
        self,
        library: Library,
        submit: Callable[[Op], None],
        memory: int,
        rank: int,
        size: int,
        sockets: Mapping[int, int],
        timeout: timedelta,
    ) -> None:
        """`memory` may be closed afterwards. `sockets` has, for some ranks, one that hangs up when that rank ends."""
        self._submit, self._size, self._timeout = submit, size, timeout
        library.native.specserve_shared_bytes.restype = ctypes.c_int64
        nbytes = library.native.specserve_shared_bytes(size, _SLOT_WORDS)
        os.ftruncate(memory, nbytes)  # every rank sets the same size, so none has to be first
        self._memory = torch.frombuffer(mmap.mmap(memory, nbytes), dtype=torch.uint8)
        self._sockets = torch.tensor([sockets.get(other, -1) for other in range(size)], dtype=torch.int32)
        milliseconds = timeout // timedelta(milliseconds=1)
        self._group = abi.RankGroup(
            self._memory.data_ptr(), self._sockets.data_ptr(), rank, size, _SLOT_WORDS, milliseconds
        )
        self._one_row = Index(torch.tensor([1, 0], dtype=torch.int32))

    def all_reduce(self, x: Activations, out: Activations, accumulate: bool = False) -> None:
        expect_rows(out, x.width, x.index)
        self._run("all_reduce", x, out, 1, accumulate)

    def all_gather(self, x: Activations, out: Activations, pairs: int = 1, accumulate: bool = False) -> None:
        expect_gather(x, out, pairs, self._size)
        self._run("all_gather", x, out, pairs, accumulate)

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        stacked = tensor.new_empty(self._size, *tensor.shape)
        self.all_gather(self._as_row(tensor), self._as_row(stacked))
        return stacked

    def broadcast(self, tensor: torch.Tensor) -> None:
        row = self._as_row(tensor)
        self._run("broadcast", row, row, 1, False)

    def _as_row(self, tensor: torch.Tensor) -> Activations:
        return Activations(tensor.view(1, tensor.numel()).view(torch.float32), self._one_row)

    def _run(self, name: str, x: Activations, out: Activations, pairs: int, accumulate: bool) -> None:
        buffers = []
        for rows in (x, out):
            expect("a buffer's type and density", (rows.data.dtype, rows.data.is_contiguous()), (torch.float32, True))
            buffers.append(abi.Activations(rows.data.data_ptr(), rows.index.data.data_ptr(), rows.width))
        arguments = abi.CollectiveOp(ctypes.addressof(self._group), *buffers, pairs, accumulate)
        self._submit(Op(name, arguments, (self, x, out), self._raise_fault))

    def _raise_fault(self) -> None:
        group = self._group
        if group.fault == abi.RANK_ENDED:
            raise RuntimeError(f"rank {group.faulty_rank} has ended")
        if group.fault == abi.RANK_STALLED:
            raise RuntimeError(f"rank {group.faulty_rank} has not answered for {self._timeout.total_seconds():g} s")
