"""The ranks that share one model.

Each holds some of the outputs of every matrix, and they gather the results. No sum is ever split between ranks, so
every format shards by rows, and a result has the bits that one rank would give it with the same kernel.
"""

from collections.abc import Callable
from functools import wraps
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import torch

from specserve.config.limits import Limits
from specserve_kernels.persistent_batch import Capacity

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound="Replicated")


class TPGroup:
    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.group: Any = None  # of torch.distributed, from `rendezvous` on
        self.members: WeakValueDictionary[int, Replicated] = WeakValueDictionary()
        self.drives_workers = False  # whether the other ranks wait to be told what this one does
        self.shortfall = 0  # bytes by which another rank's GPU has less free than this one's
        self._numbers = count()

    def rendezvous(self) -> None:
        """Called once this rank holds its weights. Returns when all do."""

    def tell(self, member: int, method: str, arguments: tuple[Any, ...]) -> None:
        """Has the other ranks call that method of their own copy of a member."""

    def announce_runner(self, limits: Limits, capacity: Capacity) -> None:
        """Has the other ranks make a runner too."""

    def dismiss(self) -> None:
        """Ends the other ranks, after which `tell` raises."""

    def enroll(self, member: "Replicated") -> int:
        """All ranks make their members in the same order, so their numbers agree."""
        self.members[number := next(self._numbers)] = member
        return number

    def share(self, total: int, unit: int = 1) -> slice:
        """This rank's part of so many outputs. If there are fewer units than ranks, neighbours hold the same one."""
        units = total // unit
        if units < self.size:
            first = self.rank * units // self.size * unit
            return slice(first, first + unit)
        each = -(-units // self.size) * unit
        return slice(self.rank * each, (self.rank + 1) * each)

    def gather(self, part: torch.Tensor, parts: torch.Tensor) -> None:
        self.group._allgather_base(parts.view(-1), part.view(-1)).wait()  # the public call takes only global groups

    def all_reduce(self, part: torch.Tensor) -> None:
        """In no fixed order: so for integers, or where all ranks but one hold 0."""
        self.group.allreduce([part]).wait()

    def broadcast(self, tensor: torch.Tensor) -> None:
        self.group.broadcast([tensor]).wait()


class Replicated:
    """An object of which each rank has a copy."""

    def __init__(self, tp_group: TPGroup) -> None:
        self.tp_group, self.number = tp_group, tp_group.enroll(self)


def on_every_rank(method: Callable[Concatenate[M, P], R]) -> Callable[Concatenate[M, P], R]:
    """The other ranks run the whole method too, so they are not told of the calls within it."""

    @wraps(method)
    def call(self: M, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        tp_group = self.tp_group
        if not tp_group.drives_workers:
            return method(self, *arguments, **keywords)
        assert not keywords
        tp_group.drives_workers = False
        try:
            tp_group.tell(self.number, method.__name__, arguments)
            return method(self, *arguments, **keywords)
        except BaseException:
            tp_group.dismiss()  # they are in the middle of it, and would pair their gathers with those of another call
            raise
        finally:
            tp_group.drives_workers = True

    return call
