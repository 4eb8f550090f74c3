"""The ops by which tensor-parallel ranks exchange results.

Every rank must call the same ones, in the same order and on as many rows. They raise RuntimeError if a rank has ended
or does not answer.
"""

from abc import ABC, abstractmethod

import torch

from specserve_kernels.buffers import Activations


class Collectives(ABC):
    """`all_reduce` and `all_gather` are layer ops, which `Backend.capture` records. The others run at once."""

    @abstractmethod
    def all_reduce(self, x: Activations, out: Activations, accumulate: bool = False) -> None:
        """out = (x of rank 0 + x of rank 1) + x of rank 2 and so on, in FP32. It may be `x` itself.

        The order is fixed, so a token's bits depend neither on its batch nor on the rank. To `accumulate` is to add
        that finished sum to `out`.
        """

    @abstractmethod
    def all_gather(self, x: Activations, out: Activations, pairs: int = 1, accumulate: bool = False) -> None:
        """out = all ranks' `x` side by side, for each of a row's pairs. Columns that `out` lacks are padding."""

    @abstractmethod
    def stack(self, tensor: torch.Tensor) -> torch.Tensor:
        """Every rank's tensor, as [ranks, ...]. It must be contiguous, with elements of 32 bits or more."""

    @abstractmethod
    def broadcast(self, tensor: torch.Tensor) -> None:
        """Overwrites such a tensor with the first rank's."""
