"""What several kernels share: FP8 as bytes, activations, and where a split sum meets."""

import triton
import triton.language as tl


@triton.jit
def widen_fp8(codes, MANTISSA: tl.constexpr, NATIVE: tl.constexpr, dtype: tl.constexpr):
    """Exact. GPUs before sm_89 have no e4m3 type, but its bits fit into an FP16 of a 256th the value."""
    if MANTISSA == 2:
        halves = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    elif NATIVE:
        halves = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        bits = codes.to(tl.uint16)
        halves = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True) * 256.0
    return halves.to(dtype)


@triton.jit
def narrow_fp8(x, MANTISSA: tl.constexpr):
    """FP32 within the type's range to the nearest code, ties to even."""
    BIAS: tl.constexpr = (1 << (6 - MANTISSA)) - 1
    DROPPED: tl.constexpr = 23 - MANTISSA
    # The last place of this number is the step between subnormal codes, so adding it rounds to one.
    ROUNDER: tl.constexpr = 24 - BIAS - MANTISSA
    size = tl.abs(x)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + (1 << (DROPPED - 1)) - 1 + (bits >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA)
    subnormal = (size + 2.0**ROUNDER).to(tl.int32, bitcast=True) - ((127 + ROUNDER) << 23)
    sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
    return (tl.where(size < 2.0 ** (1 - BIAS), subnormal, normal) | sign).to(tl.uint8)


@triton.jit
def activate(x, GELU: tl.constexpr):
    """SiLU, or GELU's form with tanh, which is a sigmoid of twice the argument."""
    return x * tl.sigmoid(1.59576912 * (x + 0.044715 * x * x * x) if GELU else x)


@triton.jit
def arrives_last(counter, parties):
    """Call it after storing a partial result. The last to arrive sees them all, and leaves the counter at 0."""
    tl.debug_barrier()  # one thread counts for the program, so the stores of the others must come first
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == parties - 1
    tl.store(counter, 0, mask=is_last)
    return is_last
