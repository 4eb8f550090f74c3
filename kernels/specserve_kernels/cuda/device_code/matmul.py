"""One matmul for every weight format, whose layouts `packing.py` describes.

The weights are the first operand: that is the one that Hopper reads from registers, where they are dequantized, and
it lets a tile have as few as 16 rows. An output is the sum, in order, of SPLITS chains over equal shares of the
inputs. Whether one program or several compute the chains changes no bit.
"""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.numbers import activate, arrives_last, widen_fp8
from specserve_kernels.cuda.device_code.overlap import let_next_start, prefetch, wait_for_inputs

CHUNK = tl.constexpr(128)  # inputs whose 4-bit codes are packed together


@triton.jit
def _inputs(x, live, first, K: tl.constexpr, STEP: tl.constexpr, IS_EVEN: tl.constexpr):
    """[STEP, rows]"""
    inputs = first + tl.arange(0, STEP)[:, None]
    return tl.load(x + inputs, mask=live if IS_EVEN else live & (inputs < K), other=0.0)


@triton.jit
def _dequantize(values, groups, outputs, first, N: tl.constexpr, GROUP: tl.constexpr):
    """The compiler loads a tile ahead only if it has a whole word for each thread. So an offset and its scale are one
    word, and they are loaded for each quarter of the inputs even if those share a group.
    """
    dtype: tl.constexpr = values.dtype
    STEP: tl.constexpr = min(GROUP, values.shape[1] // 4)
    places = (first + tl.arange(0, values.shape[1] // STEP)[None, :] * STEP) // GROUP * N + outputs[:, None]
    if dtype == tl.float32:
        offsets, scales = tl.load(groups + 2 * places), tl.load(groups + 2 * places + 1)
    else:
        pairs = tl.load(groups.to(tl.pointer_type(tl.int32)) + places)
        offsets, scales = pairs.to(tl.int16).to(dtype, bitcast=True), (pairs >> 16).to(tl.int16).to(dtype, bitcast=True)
    by_step = tl.reshape(values, (values.shape[0], values.shape[1] // STEP, STEP))
    return tl.reshape((by_step - offsets[:, :, None]) * scales[:, :, None], values.shape)


@triton.jit
def _by_run(words):
    """From a chunk's [outputs, words] to [outputs, runs of 32 inputs, 1 for the nibbles, threads]."""
    return tl.permute(tl.reshape(words, (words.shape[0], 4, 4)), (0, 2, 1))[:, :, None, :]


@triton.jit
def _halves(pairs):
    """The two 16-bit halves of each word, in a last dimension."""
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    # This copy is free. Without it, the compiler swaps the halves of every word, and then swaps them back.
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [halves], tl.int16, is_pure=True, pack=2)


@triton.jit
def _nibbles(words, low_nibbles, dtype: tl.constexpr):
    """From [outputs, words] to [outputs, CHUNK]: each code plus a constant, which the offsets include.

    OR-ing a code into a mantissa is cheaper than converting it. One instruction masks and ORs both halves of a word,
    unless both of its operands are constants, so the mask is an argument.
    """
    BASES: tl.constexpr = 0x43004300 if dtype == tl.bfloat16 else 0x64006400 if dtype == tl.float16 else 0
    pairs = _by_run(words) >> 4 * tl.arange(0, 4)[None, None, :, None] & low_nibbles | BASES
    return tl.reshape(_halves(pairs).to(dtype, bitcast=dtype != tl.float32), (words.shape[0], CHUNK))


@triton.jit
def _fp4_weights(words, groups, outputs, first, N: tl.constexpr, GROUP: tl.constexpr, dtype: tl.constexpr):
    """[outputs, CHUNK]. A code times its scale has six significant bits, so 16 bits hold the product exactly.

    A code's sign, exponent and mantissa are moved to those of a 16-bit float, at the bottom of its range, where E2M1's
    subnormal is one too. BF16's range is wider than FP16's by 2^112, which its scales make up for.
    """
    IS_BF16: tl.constexpr = dtype == tl.bfloat16
    narrow: tl.constexpr = tl.bfloat16 if IS_BF16 else tl.float16
    OUTPUTS: tl.constexpr = words.shape[0]
    raised = _by_run(words).to(tl.uint32, bitcast=True) << (12 - 4 * tl.arange(0, 4)[None, None, :, None]).to(tl.uint32)
    pairs = raised & 0x80008000 | (raised & 0x70007000) >> (6 if IS_BF16 else 3)
    values = tl.reshape(_halves(pairs).to(narrow, bitcast=True), (OUTPUTS, CHUNK // GROUP, GROUP))

    # As in `_dequantize`, each scale is loaded with its whole word.
    WORDS: tl.constexpr = CHUNK // GROUP // 4
    group = tl.arange(0, CHUNK // GROUP)[None, :]
    own = groups.to(tl.pointer_type(tl.int32)) + (first // CHUNK * N + outputs[:, None]) * WORDS
    scale_bytes = tl.load(own + group // 4) >> 8 * (group % 4) & 0xFF
    scales = (scale_bytes << 4 | 0x7000 if IS_BF16 else scale_bytes << 7).to(tl.int16).to(narrow, bitcast=True)
    return tl.reshape(values.to(dtype) * scales.to(dtype)[:, :, None], (OUTPUTS, CHUNK))


@triton.jit
def _chain(
    x, live, codes, groups, outputs, start, low_nibbles,
    FORMAT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STORED_K: tl.constexpr, SPLITS: tl.constexpr,
    GROUP: tl.constexpr, NATIVE_FP8: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = x.dtype.element_ty
    IS_EVEN: tl.constexpr = K % BLOCK_K == 0
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for done in range(0, STORED_K // SPLITS if SPLITS > 1 else K, BLOCK_K):
        first = tl.multiple_of(start + done, BLOCK_K)
        if FORMAT == "int4" or FORMAT == "fp4":
            for chunk in tl.static_range(0, BLOCK_K, CHUNK):
                own = codes + (first + chunk) // 8 * N + outputs[:, None] * (CHUNK // 8)
                words = tl.load(own + tl.arange(0, CHUNK // 8)[None, :])
                if FORMAT == "fp4":
                    weights = _fp4_weights(words, groups, outputs, first + chunk, N, GROUP, dtype)
                else:
                    values = _nibbles(words, low_nibbles, dtype)
                    weights = _dequantize(values, groups, outputs, first + chunk, N, GROUP)
                inputs = _inputs(x, live, first + chunk, K, CHUNK, IS_EVEN)
                total = tl.dot(weights, inputs, total, input_precision="ieee")
        else:
            weights = tl.load(codes + outputs[:, None] * STORED_K + first + tl.arange(0, BLOCK_K)[None, :])
            inputs = _inputs(x, live, first, K, BLOCK_K, IS_EVEN)
            if FORMAT == "fp8 x fp8":
                # Hopper's FP8 sums keep about 14 bits, so each 128 inputs are added to the total in FP32.
                weights, inputs = weights.to(tl.float8e4nv, bitcast=True), inputs.to(tl.float8e4nv, bitcast=True)
                total = tl.dot(weights, inputs, total, max_num_imprecise_acc=128)
            else:
                weights = widen_fp8(weights, 3, NATIVE_FP8, dtype) if FORMAT == "fp8" else weights.to(dtype)
                if groups is not None:
                    weights = _dequantize(weights, groups, outputs, first, N, GROUP)
                total = tl.dot(weights, inputs, total, input_precision="ieee")
    return total


@triton.jit
def _chain_by_tma(x_tiles, code_tiles, first_row, first_output, K: tl.constexpr):
    """Plain weights, fetched by the copy engine (TMA). The tile's longer side is the instruction's second operand."""
    BLOCK_M: tl.constexpr = x_tiles.block_shape[0]
    BLOCK_N: tl.constexpr = code_tiles.block_shape[0]
    ROWS_FIRST: tl.constexpr = BLOCK_M >= 64 and BLOCK_N >= BLOCK_M
    total = tl.zeros((BLOCK_M, BLOCK_N) if ROWS_FIRST else (BLOCK_N, BLOCK_M), tl.float32)
    for first in range(0, K, x_tiles.block_shape[1]):
        inputs, weights = x_tiles.load([first_row, first]), code_tiles.load([first_output, first])
        total = tl.dot(inputs, weights.T, total) if ROWS_FIRST else tl.dot(weights, inputs.T, total)
    return total.T if ROWS_FIRST else total


@triton.jit
def _prefetch_weights(
    codes, groups, first_output, start,
    FORMAT: tl.constexpr, N: tl.constexpr, STORED_K: tl.constexpr, GROUP: tl.constexpr,
    BLOCK_N: tl.constexpr, INPUTS: tl.constexpr,
):  # fmt: skip
    """The first INPUTS of a program's share."""
    lanes = tl.arange(0, 256)
    if FORMAT == "int4" or FORMAT == "fp4":
        firsts, is_wanted = start + lanes * CHUNK, lanes < INPUTS // CHUNK
        prefetch(codes + firsts // 8 * N + first_output * (CHUNK // 8), is_wanted, BLOCK_N * CHUNK // 2)
        if FORMAT == "fp4":
            prefetch(
                groups + firsts // GROUP * N + first_output * (CHUNK // GROUP), is_wanted, BLOCK_N * CHUNK // GROUP
            )
        else:
            prefetch(groups + 2 * (firsts // GROUP * N + first_output), is_wanted, BLOCK_N * 4)
    else:
        BYTES: tl.constexpr = INPUTS * codes.dtype.element_ty.primitive_bitwidth // 8
        prefetch(codes + (first_output + lanes) * STORED_K + start, lanes < BLOCK_N, BYTES)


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
    if FINISH == "add" and out.dtype.element_ty == tl.float32:
        # Each place has one writer, so the order is fixed. Loading a large tile would spill registers.
        tl.atomic_add(places, result, mask=inside, sem="relaxed")
    else:
        if FINISH == "add":
            result += tl.load(places, mask=inside)
        elif FINISH == "gate":
            result *= activate(tl.load(places, mask=inside, other=0.0).to(tl.float32), GELU)
        tl.store(places, result, mask=inside)


@triton.jit
def matmul(
    index, x, row_scales, codes, groups, output_scales, bias, out, partials, counters, x_tiles, code_tiles,
    low_nibbles, FORMAT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STORED_K: tl.constexpr, SPLITS: tl.constexpr,
    GROUP: tl.constexpr, NATIVE_FP8: tl.constexpr, GATED: tl.constexpr, FINISH: tl.constexpr,
    FIRST_COLUMN: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, GELU: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PREFETCH: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """The grid is (tiles of rows, tiles of outputs, SPLITS if there are `partials`).

    Programs that read the same weights are neighbours, so all but one find them in the L2 cache.
    """
    count, tile = tl.load(index), tl.program_id(1)
    if OVERLAPS and PREFETCH and tl.program_id(0) == 0:
        first_input = tl.program_id(2) * (STORED_K // SPLITS)
        _prefetch_weights(codes, groups, tile * BLOCK_N, first_input, FORMAT, N, STORED_K, GROUP, BLOCK_N, PREFETCH)
    wait_for_inputs(OVERLAPS)
    if tl.program_id(0) * BLOCK_M < count:
        rows = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        outputs = tile * BLOCK_N + tl.arange(0, BLOCK_N)
        own, live = x + rows[None, :].to(tl.int64) * K, rows[None, :] < count
        if x_tiles is not None:
            total = _chain_by_tma(x_tiles, code_tiles, tl.program_id(0) * BLOCK_M, tile * BLOCK_N, K)
        else:
            total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
            for split in range(SPLITS if partials is None else 1):
                start = (split + tl.program_id(2)) * (STORED_K // SPLITS) if SPLITS > 1 else 0
                share = _chain(
                    own, live, codes, groups, outputs, start, low_nibbles,
                    FORMAT, N, K, STORED_K, SPLITS, GROUP, NATIVE_FP8, BLOCK_M, BLOCK_N, BLOCK_K,
                )  # fmt: skip
                total = total + share if SPLITS > 1 and partials is None else share
        let_next_start(OVERLAPS)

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
    index, lists, x, row_scales, codes, groups, output_scales, bias, out, low_nibbles,
    FORMAT: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STORED_K: tl.constexpr, GROUP: tl.constexpr,
    NATIVE_FP8: tl.constexpr, GATED: tl.constexpr, WIDTH: tl.constexpr, TOP_K: tl.constexpr,
    LIST: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The grid is (workers on an expert's rows, tiles of outputs, experts). `x` and `out` have a row for each pair.

    An expert's list is a count, then its pairs. Without `lists`, each row takes all the experts in order.
    """
    tile, expert = tl.program_id(1), tl.program_id(2).to(tl.int64)
    count, all_pairs = tl.load(index if lists is None else lists + expert * LIST), tl.load(index) * TOP_K
    outputs = tile * BLOCK_N + tl.arange(0, BLOCK_N)
    tables = expert * ((1 if FORMAT == "fp4" else 2) * N * ((STORED_K + GROUP - 1) // GROUP))
    for first in range(tl.program_id(0) * BLOCK_M, count, tl.num_programs(0) * BLOCK_M):
        places = first + tl.arange(0, BLOCK_M)
        if lists is None:
            pairs = places * TOP_K + tl.program_id(2)
        else:
            pairs = tl.load(lists + expert * LIST + 1 + places, mask=places < count, other=all_pairs)
        total = _chain(
            x + pairs[None, :].to(tl.int64) * K, places[None, :] < count,
            codes + expert * (N * STORED_K // (8 if FORMAT == "int4" or FORMAT == "fp4" else 1)),
            None if groups is None else groups + tables, outputs, 0, low_nibbles,
            FORMAT, N, K, STORED_K, 1, GROUP, NATIVE_FP8, BLOCK_M, BLOCK_N, BLOCK_K,
        )  # fmt: skip
        _finish(
            total, pairs, all_pairs, expert * N + outputs, tile, row_scales, output_scales, bias, out,
            GATED, "store", 0, WIDTH, WIDTH, False,
        )  # fmt: skip
