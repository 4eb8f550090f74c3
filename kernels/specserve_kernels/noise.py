"""The definition of the sampling noise: a pure function of a key, a position and a token.

Changing it changes every seeded reply.
"""

import numpy as np
from numpy.typing import NDArray

_MASK = 2**64 - 1


def _scramble(x: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's finalizer. Two rounds of 32 bits are cheap on every vector unit, unlike 64-bit products."""
    x = (x ^ x >> np.uint32(16)) * np.uint32(0x85EBCA6B)
    x = (x ^ x >> np.uint32(13)) * np.uint32(0xC2B2AE35)
    return x ^ x >> np.uint32(16)


def seeds(key: int, position: int) -> tuple[int, int]:
    """The two words that are mixed with each token's id."""
    state = (key + (position + 1) * 0x9E3779B97F4A7C15) & _MASK  # SplitMix64, at this position
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    high, low = divmod(state ^ state >> 31, 2**32)
    return low, high


def gumbel(key: int, position: int, vocab: int) -> NDArray[np.float64]:
    """Standard Gumbel noise for tokens 0 to `vocab` - 1."""
    low, high = seeds(key, position)
    bits = _scramble(_scramble(np.arange(vocab, dtype=np.uint32) ^ np.uint32(low)) + np.uint32(high))
    # Strictly between 0 and 1, also once rounded to FP32.
    uniform = np.minimum(((bits >> np.uint32(1)).astype(np.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    noise: NDArray[np.float64] = -np.log(-np.log1p(-uniform.astype(np.float64)))
    return noise
