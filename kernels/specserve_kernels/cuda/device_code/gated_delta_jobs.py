"""Lists the work of the Gated DeltaNet kernels, once for all layers of a pass.

A *job* is one chunk of one path, with each token in the row of its position. A span's jobs are in the order of the
scan: the chunks of known tokens from the base on, and then, for each leaf of its tree, the chunks of that leaf's path.

The kernels pass on what they know of a token in a *record*. A token of the batch has the record of its own number.
The records from `max_num_tokens` on are for *history*, the tokens of earlier passes: one for each row of a span's ring.
"""

import triton
import triton.language as tl

from specserve_kernels import chunks, recurrent_ops
from specserve_kernels.cuda.device_code.numbers import arrives_last
from specserve_kernels.cuda.device_code.records import BATCH, REQUEST, SPAN

CHUNK, PROMPT_LAG = tl.constexpr(chunks.CHUNK), tl.constexpr(chunks.PROMPT_LAG)

# The words of a job. Its rows hold record numbers, and the words before them hold those that the convolution reaches.
# Paths share tokens, so a job writes only the records from its FIRST_OWN row on.
JOB_SLOT, JOB_FIRST_HISTORY, JOB_FIRST_OWN, JOB_FLAGS = map(tl.constexpr, range(4))
JOB_ROWS, JOB_WORDS = tl.constexpr(chunks.CHUNK), tl.constexpr(2 * chunks.CHUNK)
_FIRST_REACHED = tl.constexpr(chunks.CHUNK - recurrent_ops.MAX_CONV_WIDTH)
NO_RECORD = tl.constexpr(-1)
# The scan sets the state aside before the first path, goes back to it before each other one, and stores it in the slot
# after the job that reaches the new base.
SAVES, RESTORES, COMMITS = map(tl.constexpr, (1, 2, 4))

# The words of a scan. There is one for each span.
SCAN_SLOT, SCAN_FIRST_JOB, SCAN_END_JOB, SCAN_BASE, SCAN_NEW_BASE, SCAN_WORDS = map(tl.constexpr, range(6))
# The words of a token's place in a ring. The row is negative if no later pass needs the token.
PLACE_SLOT, PLACE_ROW, PLACE_WORDS = map(tl.constexpr, range(3))
# The words of the counts. The last two are 0 between launches.
NUM_JOBS, _JOBS_TAKEN, _ARRIVALS, COUNT_WORDS = map(tl.constexpr, range(4))


@triton.jit
def _write_jobs(jobs, is_wanted, chunk, last, first_own, flags, origin):
    """All but the rows of tree nodes. `chunk`, `last` and `first_own` are positions."""
    slot, start, root, first_token, first_history, ring_size = origin
    tl.store(jobs + JOB_SLOT, slot, mask=is_wanted)
    tl.store(jobs + JOB_FIRST_HISTORY, first_history, mask=is_wanted)
    tl.store(jobs + JOB_FIRST_OWN, first_own - chunk, mask=is_wanted)
    tl.store(jobs + JOB_FLAGS, flags, mask=is_wanted)
    words = tl.arange(0, JOB_WORDS)[None, :]
    position = chunk[:, None] + words - JOB_ROWS
    exists = (position >= 0) & (position <= last[:, None])
    records = tl.where(position < start, first_history + position % ring_size, first_token + position - start)
    is_written = is_wanted[:, None] & (words >= _FIRST_REACHED) & ~(exists & (position > root))
    tl.store(jobs[:, None] + words, tl.where(exists, records, NO_RECORD), mask=is_written)


@triton.jit
def _read_tree(tokens, is_node, root, positions, ancestors, MAX_DEPTH: tl.constexpr):
    """Each node's depth, whether it is a leaf, and for each leaf which nodes are on its path."""
    depths = tl.load(positions + tokens, is_node, 0) - root
    paths = ancestors + tokens * MAX_DEPTH - 1
    slots = tl.load(paths + depths, is_node, 0)
    may_lead = is_node[:, None] & is_node[None, :] & (depths[None, :] <= depths[:, None])
    leads = may_lead & (tl.load(paths[:, None] + depths[None, :], may_lead, 0) == slots[None, :])
    is_leaf = tl.sum(leads.to(tl.int32), axis=0) == 1
    return depths, is_leaf, leads & is_leaf[:, None]


