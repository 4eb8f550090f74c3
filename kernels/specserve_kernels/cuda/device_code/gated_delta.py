"""Gated DeltaNet over the jobs that `gated_delta_jobs` lists, in three launches for each layer.

With a row for each token of a chunk, S the state at its start, G the log decay since then, and D_ij = exp(G_i - G_j):

    T = inverse(I + beta * below the diagonal(D * K K')) * beta'       P = up to the diagonal(D * Q K')
    U = T (V - exp(G) * K S)                                           O = exp(G) * Q S + P U

and the next chunk starts from exp(G_last) S + K' (exp(G_last - G) * U). `prepare_chunks` computes all that does not
need S, for all jobs at once. `scan_chunks` takes a span's jobs in order. `finish_tokens` applies the norm and the gate.

Each kernel has one shape for all steps. T and P are triangular, so the rows after a token add exact zeros to it, and
it gets the same bits in every job that holds it. Rows without a token are never loaded, since a slot may hold anything.

A record is a token's queries, keys and values, and then each value head's row of T and of P. Its G is kept apart.
"""

import triton
import triton.language as tl

from specserve_kernels import recurrent_ops
from specserve_kernels.cuda.device_code.attention import LOG2_E
from specserve_kernels.cuda.device_code.gated_delta_jobs import (
    CHUNK,
    COMMITS,
    JOB_FIRST_HISTORY,
    JOB_FIRST_OWN,
    JOB_FLAGS,
    JOB_ROWS,
    JOB_SLOT,
    JOB_WORDS,
    NO_RECORD,
    NUM_JOBS,
    PLACE_ROW,
    PLACE_SLOT,
    PLACE_WORDS,
    RESTORES,
    SAVES,
    SCAN_BASE,
    SCAN_END_JOB,
    SCAN_FIRST_JOB,
    SCAN_NEW_BASE,
    SCAN_SLOT,
    SCAN_WORDS,
)
from specserve_kernels.cuda.device_code.overlap import let_next_start, prefetch, wait_for_inputs
from specserve_kernels.cuda.device_code.records import BATCH, CONSTANTS, NODE, SPAN, TREE

L2_NORM_EPS = tl.constexpr(recurrent_ops.L2_NORM_EPS)
# BF16 layers multiply in FP16 too, which has three more bits. Only V, and S, U and O with it, can exceed 1, so they are
# held this many times smaller. They then have room up to a million, and lose far less than the norm's epsilon.
HEADROOM = tl.constexpr(16.0)


@triton.jit
def _times(left, right, total=None):
    return tl.dot(left.to(right.dtype), right, total, input_precision="ieee")


@triton.jit
def _exp(x):
    """Unlike `tl.exp`, it spends no instructions on subnormal results."""
    return tl.exp2(x * LOG2_E)


@triton.jit
def _sigmoid(x):
    """The root is one instruction, where a division is five."""
    root = tl.rsqrt(1.0 + _exp(-x))
    return root * root


@triton.jit
def _find_inputs(job, back, inputs, ring, max_num_tokens, INPUT_WIDTH, RING_WIDTH):
    """For the token `back` places before each row of a job: its record, and where its inputs start."""
    numbers = tl.load(job + JOB_ROWS - back + tl.arange(0, CHUNK))
    ring_rows = numbers - tl.load(job + JOB_FIRST_HISTORY)
    in_batch = inputs + numbers.to(tl.int64) * INPUT_WIDTH
    return numbers, tl.where(numbers < max_num_tokens, in_batch, ring + ring_rows * RING_WIDTH)


@triton.jit
def _convolve(taps, weights, channels, CHANNELS: tl.constexpr):
    """`taps` has the result of `_find_inputs` for the tokens themselves, then for those before them, and so on."""
    total = tl.zeros((CHUNK, channels.shape[0]), tl.float32)
    for back in tl.static_range(len(taps)):
        numbers, starts = taps[back]
        entries = tl.load(starts[:, None] + channels[None, :], mask=numbers[:, None] != NO_RECORD, other=0.0)
        # Each thread loads its own weights. One row of them would go through shared memory, with a wait for each tap.
        weight = tl.load(tl.broadcast_to(weights + (len(taps) - 1 - back) * CHANNELS + channels[None, :], total.shape))
        total = tl.fma(entries.to(tl.float32), weight, total)
    return total * _sigmoid(total)


