"""One matmul for every weight format, whose layouts `packing.py` describes.

The weights are the first operand: that is the one that Hopper reads from registers, where they are dequantized, and
it lets a tile have as few as 16 rows. An output is the sum, in order, of SPLITS chains over equal shares of the
inputs. Whether one program or several compute the chains changes no bit.
"""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.numbers import activate, arrives_last, widen_fp8


@triton.jit
def _inputs(x, live, first, K: tl.constexpr, STEP: tl.constexpr, IS_EVEN: tl.constexpr):
    """[STEP, rows]"""
    inputs = first + tl.arange(0, STEP)[:, None]
    return tl.load(x + inputs, mask=live if IS_EVEN else live & (inputs < K), other=0.0)


@triton.jit
def _nibbles(words, PLANE: tl.constexpr, dtype: tl.constexpr):
    """Each code plus a constant, which the offsets include: OR-ing it into a mantissa is cheaper than converting."""
    codes = words >> (4 * PLANE) & 15
    if dtype == tl.bfloat16:
        values = (codes | 0x4300).to(dtype, bitcast=True)
    elif dtype == tl.float16:
        values = (codes | 0x6400).to(dtype, bitcast=True)
    else:
        values = codes.to(dtype)
    return values


@triton.jit
def _chain(
    x, live, codes, scales, offsets, outputs, start,
    FORMAT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STORED_K: tl.constexpr, SPLITS: tl.constexpr,
    GROUP: tl.constexpr, NATIVE_FP8: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = x.dtype.element_ty
    IS_EVEN: tl.constexpr = K % BLOCK_K == 0
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for done in range(0, STORED_K // SPLITS if SPLITS > 1 else K, BLOCK_K):
        first = tl.multiple_of(start + done, BLOCK_K)
        if FORMAT == "int4":
            RUN: tl.constexpr = BLOCK_K // 4
            words = tl.load(codes + first // 4 * N + outputs[:, None] * RUN + tl.arange(0, RUN)[None, :])
            for plane in tl.static_range(4):
                if plane * RUN % GROUP == 0:
                    group = (first + plane * RUN) // GROUP * N + outputs
                    offset = tl.load(offsets + group)[:, None]
                    if scales is not None:
                        scale = tl.load(scales + group)[:, None]
                weights = _nibbles(words, plane, dtype) - offset
                if scales is not None:
                    weights *= scale
                inputs = _inputs(x, live, first + plane * RUN, K, RUN, IS_EVEN)
                total = tl.dot(weights, inputs, total, input_precision="ieee")
        else:
            weights = tl.load(codes + outputs[:, None] * STORED_K + first + tl.arange(0, BLOCK_K)[None, :])
            inputs = _inputs(x, live, first, K, BLOCK_K, IS_EVEN)
            if FORMAT == "fp8 x fp8":
                # Hopper's FP8 sums keep about 14 bits, so each 128 inputs are added to the total in FP32.
                weights, inputs = weights.to(tl.float8e4nv, bitcast=True), inputs.to(tl.float8e4nv, bitcast=True)
                total = tl.dot(weights, inputs, total, max_num_imprecise_acc=128)
            else:
                group = first // GROUP * N + outputs
                weights = widen_fp8(weights, 3, NATIVE_FP8, dtype) if FORMAT == "fp8" else weights.to(dtype)
                if offsets is not None:
                    weights -= tl.load(offsets + group)[:, None]
                if scales is not None:
                    weights *= tl.load(scales + group)[:, None]
                total = tl.dot(weights, inputs, total, input_precision="ieee")
    return total


@triton.jit
def _finish(
    total, rows, count, outputs, tile, row_scales, output_scales, bias, out,
    GATED: tl.constexpr, FINISH: tl.constexpr, FIRST_COLUMN: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr,
    GELU: tl.constexpr,
):  # fmt: skip
    if output_scales is not None:
        total *= tl.load(output_scales + outputs)[:, None]
    if row_scales is not None:
        total *= tl.load(row_scales + rows, mask=rows < count, other=0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + outputs)[:, None]
    result = tl.trans(total)
    if GATED:
        # Eight rows of the gate alternate with eight of up, which puts both of a pair in one thread.
        eights = tl.reshape(result, (result.shape[0], result.shape[1] // 16, 2, 8))
        gate, up = tl.split(tl.permute(eights, (0, 1, 3, 2)))
        result = tl.reshape(activate(gate, GELU) * up, (result.shape[0], result.shape[1] // 2))
    columns = tile * result.shape[1] + tl.arange(0, result.shape[1])[None, :]
    places = out + rows[:, None].to(tl.int64) * WIDTH + FIRST_COLUMN + columns
    inside = (rows[:, None] < count) & (columns < COLUMNS)
    if FINISH == "add":
        result += tl.load(places, mask=inside)
    elif FINISH == "gate":
        stored = tl.load(places, mask=inside, other=0.0).to(tl.float32)
        result *= activate(stored, GELU)
    tl.store(places, result, mask=inside)


@triton.jit
def matmul(
    index, x, row_scales, codes, scales, offsets, output_scales, bias, out, partials, counters,
    FORMAT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STORED_K: tl.constexpr, SPLITS: tl.constexpr,
    GROUP: tl.constexpr, NATIVE_FP8: tl.constexpr, GATED: tl.constexpr, FINISH: tl.constexpr,
    FIRST_COLUMN: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, GELU: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of rows, tiles of outputs, SPLITS if there are `partials`).

    Programs that read the same weights are neighbours, so all but one find them in the L2 cache.
    """
    count, tile = tl.load(index), tl.program_id(1)
    if tl.program_id(0) * BLOCK_M < count:
        rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        outputs = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        own, live = x + rows[None, :].to(tl.int64) * K, rows[None, :] < count
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for split in range(SPLITS if partials is None else 1):
            start = (split + tl.program_id(2)) * (STORED_K // SPLITS) if SPLITS > 1 else 0
            share = _chain(
                own, live, codes, scales, offsets, outputs, start,
                FORMAT, N, K, STORED_K, SPLITS, GROUP, NATIVE_FP8, BLOCK_M, BLOCK_N, BLOCK_K,
            )  # fmt: skip
            total = total + share if SPLITS > 1 and partials is None else share

        is_whole = True
        if partials is not None:
            places = partials + rows[None, :] * (SPLITS * N) + outputs[:, None]
            tl.store(places + tl.program_id(2) * N, total, mask=live)
            is_whole = arrives_last(counters + tl.program_id(0) * tl.num_programs(1) + tile, SPLITS)
        if is_whole:
            if partials is not None:
                total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
                for other in tl.static_range(SPLITS):
                    total += tl.load(places + other * N, mask=live, other=0.0, cache_modifier=".cg")
            _finish(
                total, rows, count, outputs, tile, row_scales, output_scales, bias, out,
                GATED, FINISH, FIRST_COLUMN, COLUMNS, WIDTH, GELU,
            )  # fmt: skip


@triton.jit
def expert_matmul(
    index, lists, x, row_scales, codes, scales, offsets, output_scales, bias, out,
    FORMAT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STORED_K: tl.constexpr, GROUP: tl.constexpr,
    NATIVE_FP8: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr, LIST: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The grid is (workers on an expert's rows, tiles of outputs, experts). `x` and `out` have a row for each pair.

    An expert's list is a count, then its pairs. Without `lists`, each row takes all the experts in order.
    """
    tile, expert = tl.program_id(1), tl.program_id(2).to(tl.int64)
    count, all_pairs = tl.load(index if lists is None else lists + expert * LIST), tl.load(index) * TOP_K
    outputs, tables = tile * BLOCK_N + tl.arange(0, BLOCK_N), expert * (N * ((STORED_K + GROUP - 1) // GROUP))
    for first in range(tl.program_id(0) * BLOCK_M, count, tl.num_programs(0) * BLOCK_M):
        places = first + tl.arange(0, BLOCK_M)
        if lists is None:
            pairs = places * TOP_K + tl.program_id(2)
        else:
            pairs = tl.load(lists + expert * LIST + 1 + places, mask=places < count, other=all_pairs)
        total = _chain(
            x + pairs[None, :].to(tl.int64) * K, places[None, :] < count,
            codes + expert * (N * STORED_K // (4 if FORMAT == "int4" else 1)),
            None if scales is None else scales + tables, None if offsets is None else offsets + tables, outputs, 0,
            FORMAT, N, K, STORED_K, 1, GROUP, NATIVE_FP8, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        _finish(
            total, pairs, all_pairs, expert * N + outputs, tile, row_scales, output_scales, bias, out,
            GATED, "store", 0, WIDTH, WIDTH, False,
        )  # fmt: skip