@triton.jit
def _write_paths(paths, counts, fork, tokens, ends, is_leaf, is_on_path, origin):
    """A leaf's `counts` jobs start at `paths`, with the chunk at `fork`. A token belongs to the first leaf below it."""
    lanes = tl.arange(0, tokens.shape[0])
    owners = tl.min(tl.where(is_on_path, lanes[:, None], tokens.shape[0]), axis=0)
    is_first = lanes == tl.min(tl.where(is_leaf, lanes, tokens.shape[0]))
    first_own = tl.where(is_first, fork, ends + 1 - tl.sum((owners[None, :] == lanes[:, None]).to(tl.int32), axis=1))
    for index in range(tl.max(counts)):
        flags = tl.where(index == 0, tl.where(is_first, SAVES, RESTORES), 0)
        chunk = tl.zeros_like(ends) + fork + index * CHUNK
        _write_jobs(paths + index * JOB_WORDS, index < counts, chunk, ends, first_own, flags, origin)

    indices, words = ((ends - fork) // CHUNK)[None, :], (ends % CHUNK + JOB_ROWS)[None, :]
    in_own_job = paths[:, None] + indices * JOB_WORDS + words
    tl.store(in_own_job, tokens[None, :], mask=is_on_path)
    is_reached = is_on_path & (indices + 1 < counts[:, None]) & (words - CHUNK >= _FIRST_REACHED)
    tl.store(in_own_job + JOB_WORDS - CHUNK, tokens[None, :], mask=is_reached)


@triton.jit(do_not_specialize=["max_num_tokens", "ring_size"])
def list_delta_jobs(
    header, spans, requests, state_slots, positions, ancestors, bases, counts, jobs, scans, places,
    base_stride, max_num_tokens, ring_size,
    REACH: tl.constexpr, MAX_DEPTH: tl.constexpr, NODES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`bases` are those of any one layer. The spans take their jobs in any order, which changes no bit."""
    for number in range(tl.program_id(0), tl.load(header + BATCH.num_spans), tl.num_programs(0)):
        span, scan = spans + number * SPAN.words, scans + number * SCAN_WORDS
        request, first_token = tl.load(span + SPAN.request), tl.load(span + SPAN.first_token)
        start, num_known = tl.load(span + SPAN.start), tl.load(span + SPAN.num_known)
        slot, root = tl.load(state_slots + request), start + num_known - 1

        # Only a pass that is just timed finds a base outside these bounds.
        earliest = tl.cdiv(tl.maximum(start + REACH - ring_size, 0), CHUNK)
        base = tl.load(bases + slot.to(tl.int64) * base_stride) // CHUNK
        base = tl.minimum(tl.maximum(base, earliest), start // CHUNK) * CHUNK
        lag = tl.where(root < tl.load(requests + request * REQUEST.words + REQUEST.prompt_length), PROMPT_LAG, 0)
        new_base = tl.maximum(tl.maximum(root - lag, 0) // CHUNK * CHUNK, base)
        origin = slot, start, root, first_token, max_num_tokens + number * ring_size, ring_size

        last, num_path_jobs = root, 0
        if MAX_DEPTH:
            num_nodes, tokens = tl.load(span + SPAN.num_nodes), first_token + num_known + tl.arange(0, NODES)
            is_node = tl.arange(0, NODES) < num_nodes
            depths, is_leaf, is_on_path = _read_tree(
                tokens, is_node & (num_known > 0), root, positions, ancestors, MAX_DEPTH
            )
            path_jobs = tl.where(is_leaf, (root + depths) // CHUNK - (root + 1) // CHUNK + 1, 0)
            last, num_path_jobs = root + tl.minimum(num_nodes, 1), tl.sum(path_jobs)
            rows = tl.where(num_known > 0, (root + 1 + tl.arange(0, NODES)) % ring_size, -1)
            tl.store(places + tokens * PLACE_WORDS + PLACE_SLOT, slot, mask=is_node)
            tl.store(places + tokens * PLACE_WORDS + PLACE_ROW, rows, mask=is_node)
        # With a tree, the chunk of its first nodes is left to the paths.
        num_known_jobs = tl.where(num_known > 0, (last - base) // CHUNK + tl.where(num_path_jobs > 0, 0, 1), 0)
        first_job = tl.atomic_add(counts + _JOBS_TAKEN, num_known_jobs + num_path_jobs)

        for first in range(0, num_known_jobs, BLOCK):
            indices = first + tl.arange(0, BLOCK)
            chunk = base + indices * CHUNK
            _write_jobs(
                jobs + (first_job + indices) * JOB_WORDS, indices < num_known_jobs, chunk, tl.zeros_like(chunk) + last,
                chunk, tl.where(chunk + CHUNK == new_base, COMMITS, 0), origin,
            )  # fmt: skip
        if MAX_DEPTH:  # noqa: SIM102 (the first is decided at compile time)
            if num_path_jobs > 0:
                paths = jobs + (first_job + num_known_jobs + tl.cumsum(path_jobs) - path_jobs) * JOB_WORDS
                fork = last // CHUNK * CHUNK
                _write_paths(paths, path_jobs, fork, tokens, root + depths, is_leaf, is_on_path, origin)

        for first in range(start, root + 1, BLOCK * CHUNK):
            position = first + tl.arange(0, BLOCK * CHUNK)
            own = places + (first_token + position - start) * PLACE_WORDS
            tl.store(own + PLACE_SLOT, slot, mask=position <= root)
            tl.store(own + PLACE_ROW, tl.where(position < new_base - REACH, -1, position % ring_size), position <= root)
        tl.store(scan + SCAN_SLOT, slot)
        tl.store(scan + SCAN_FIRST_JOB, first_job)
        tl.store(scan + SCAN_END_JOB, first_job + num_known_jobs + num_path_jobs)
        tl.store(scan + SCAN_BASE, base)
        tl.store(scan + SCAN_NEW_BASE, new_base)
    if arrives_last(counts + _ARRIVALS, tl.num_programs(0)):
        tl.store(counts + NUM_JOBS, tl.atomic_xchg(counts + _JOBS_TAKEN, 0))