@triton.jit
def _unit_length(x):
    return x * tl.rsqrt(tl.sum(x * x, axis=1) + L2_NORM_EPS)[:, None]


@triton.jit
def _softplus(x):
    """A head may multiply a small result by a hundred, so the quotient undoes the rounding of 1 + small."""
    small = _exp(-tl.abs(x))
    rounded = 1.0 + small
    return tl.maximum(x, 0.0) + tl.where(rounded == 1.0, small, tl.log(rounded) * (small / (rounded - 1.0)))


@triton.jit
def _invert(lower, OPERANDS: tl.constexpr):
    """The inverse of I + `lower` for each head, by diagonal blocks that double in size.

    A series of powers would take as many products, and cancel badly where keys repeat.
    """
    rows, columns = tl.arange(0, CHUNK)[None, :, None], tl.arange(0, CHUNK)[None, None, :]
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ columns) == 1, -lower, 0.0))
    for level in tl.static_range(1, 4):
        between_blocks = tl.where((rows ^ columns) >> level == 1, -lower, 0.0).to(OPERANDS)
        inverse = _times(_times(inverse, between_blocks), inverse.to(OPERANDS), inverse)
    return inverse


@triton.jit
def _triangles(queries, keys, betas, log_decays):
    """T and P for several heads, whose `betas` and `log_decays` are [heads, rows]."""
    rows, columns = tl.arange(0, CHUNK)[None, :, None], tl.arange(0, CHUNK)[None, None, :]
    key_products, query_products = _times(keys, tl.trans(keys)), _times(queries, tl.trans(keys))
    decays = _exp(log_decays[:, :, None] - log_decays[:, None, :])
    lower = tl.where(columns < rows, betas[:, :, None] * decays * key_products[None, :, :], 0.0)
    solution = tl.where(columns <= rows, _invert(lower, keys.dtype) * betas[:, None, :], 0.0)
    return solution, tl.where(columns <= rows, decays * query_products[None, :, :], 0.0)


