"""The sampler's noise."""

import triton
import triton.language as tl


@triton.jit
def seeds(key, position):
    """As `noise.seeds` defines them."""
    state = key + (position + 1).to(tl.uint64) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    state = (state ^ state >> 30) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    state = (state ^ state >> 27) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    state = state ^ state >> 31
    return state.to(tl.uint32), (state >> 32).to(tl.uint32)


@triton.jit
def _scramble(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def gumbel(tokens, low, high):
    """As `noise.gumbel` defines it."""
    mixed = _scramble(_scramble(tokens.to(tl.uint32) ^ low) + high)
    uniform = tl.minimum(((mixed >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u), with the rounding error of the subtraction divided out: small numbers make the winners.
    rest = 1.0 - uniform
    return -tl.log(tl.where(rest == 1.0, uniform, -tl.log(rest) * uniform / tl.maximum(1.0 - rest, 1e-30)))
