"""What all checks share: the backend under test, the two ways to launch its ops, and the comparisons.

A check holds a kernel to the torch reference within a tolerance, and to its own bits at every token count. It raises
`KernelError` for a fault, and otherwise returns the largest error that it saw, as a share of the tolerance.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from specserve_kernels.buffers import Index, Table
from specserve_kernels.checking import relative_error
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.errors import KernelError
from specserve_kernels.ops import Backend
from specserve_kernels.persistent_batch import Capacity
from specserve_kernels.records import Records

Step = Callable[[Backend], None]
Run = Callable[[], None]

FP32_TOLERANCE = 1e-4  # for the order of the sums
LEAST_REQUESTS, LEAST_TOKENS, LEAST_LENGTH = 16, 32, 128
_MOST_ROWS_OF_A_CPU_TILE = 12
_SAME_SIZE_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Launchers(NamedTuple):
    recorded: Run
    eager: Run | None


class Harness:
    def __init__(self, backend: Backend, capacity: Capacity, eager: Backend | None = None) -> None:
        """A GPU compiles its kernels for their sizes, so with an engine's sizes a check runs the engine's own kernels.

        `eager` is the same backend, except that it records nothing.
        """
        self.backend, self.eager = backend, eager
        length = max(capacity.max_length, LEAST_LENGTH)
        self.capacity = capacity._replace(
            num_requests=max(capacity.num_requests, LEAST_REQUESTS),
            max_num_tokens=max(capacity.max_num_tokens, LEAST_TOKENS),
            max_length=length,
            max_blocks=max(capacity.max_blocks, -(-length // capacity.block_size)),
        )
        self.max_num_tokens = self.capacity.max_num_tokens
        self.max_num_logits = min(backend.max_num_logits, self.max_num_tokens)

    def token_counts(self, most: int) -> list[int]:
        """They reach every tile: a CPU has one for each number of rows, and a GPU for each power of two."""
        powers = [1 << power for power in range(4, most.bit_length())]
        if self.backend.is_async:
            counts = [1, 5, *(power + 1 for power in powers), *(power - 3 for power in powers[1:])]
        else:
            counts = [*range(1, _MOST_ROWS_OF_A_CPU_TILE + 2), *(power + 1 for power in powers)]
        return sorted({min(count, most) for count in [*counts, most]})

    def eager_counts(self, most: int) -> list[int]:
        """A CPU's recording is the same for all counts, so two show as much as all would."""
        return self.token_counts(most) if self.backend.is_async else [1, min(most, 17)]

    def runs(self, launchers: Launchers, most: int) -> Iterator[tuple[int, Run, str]]:
        """Each token count, with a way to launch and the words for both."""
        for count in self.token_counts(most):
            yield count, launchers.recorded, f"in a step of {count} tokens"
        if launchers.eager:
            for count in self.eager_counts(most):
                yield count, launchers.eager, f"in an eager step of {count} tokens"

    def capture(self, step: Step, rows: Index | None = None) -> Launchers:
        recorded = self.backend.capture(partial(step, self.backend), rows)
        return Launchers(recorded, self.eager.capture(partial(step, self.eager), rows) if self.eager else None)

    def tolerance(self, *types: torch.dtype) -> float:
        """For a kernel whose operands or results have these types. A CPU holds all activations in FP32."""
        return FP32_TOLERANCE if isinstance(self.backend, CpuBackend) else rounding_tolerance(*types)


class Check(NamedTuple):
    name: str  # it states the shapes, since the self-test remembers a check by it
    run: Callable[[Harness], float]


def rounding_tolerance(*types: torch.dtype) -> float:
    """Inputs, weights and results may each be rounded once, and a gate multiplies two such results."""
    return max(FP32_TOLERANCE, *(2.5 * torch.finfo(dtype).eps for dtype in types))


def seeded(seed: int = 0) -> torch.Generator:
    """On the host, so that every device gets the same numbers."""
    return torch.Generator().manual_seed(seed)


def require_close(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str = "the result") -> float:
    """The tolerance is a share of the largest expected value."""
    error = relative_error(actual, expected) / tolerance
    if not error <= 1:
        raise KernelError(f"{what} differs from torch's by {error:.3g} times the tolerance")
    return error


def require_same_bits(actual: torch.Tensor, expected: torch.Tensor, fault: str) -> None:
    integers = _SAME_SIZE_INTEGERS[actual.itemsize]
    if not torch.equal(actual.view(integers), expected.view(integers)):
        raise KernelError(fault)


def write_table(backend: Backend, table: Table, values: Records) -> None:
    backend.upload(values.reshape(-1).view(np.int32), table.data.view(-1))


def read_table(backend: Backend, table: Table, *part: int) -> Records:
    return backend.download([(table, part)])()[0]