@triton.jit(do_not_specialize=["max_num_tokens"])
def prepare_chunks(
    counts, jobs, inputs, rings, conv, decay_rates, step_biases, records, all_log_decays, ring_stride, max_num_tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr, CONV_WIDTH: tl.constexpr,
    RING_WIDTH: tl.constexpr, BLOCK_GROUP: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """The grid is (twice the key heads, workers). The second half convolves the values, and the first does the rest."""
    let_next_start(OVERLAPS)
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    FIRST_VALUE: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = FIRST_VALUE + HEADS * DIM
    INPUT_WIDTH: tl.constexpr = CHANNELS + HEADS * (DIM + 2)
    key_head, lanes = tl.program_id(0) % KEY_HEADS, tl.arange(0, CHUNK)
    for number in range(tl.program_id(1), tl.load(counts + NUM_JOBS), tl.num_programs(1)):
        job = jobs + number * JOB_WORDS
        ring = rings + tl.load(job + JOB_SLOT).to(tl.int64) * ring_stride
        taps = ()  # type: tuple[tuple[tl.tensor, tl.tensor], ...]
        for back in tl.static_range(CONV_WIDTH):
            taps += (_find_inputs(job, back, inputs, ring, max_num_tokens, INPUT_WIDTH, RING_WIDTH),)
        numbers, starts = taps[0]
        is_own = (numbers != NO_RECORD) & (lanes >= tl.load(job + JOB_FIRST_OWN))
        own = records + numbers.to(tl.int64)[:, None] * (CHANNELS + HEADS * 2 * CHUNK)
        wait_for_inputs(OVERLAPS)

        if tl.program_id(0) >= KEY_HEADS:
            for member in tl.static_range(GROUP):
                columns = FIRST_VALUE + (key_head * GROUP + member) * DIM + tl.arange(0, DIM)
                values = _convolve(taps, conv, columns, CHANNELS) * (1.0 / HEADROOM)
                tl.store(own + columns[None, :], values, mask=is_own[:, None])
        else:
            members = tl.arange(0, BLOCK_GROUP)[:, None]
            heads, is_head = key_head * GROUP + members, members < GROUP
            is_loaded, is_stored = is_head & (numbers != NO_RECORD)[None, :], is_head & is_own[None, :]
            # A ring's rows lack the output gates.
            first_betas = (starts + tl.where(numbers < max_num_tokens, CHANNELS + HEADS * DIM, CHANNELS))[None, :]
            betas = _sigmoid(tl.load(first_betas + heads, is_loaded, 0.0).to(tl.float32))
            steps = tl.load(first_betas + HEADS + heads, is_loaded, 0.0).to(tl.float32)
            rates, biases = tl.load(decay_rates + heads, is_head, 0.0), tl.load(step_biases + heads, is_head, 0.0)

            query_columns = key_head * KEY_DIM + tl.arange(0, KEY_DIM)
            key_columns = KEY_HEADS * KEY_DIM + query_columns
            queries = _unit_length(_convolve(taps, conv, query_columns, CHANNELS)).to(records.dtype.element_ty)
            keys = _unit_length(_convolve(taps, conv, key_columns, CHANNELS)).to(records.dtype.element_ty)
            tl.store(own + query_columns[None, :], queries, mask=(is_own & (numbers < max_num_tokens))[:, None])
            tl.store(own + key_columns[None, :], keys, mask=is_own[:, None])

            log_decays = tl.cumsum(-rates * _softplus(steps + biases), axis=1)
            solution, weights = _triangles(queries, keys, betas, log_decays)
            entries = own[None, :, :] + CHANNELS + heads[:, :, None] * (2 * CHUNK) + lanes[None, None, :]
            tl.store(entries, solution, mask=is_stored[:, :, None])
            tl.store(entries + CHUNK, weights, mask=is_stored[:, :, None])
            tl.store(all_log_decays + numbers[None, :] * HEADS + heads, log_decays, mask=is_stored)
    if tl.program_id(1) == 0:
        wait_for_inputs(OVERLAPS)


@triton.jit
def _as_tile(entries, COLUMNS: tl.constexpr):
    """A state is stored in the order in which threads hold a product, so it needs no pass through shared memory."""
    KEY_DIM: tl.constexpr = entries.shape[0] // COLUMNS
    by_thread = tl.reshape(entries, (KEY_DIM // 8, COLUMNS // 16, 8, 4, 2, 2))
    return tl.reshape(tl.permute(by_thread, (1, 4, 2, 0, 3, 5)), (COLUMNS, KEY_DIM))


@triton.jit
def _as_stored(tile):
    by_entry = tl.reshape(tile, (tile.shape[0] // 16, 2, 8, tile.shape[1] // 8, 4, 2))
    return tl.reshape(tl.permute(by_entry, (3, 0, 2, 4, 1, 5)), (tile.shape[0] * tile.shape[1],))


@triton.jit(do_not_specialize=["max_num_tokens"])
def scan_chunks(
    header, scans, jobs, records, all_log_decays, states, bases, out, state_stride, max_num_tokens,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_DIM: tl.constexpr, DIM: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAPS: tl.constexpr,
):  # fmt: skip
    """The grid is (blocks of value columns, workers). Outputs still lack their scale and the norm.

    It computes with the transposes of S, U and O. Each product is then the left operand of the next, and so stays in
    the registers of the warp that has its columns.
    """
    let_next_start(OVERLAPS)
    FIRST_VALUE: tl.constexpr = 2 * KEY_HEADS * KEY_DIM
    CHANNELS: tl.constexpr = FIRST_VALUE + HEADS * DIM
    head, lanes = tl.program_id(0) * COLUMNS // DIM, tl.arange(0, CHUNK)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    query_columns = (head // (HEADS // KEY_HEADS) * KEY_DIM + tl.arange(0, KEY_DIM))[None, :]
    solution_columns = (CHANNELS + head * (2 * CHUNK) + lanes)[None, :]
    own_states = states + tl.program_id(0) * (COLUMNS * KEY_DIM)
    identity = tl.where(lanes[:, None] == lanes[None, :], 1.0, 0.0).to(records.dtype.element_ty)
    num_spans = tl.load(header + BATCH.num_spans)
    for from_last in range(tl.program_id(1), num_spans, tl.num_programs(1)):  # prefills come last, and take longest
        scan = scans + (num_spans - 1 - from_last) * SCAN_WORDS
        first_job, end_job = tl.load(scan + SCAN_FIRST_JOB), tl.load(scan + SCAN_END_JOB)
        slot = tl.load(scan + SCAN_SLOT).to(tl.int64) * state_stride
        stored = own_states + slot + tl.arange(0, COLUMNS * KEY_DIM)
        # An earlier pass wrote the state, so it can arrive while the kernels before this one still run.
        state = _as_tile(tl.load(stored, (tl.load(scan + SCAN_BASE) > 0) & (first_job < end_job), 0.0), COLUMNS)
        saved = state
        wait_for_inputs(OVERLAPS)
        tl.store(bases + slot, tl.load(scan + SCAN_NEW_BASE), mask=(tl.program_id(0) == 0) & (first_job < end_job))
        if OVERLAPS and from_last + tl.num_programs(1) < num_spans:
            next_slot = tl.load(scan - tl.num_programs(1) * SCAN_WORDS + SCAN_SLOT).to(tl.int64) * state_stride
            threads = tl.arange(0, 128)
            prefetch(own_states + next_slot + 0 * threads, threads == 0, 4 * COLUMNS * KEY_DIM)

        for number in range(first_job, end_job):
            job = jobs + number * JOB_WORDS
            flags, numbers = tl.load(job + JOB_FLAGS), tl.load(job + JOB_ROWS + lanes)
            exists = (numbers != NO_RECORD)[:, None]
            is_output = exists & (numbers < max_num_tokens)[:, None]
            own = records + numbers.to(tl.int64)[:, None] * (CHANNELS + HEADS * 2 * CHUNK)
            queries = tl.load(own + query_columns, is_output, 0.0)
            keys = tl.load(own + KEY_HEADS * KEY_DIM + query_columns, exists, 0.0)
            values = tl.load(own + FIRST_VALUE + columns[None, :], exists, 0.0)
            solution = tl.load(own + solution_columns, exists, 0.0)
            weights = tl.load(own + CHUNK + solution_columns, is_output, 0.0)
            log_decays = tl.load(all_log_decays + numbers * HEADS + head, numbers != NO_RECORD, 0.0)

            state = tl.where(flags & RESTORES != 0, saved, state)
            saved = tl.where(flags & SAVES != 0, state, saved)
            decays, rounded = _exp(log_decays)[None, :], state.to(keys.dtype)
            # The compiler loads 16-bit tiles ahead only for a product, so the values are multiplied by the identity.
            errors = _times(tl.trans(values), identity, _times(rounded, tl.trans(keys)) * -decays)
            updates = _times(errors, tl.trans(solution))
            mixed = _times(updates, tl.trans(weights), _times(rounded, tl.trans(queries)) * decays)
            tl.store(out + numbers.to(tl.int64)[:, None] * (HEADS * DIM) + columns[None, :], tl.trans(mixed), is_output)
            # After a chunk that is not full this state means nothing, and no job goes on from it.
            whole = tl.sum(tl.where(lanes == CHUNK - 1, log_decays, 0.0))
            state = _times(updates * _exp(whole - log_decays)[None, :], keys, state * _exp(whole))
            if flags & COMMITS:
                tl.store(stored, _as_stored(state))
    if tl.program_id(1) == 0:
        wait_for_inputs(OVERLAPS)


@triton.jit
def finish_tokens(
    index, places, inputs, norm, rings, out, ring_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, CHANNELS: tl.constexpr, RING_WIDTH: tl.constexpr, SCALE: tl.constexpr,
    EPS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_CHANNELS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    """The grid is (tokens, blocks of heads). It also puts the inputs into the ring, which nothing reads any more."""
    let_next_start(OVERLAPS)
    token = tl.program_id(0).to(tl.int64)
    if token < tl.load(index):
        own, place = inputs + token * (CHANNELS + HEADS * (DIM + 2)), places + token * PLACE_WORDS
        heads, dims = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, DIM)[None, :]
        weight, slot, row = tl.load(norm + dims), tl.load(place + PLACE_SLOT), tl.load(place + PLACE_ROW)
        channels = tl.program_id(1) * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
        scalars = tl.program_id(1) * (2 * BLOCK_HEADS) + tl.arange(0, 2 * BLOCK_HEADS)
        keeps_channel, keeps_scalar = (row >= 0) & (channels < CHANNELS), (row >= 0) & (scalars < 2 * HEADS)
        wait_for_inputs(OVERLAPS)

        entries = out + (token * HEADS + heads) * DIM + dims
        mixed = tl.load(entries, heads < HEADS, 0.0).to(tl.float32) * (SCALE * HEADROOM)
        gates = tl.load(own + CHANNELS + heads * DIM + dims, heads < HEADS, 0.0).to(tl.float32)
        kept_channels = tl.load(own + channels, keeps_channel)
        kept_scalars = tl.load(own + CHANNELS + HEADS * DIM + scalars, keeps_scalar)
        factor = tl.rsqrt(tl.sum(mixed * mixed, axis=1) * (1.0 / DIM) + EPS)[:, None]
        tl.debug_barrier()  # in a small block several threads load an entry, and one of them overwrites it
        tl.store(entries, mixed * factor * weight * gates * _sigmoid(gates), mask=heads < HEADS)
        kept = rings + slot.to(tl.int64) * ring_stride + row * RING_WIDTH
        tl.store(kept + channels, kept_channels, mask=keeps_channel)
        tl.store(kept + CHANNELS + scalars, kept_scalars, mask=keeps_scalar)
    elif token == 0:
        wait_for_inputs(OVERLAPS)


@triton.jit(do_not_specialize=["ring_size"])
def move_accepted(
    header, spans, trees, all_nodes, state_slots, rings, ring_stride, layer_stride, ring_size,
    RING_WIDTH: tl.constexpr, NODES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid is (layers, workers). Parents come first in a pass, so no move overwrites the source of a later one."""
    for number in range(tl.program_id(1), tl.load(header + BATCH.num_spans), tl.num_programs(1)):
        span = spans + number * SPAN.words
        if tl.load(span + SPAN.num_nodes) > 0:
            end = tl.load(span + SPAN.start) + tl.load(span + SPAN.num_known)
            slot = tl.load(state_slots + tl.load(span + SPAN.request)).to(tl.int64)
            ring = rings + slot * ring_stride + tl.program_id(0).to(tl.int64) * layer_stride
            ids = tl.arange(0, NODES)
            each = all_nodes + (number * NODES + ids) * NODE.words
            sources, targets = tl.load(each + NODE.order), tl.load(each + NODE.depth) - 1
            is_accepted = (tl.load(each + NODE.outcome) & CONSTANTS.ACCEPTED) != 0
            moves = is_accepted & (sources > targets) & (ids < tl.load(trees + number * TREE.words + TREE.num_nodes))
            # Once a node of the accepted path is out of place, all after it are.
            end_target = tl.max(tl.where(moves, targets, -1)) + 1
            for target in range(end_target - tl.sum(moves.to(tl.int32)), end_target):
                source = tl.sum(tl.where(moves & (targets == target), sources, 0))
                for first in range(0, RING_WIDTH, BLOCK):
                    columns = first + tl.arange(0, BLOCK)
                    entries = tl.load(ring + (end + source) % ring_size * RING_WIDTH + columns, columns < RING_WIDTH)
                    tl.store(ring + (end + target) % ring_size * RING_WIDTH + columns, entries, columns < RING_WIDTH)
                tl.debug_barrier()
