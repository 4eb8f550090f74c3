"""The records of `specserve_kernels.records` as offsets in words: `tl.load(span + SPAN.start)`."""

from collections import namedtuple
from typing import Any

import numpy as np
import triton
import triton.language as tl

from specserve_kernels import records
from specserve_kernels.buffers import words_of


class _Constants(tl.constexpr):  # type: ignore[misc]
    """The compiler reads them from the value, which is also part of its cache key. The interpreter reads attributes."""

    def __init__(self, **constants: float) -> None:
        super().__init__(namedtuple("Constants", constants)(*map(tl.constexpr, constants.values())))
        for name, value in constants.items():
            setattr(self, name, value)


def _offsets(record: np.dtype[np.void]) -> Any:
    return _Constants(words=words_of(record), **{name: field[1] // 4 for name, field in (record.fields or {}).items()})


REQUEST = _offsets(records.REQUEST)
STEP = _offsets(records.STEP)
ENTRY = _offsets(records.ENTRY)
OFFER = _offsets(records.OFFER)
TREE = _offsets(records.TREE)
NODE = _offsets(records.NODE)
BATCH = _offsets(records.BATCH)
SPAN = _offsets(records.SPAN)
OUTPUT = _offsets(records.OUTPUT)
CHOICE = _offsets(records.CHOICE)
SCORE = _offsets(records.SCORE)
RESULT = _offsets(records.RESULT)
SAMPLED = _offsets(records.SAMPLED)
CONSTANTS: Any = _Constants(
    **{name: value for name, value in vars(records).items() if name.isupper() and isinstance(value, int | float)}
)


@triton.jit
def load_float(address):
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def bits(number):
    return tl.cast(number, tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def load_long(address):
    low, high = tl.load(address).to(tl.uint32, bitcast=True), tl.load(address + 1).to(tl.uint32, bitcast=True)
    return high.to(tl.uint64) << 32 | low.to(tl.uint64)


@triton.jit
def pool_slot(blocks, place, mask, PAGE: tl.constexpr):
    return tl.load(blocks + place // PAGE, mask=mask, other=0) * PAGE + place % PAGE
