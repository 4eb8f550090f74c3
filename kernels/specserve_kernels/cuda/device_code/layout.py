"""Lays the spans of a pass end to end, and lists attention's jobs. An index holds its count, then its entries."""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.records import BATCH, CONSTANTS, NODE, OUTPUT, SPAN, TREE, pool_slot

JOB_WORDS = tl.constexpr(8)
# So many segments of keys are short, so that one request with a short context has work for many multiprocessors.
SHORT_SEGMENTS = tl.constexpr(16)
LONG_SEGMENT = tl.constexpr(4)  # each later one is as long as so many short ones


@triton.jit
def _nodes_each(spans, num_spans, max_nodes, BLOCK: tl.constexpr):
    """The most nodes that every span can keep, and at least 1. It bisects, and first tries the usual answer."""
    low, high = 1, CONSTANTS.MAX_DEPTH
    middle = high
    while low < high:
        total = 0
        for first in range(0, num_spans, BLOCK):
            numbers = first + tl.arange(0, BLOCK)
            total += tl.sum(
                tl.minimum(tl.load(spans + numbers * SPAN.words + SPAN.num_nodes, numbers < num_spans, 0), middle)
            )
        low, high = tl.where(total <= max_nodes, middle, low), tl.where(total <= max_nodes, high, middle - 1)
        middle = (low + high + 1) // 2
    return low


