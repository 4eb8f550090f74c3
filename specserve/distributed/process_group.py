"""Collectives on torch.distributed: NCCL between GPUs, and Gloo where the CPU's own cannot be used.

Their all-reduce picks its order by the size of the message, so a token's bits would depend on its batch. Here they only
move data, and torch adds it up in rank order.
"""

import os
from datetime import timedelta
from functools import partial
from typing import Any

import torch

from specserve_kernels.buffers import Activations
from specserve_kernels.collectives import Collectives
from specserve_kernels.operands import expect, expect_floats, expect_gather, expect_rows
from specserve_kernels.ops import Backend

# Up to this many numbers, the time of a collective is its latency, so one all-gather beats two smaller exchanges.
_MOST_IN_ONE_STAGE = 1 << 16


class ProcessGroupCollectives(Collectives):
    """The recorded ops allocate nothing and wait for nothing on the host, so a CUDA graph can hold them."""

    def __init__(self, backend: Backend, rendezvous_file: str, rank: int, size: int, timeout: timedelta) -> None:
        """Returns when all ranks have come this far."""
        self._backend, self._size = backend, size
        self._group = _new_group(rendezvous_file, rank, size, backend.device, timeout)
        self._buffers: list[torch.Tensor] = []
        # NCCL connects at the first use of each kind of collective, which a graph must not be.
        sent, received = torch.zeros(2, size, device=backend.device)
        self.stack(sent)
        self._all_to_all(sent, received)

    def all_reduce(self, x: Activations, out: Activations, accumulate: bool = False) -> None:
        for buffer in (x, out):
            expect_floats("a sum over ranks", buffer.data, x.width, self._backend.device)
        expect_rows(out, x.width, x.index)
        expect("the remainder of the width over the ranks", x.width % self._size, 0)
        most = x.data.numel()
        scratch = self._scratch(max(2 * most, self._size * min(most, _MOST_IN_ONE_STAGE)), torch.float32)

        def all_reduce(rows: int) -> None:
            if rows:
                _deliver(self._sum(x.data[:rows].view(-1), scratch).view(rows, -1), out.data[:rows], accumulate)

        self._backend.in_torch(all_reduce, x.index)

    def all_gather(self, x: Activations, out: Activations, pairs: int = 1, accumulate: bool = False) -> None:
        expect_gather(x, out, pairs, self._size)
        scratch, width = self._scratch(self._size * x.data.numel(), x.data.dtype), x.width // pairs
        num_whole, rest = divmod(out.width // pairs, width)
        deliver = partial(_deliver, accumulate=accumulate)

        def all_gather(rows: int) -> None:
            if not rows:
                return
            shards = self._gather(x.data[:rows], scratch).view(self._size, -1, width).transpose(0, 1)
            target = out.data[:rows].view(rows * pairs, -1)
            deliver(shards[:, :num_whole], target[:, : num_whole * width].unflatten(1, (num_whole, width)))
            if rest:
                deliver(shards[:, num_whole, :rest], target[:, -rest:])

        self._backend.in_torch(all_gather, x.index)

    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._gather(tensor, tensor.new_empty(self._size * tensor.numel()))

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._group.broadcast([tensor]).wait()

    def _sum(self, addend: torch.Tensor, scratch: torch.Tensor) -> torch.Tensor:
        """Both ways add each number's addends in the same order, so they give the same bits."""
        count, size = len(addend), self._size
        if size == 2 or count <= _MOST_IN_ONE_STAGE:  # two ranks would send as much in two stages
            return _sum_in_order(self._gather(addend, scratch))
        # Each rank sums one slice. It then receives less than 2 * count numbers, and not (size - 1) * count.
        slices = scratch[:count]
        self._all_to_all(addend, slices)
        return self._gather(_sum_in_order(slices.view(size, -1)), scratch[count:])

    def _gather(self, tensor: torch.Tensor, memory: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, at the start of `memory`."""
        gathered = memory[: self._size * tensor.numel()]
        # torch.distributed's function for this takes no group of our own, and the public `allgather` makes a further
        # copy for each rank.
        self._group._allgather_base(gathered, tensor.view(-1)).wait()
        return gathered.view(self._size, *tensor.shape)

    def _all_to_all(self, sent: torch.Tensor, received: torch.Tensor) -> None:
        self._group.alltoall_base(received, sent, [], []).wait()

    def _scratch(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Shared by all ops, which run one after another. An outgrown buffer is kept: a graph may hold its address."""
        words = -(-count * dtype.itemsize // 4)
        if not self._buffers or len(self._buffers[-1]) < words:
            self._buffers.append(self._backend.words(words))
        return self._buffers[-1].view(dtype)


def _sum_in_order(addends: torch.Tensor) -> torch.Tensor:
    """Into the first of them. `torch.sum` would choose its order by the shape."""
    total, *others = addends.unbind()
    for addend in others:
        total.add_(addend)
    return total


def _deliver(source: torch.Tensor, target: torch.Tensor, accumulate: bool) -> None:
    if accumulate:
        target.add_(source)
    else:
        target.copy_(source)


def _new_group(rendezvous_file: str, rank: int, size: int, device: torch.device, timeout: timedelta) -> Any:
    """A group of our own, on loopback. The default group is left to the user's program."""
    distributed: Any = torch.distributed
    store = distributed.FileStore(rendezvous_file, size)
    if device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = timeout
        return distributed.ProcessGroupNCCL(store, rank, size, options)
    # The public way to choose Gloo's interface is an environment variable, which would bind the user's groups too.
    options = distributed.ProcessGroupGloo._Options()
    options._devices, options._timeout = [distributed.ProcessGroupGloo.create_device("127.0.0.1")], timeout
    return distributed.ProcessGroupGloo(store, rank, size, options)
