"""Programmatic dependent launch: from sm_90 on, a layer's kernel starts while the one before it still runs.

A kernel that takes OVERLAPS writes only activations, KV and recurrent state. It may read weights, the batch's layout
and its own layer's stored state at once, and must call `wait_for_inputs` before it touches anything else. The kernel
after it relies on that wait too, so at least one program has to make it, even in an empty batch.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(OVERLAPS: tl.constexpr):
    if OVERLAPS:
        gdc_wait()


@triton.jit
def let_next_start(OVERLAPS: tl.constexpr):
    if OVERLAPS:
        gdc_launch_dependents()


@triton.jit
def prefetch(starts, is_wanted, BYTES: tl.constexpr):
    """Into the L2 cache, so that the memory is busy while the kernel waits. Addresses and sizes are multiples of 16."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $3; mov.b32 $0, 0; }",
        "=r,l,r,r",
        [starts.to(tl.int64, bitcast=True), is_wanted.to(tl.int32), tl.full(starts.shape, BYTES, tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def nothing(OVERLAPS: tl.constexpr):
    wait_for_inputs(OVERLAPS)
