"""The ranks that share one model.

As in Megatron-LM, each holds some heads and some of the MLP's width. So a layer's first matrices are sharded by their
outputs (column-parallel), its last by their inputs (row-parallel), and the ranks add up their results twice a layer.
"""

from collections.abc import Callable
from functools import wraps
from itertools import count
from typing import Any, Concatenate, ParamSpec, TypeVar
from weakref import WeakValueDictionary

from specserve.config.limits import Limits
from specserve_kernels.collectives import Collectives
from specserve_kernels.persistent_batch import Capacity

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound="Replicated")


class TPGroup:
    collectives: Collectives  # from `rendezvous` on, if there are several ranks

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        self.members: WeakValueDictionary[int, Replicated] = WeakValueDictionary()
        self.drives_workers = False  # whether the other ranks wait to be told what this one does
        self.shortfall = 0  # bytes by which another rank's GPU has less free than this one's
        self._numbers = count()

    def rendezvous(self) -> None:
        """Called once this rank holds its weights. Returns when all do."""

    def tell(self, member: int, method: str, arguments: tuple[Any, ...]) -> None:
        """Has the other ranks call that method of their own copy of a member."""

    def announce_runner(self, limits: Limits, capacity: Capacity, finishes_all: bool, predecessor: int | None) -> None:
        """Has the other ranks make a runner too. `predecessor` is the member that has handed over to it."""

    def dismiss(self) -> None:
        """Ends the other ranks, after which `tell` raises."""

    def enroll(self, member: "Replicated") -> int:
        """All ranks make their members in the same order, so their numbers agree."""
        self.members[number := next(self._numbers)] = member
        return number

    def share(self, total: int, unit: int = 1) -> slice:
        """This rank's part of so many columns. If there are fewer units than ranks, neighbours hold the same one."""
        units = total // unit
        if units < self.size:
            first = self.rank * units // self.size * unit
            return slice(first, first + unit)
        each = -(-units // self.size) * unit
        return slice(self.rank * each, (self.rank + 1) * each)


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
            tp_group.dismiss()  # they are in the middle of it, and would pair their collectives with another call's
            raise
        finally:
            tp_group.drives_workers = True

    return call