@triton.jit
def place_spans(
    header, spans, tokens, outputs, slots, input_slots, output_slots,
    GROUPS: tl.constexpr, MAX_TOKENS: tl.constexpr, LAG: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program. It finds where each span's tokens and outputs start."""
    num_spans = tl.load(header + BATCH.num_spans)
    nodes_left = tl.load(header + BATCH.max_nodes)
    num_tokens = 0
    num_outputs = 0
    most = _nodes_each(spans, num_spans, nodes_left, BLOCK)
    for first in range(0, num_spans, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        each, inside = spans + numbers * SPAN.words, numbers < num_spans
        wanted = tl.minimum(tl.load(each + SPAN.num_nodes, inside, 0), most)
        nodes = tl.minimum(wanted, tl.maximum(nodes_left - (tl.cumsum(wanted) - wanted), 0))
        own_tokens = tl.load(each + SPAN.num_known, inside, 0) + nodes
        own_outputs = tl.load(each + SPAN.num_outputs, inside, 0) + nodes
        tl.store(each + SPAN.num_nodes, nodes, mask=inside)
        tl.store(each + SPAN.first_token, num_tokens + tl.cumsum(own_tokens) - own_tokens, mask=inside)
        tl.store(each + SPAN.first_output, num_outputs + tl.cumsum(own_outputs) - own_outputs, mask=inside)
        nodes_left -= tl.sum(nodes)
        num_tokens += tl.sum(own_tokens)
        num_outputs += tl.sum(own_outputs)
    tl.store(header + BATCH.next_output, 0)
    tl.store(tokens, num_tokens)
    tl.store(outputs, num_outputs)
    tl.store(input_slots, num_tokens if LAG else 0)
    tl.store(output_slots, num_outputs if LAG else 0)
    for group in tl.static_range(GROUPS):
        tl.store(slots + group * (1 + MAX_TOKENS), num_tokens)


@triton.jit
def _put_tokens(
    at, mask, ids, position, stored, parent_stored, blocks, group_stride, evicted,
    tokens, positions, places, slots, input_slots,
    GROUPS: tl.constexpr, MAX_TOKENS: tl.constexpr, LAG: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    """`stored` is the position in whose place a token's KV lies."""
    tl.store(tokens + 1 + at, ids, mask=mask)
    tl.store(positions + at, position - LAG, mask=mask)
    for group in tl.static_range(GROUPS):
        shift = LAG if group else LAG + evicted  # only the first group is compressed
        tl.store(places + group * MAX_TOKENS + at, position - shift, mask=mask)
        slot = pool_slot(blocks + group * group_stride, stored - shift, mask, PAGE)
        tl.store(slots + group * (1 + MAX_TOKENS) + 1 + at, slot, mask=mask)
    if LAG:
        tl.store(input_slots + 1 + at, pool_slot(blocks, parent_stored - evicted, mask, PAGE), mask=mask)


@triton.jit
def _put_outputs(
    at, mask, token_at, number, node, position, num_history, place, blocks, outputs, records, output_slots,
    LAG: tl.constexpr, PAGE: tl.constexpr,
):  # fmt: skip
    tl.store(outputs + 1 + at, token_at, mask=mask)
    each = records + at * OUTPUT.words
    tl.store(each + OUTPUT.span, number, mask=mask)
    tl.store(each + OUTPUT.node, node, mask=mask)
    tl.store(each + OUTPUT.position, position, mask=mask)
    tl.store(each + OUTPUT.num_history, num_history, mask=mask)
    if LAG:
        tl.store(output_slots + 1 + at, pool_slot(blocks, place, mask, PAGE), mask=mask)


@triton.jit(do_not_specialize=["max_length", "num_requests", "max_blocks"])
def lay_out(
    all_tokens, block_tables, trees, all_nodes, header, spans, tokens, positions, branch_depths, ancestors, places,
    slots, outputs, records, input_slots, output_slots, max_length, num_requests, max_blocks,
    GROUPS: tl.constexpr, MAX_TOKENS: tl.constexpr, MAX_DEPTH: tl.constexpr, LAG: tl.constexpr,
    MASK_TOKEN: tl.constexpr, STAYS_AT_ROOT: tl.constexpr, PAGE: tl.constexpr, NODES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    for number in range(tl.program_id(0), tl.load(header + BATCH.num_spans), tl.num_programs(0)):
        span = spans + number * SPAN.words
        row, evicted = tl.load(span + SPAN.request).to(tl.int64), tl.load(span + SPAN.num_evicted)
        blocks, group_stride = block_tables + row * max_blocks, num_requests.to(tl.int64) * max_blocks
        start = tl.load(span + SPAN.start)
        num_known = tl.load(span + SPAN.num_known)
        num_outputs = tl.load(span + SPAN.num_outputs)
        first_token, first_output = tl.load(span + SPAN.first_token), tl.load(span + SPAN.first_output)
        end = start + num_known
        first_mask = end - tl.load(span + SPAN.num_masks)
        for first in range(start, end, BLOCK):
            position = first + tl.arange(0, BLOCK)
            at, is_known = first_token + position - start, position < end
            known = tl.load(all_tokens + row * (max_length + 1) + position, position < first_mask, MASK_TOKEN)
            tl.store(branch_depths + at, 0, mask=is_known)
            _put_tokens(
                at, is_known, known, position, position, position - 1, blocks, group_stride, evicted,
                tokens, positions, places, slots, input_slots, GROUPS, MAX_TOKENS, LAG, PAGE,
            )  # fmt: skip
            _put_outputs(
                first_output + position - (end - num_outputs), is_known & (position >= end - num_outputs), at, number,
                0, position + 1, tl.minimum(position + 1, first_mask), position - evicted, blocks,
                outputs, records, output_slots, LAG, PAGE,
            )  # fmt: skip

        num_nodes = tl.load(span + SPAN.num_nodes)
        if num_nodes > 0:
            ids, nodes, root = tl.arange(0, NODES), all_nodes + number * (NODES * NODE.words), end - 1
            each = nodes + ids * NODE.words
            orders = tl.load(each + NODE.order)
            depths = tl.load(each + NODE.depth)
            own_slots = tl.load(each + NODE.slot)
            is_node = (
                (ids < tl.load(trees + number * TREE.words + TREE.num_nodes)) & (orders >= 0) & (orders < num_nodes)
            )
            node_at, ancestor = first_token + num_known + orders, ids
            past_root = tl.zeros_like(depths) if STAYS_AT_ROOT else depths
            tl.store(branch_depths + node_at, tl.where(own_slots == depths, 0, past_root), mask=is_node)
            for above in range(tl.load(span + SPAN.depth)):
                has_one = is_node & (depths > above)
                slot = tl.load(nodes + ancestor * NODE.words + NODE.slot, has_one, 0)
                tl.store(ancestors + node_at * MAX_DEPTH + depths - 1 - above, slot, mask=has_one)
                ancestor = tl.load(nodes + ancestor * NODE.words + NODE.parent, has_one, 0)
            parent_slots = tl.load(nodes + tl.load(each + NODE.parent) * NODE.words + NODE.slot, is_node, 0)
            _put_tokens(
                node_at, is_node, tl.load(each + NODE.token), root + past_root, root + own_slots, root + parent_slots,
                blocks, group_stride, evicted, tokens, positions, places, slots, input_slots,
                GROUPS, MAX_TOKENS, LAG, PAGE,
            )  # fmt: skip
            _put_outputs(
                first_output + num_outputs + orders, is_node, node_at, number, ids, root + depths + 1, end,
                root + own_slots - evicted, blocks, outputs, records, output_slots, LAG, PAGE,
            )  # fmt: skip


@triton.jit
def next_outputs(header, outputs, listed, CAPACITY: tl.constexpr, BLOCK: tl.constexpr):
    first, lanes = tl.load(header + BATCH.next_output), tl.arange(0, BLOCK)
    count = tl.minimum(tl.load(outputs) - first, CAPACITY)
    tl.debug_barrier()
    tl.store(listed + 1 + lanes, first + lanes, mask=lanes < count)
    tl.store(listed, count)
    tl.store(header + BATCH.next_output, first + count)


@triton.jit
def segment_of(key, SEGMENT: tl.constexpr):
    end_of_short = SHORT_SEGMENTS * SEGMENT
    return tl.minimum(key, end_of_short) // SEGMENT + tl.maximum(key - end_of_short, 0) // (LONG_SEGMENT * SEGMENT)


@triton.jit
def segment_start(segment, SEGMENT: tl.constexpr):
    short = tl.minimum(segment, SHORT_SEGMENTS)
    return (short + (segment - short) * LONG_SEGMENT) * SEGMENT


@triton.jit
def _span_sizes(header, spans, first, GROUP, NARROW, MOST_NARROW, SEGMENT, LAG, IS_COMPRESSED, BLOCK):
    """For a block of spans: their records, queries, the end of their keys, and their narrow tiles of queries."""
    numbers = first + tl.arange(0, BLOCK)
    each, inside = spans + numbers * SPAN.words, numbers < tl.load(header + BATCH.num_spans)
    known, nodes = tl.load(each + SPAN.num_known, inside, 0), tl.load(each + SPAN.num_nodes, inside, 0)
    end_key = tl.load(each + SPAN.start, inside, 0) + known + tl.load(each + SPAN.depth, inside, 0) - LAG
    if IS_COMPRESSED:
        end_key -= tl.load(each + SPAN.num_evicted, inside, 0)
    queries = (known + nodes) * GROUP
    tiles = tl.where((queries <= MOST_NARROW) | (nodes > 0), tl.cdiv(queries, NARROW), 0)
    return each, queries, end_key, tiles, segment_of(tl.maximum(end_key - 1, 0), SEGMENT) + 1


@triton.jit
def _write_jobs(jobs, mask, each, first_query, end_query, end_key, part, parts, first_partial):
    tl.store(jobs, tl.load(each + SPAN.first_token, mask, 0), mask=mask)
    tl.store(jobs + 1, tl.load(each + SPAN.request, mask, 0), mask=mask)
    tl.store(jobs + 2, first_query, mask=mask)
    tl.store(jobs + 3, end_query, mask=mask)
    tl.store(jobs + 4, end_key, mask=mask)
    tl.store(jobs + 5, part, mask=mask)
    tl.store(jobs + 6, parts, mask=mask)
    tl.store(jobs + 7, first_partial, mask=mask)


@triton.jit
def list_attention_jobs(
    header, spans, narrow_jobs, wide_jobs,
    GROUP: tl.constexpr, NARROW: tl.constexpr, WIDE: tl.constexpr, MOST_NARROW: tl.constexpr, SEGMENT: tl.constexpr,
    WORKERS: tl.constexpr, MAX_PARTIALS: tl.constexpr, LAG: tl.constexpr, IS_COMPRESSED: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """One program. How it cuts the batch changes the speed, and no bit.

    A job is a tile of one span's queries: the span's first token and request, the first and end query, the end of
    the span's keys, and, where several jobs share the tile, its segment, their number, and their first partial.
    """
    num_spans, all_segments = tl.load(header + BATCH.num_spans), 0
    for first in range(0, num_spans, BLOCK):
        _each, _queries, _end_key, tiles, segments = _span_sizes(
            header, spans, first, GROUP, NARROW, MOST_NARROW, SEGMENT, LAG, IS_COMPRESSED, BLOCK
        )
        all_segments += tl.sum(tiles * segments)

    num_narrow, num_wide, num_partials = 0, 0, 0
    for first in range(0, num_spans, BLOCK):
        each, queries, end_key, tiles, segments = _span_sizes(
            header, spans, first, GROUP, NARROW, MOST_NARROW, SEGMENT, LAG, IS_COMPRESSED, BLOCK
        )
        # A tile that is much longer than a worker's share becomes one job for each segment. Those take about half as
        # long again in all, since their results meet in memory.
        partials = tl.where((segments > 1) & (2 * segments * WORKERS > 3 * all_segments), tiles * segments, 0)
        end_partial = num_partials + tl.cumsum(partials)
        parts = tl.where((partials > 0) & (end_partial <= MAX_PARTIALS), segments, 1)
        counts = tiles * parts
        first_job = num_narrow + tl.cumsum(counts) - counts
        for job in range(tl.max(counts)):
            first_query = job // parts * NARROW
            _write_jobs(
                narrow_jobs + 1 + (first_job + job) * JOB_WORDS, job < counts, each, first_query,
                tl.minimum(first_query + NARROW, queries), end_key, job % parts, parts,
                end_partial - partials + job // parts * parts,
            )  # fmt: skip
        num_narrow += tl.sum(counts)
        num_partials += tl.sum(partials)

        counts = tl.where(tiles == 0, tl.cdiv(queries, WIDE), 0)
        first_job = num_wide + tl.cumsum(counts) - counts
        for job in range(tl.max(counts)):  # the longest first, so that the last to finish is a short one
            first_query = (counts - 1 - job) * WIDE
            _write_jobs(
                wide_jobs + 1 + (first_job + job) * JOB_WORDS, job < counts, each, first_query,
                tl.minimum(first_query + WIDE, queries), end_key, 0, 1, 0,
            )  # fmt: skip
        num_wide += tl.sum(counts)
    tl.store(narrow_jobs, num_narrow)
    tl.store(wide_jobs, num_wide)
