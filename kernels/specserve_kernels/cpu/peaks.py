"""Measures what a library's threads can do at most. csrc/peak.cpp has the loops."""

import itertools
import time
from ctypes import c_char_p, c_int32, c_int64, c_uint32, c_void_p

import torch

from specserve_kernels.cpu import memory
from specserve_kernels.cpu.library import Library
from specserve_kernels.errors import KernelError

OPERAND_TYPES = ("float32", "bfloat16", "int16", "int8")
# A timing takes a few milliseconds, since even on a busy machine the cores are now and then left alone for that long.
_TASKS_PER_THREAD, _READ_PARTS = 128, 4


def arithmetic_peak(library: Library, operands: str, seconds: float) -> float | None:
    """The most operations a second within that time. None if the library multiplies no such operands."""
    run = library.native.specserve_peak_arithmetic
    run.argtypes, run.restype = [c_void_p, c_char_p, c_int32], c_int64
    best, deadline = 0.0, time.perf_counter() + seconds
    while not best or time.perf_counter() < deadline:
        started = time.perf_counter()
        operations = run(library.runtime, operands.encode(), _TASKS_PER_THREAD * library.threads)
        if not operations:
            return None
        best = max(best, operations / (time.perf_counter() - started))
    return best


def read_bandwidth(library: Library, size: int, seconds: float) -> float:
    """The most bytes a second within that time. `size` should be far beyond the caches."""
    run = library.native.specserve_peak_read
    run.argtypes, run.restype = [c_void_p, c_void_p, c_int64], c_uint32
    # Pages that were never written are all one page of zeros, which stays in the cache.
    whole = memory.allocate(size + -size % (_READ_PARTS * memory.HUGE_PAGE)).view(torch.int32).fill_(1)
    parts = itertools.cycle(whole.chunk(_READ_PARTS))
    best, deadline = 0.0, time.perf_counter() + seconds
    while not best or time.perf_counter() < deadline:
        words, started = next(parts), time.perf_counter()
        total = run(library.runtime, words.data_ptr(), words.nbytes)
        best = max(best, words.nbytes / (time.perf_counter() - started))
        if total != len(words) % 2**32:
            raise KernelError(f"{len(words)} ones in memory add up to {total}")
    return best
