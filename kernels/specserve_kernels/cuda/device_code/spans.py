"""Writes the spans of the next pass, and accepts after the target's. One program takes one entry at a time."""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.records import (
    BATCH,
    CHOICE,
    CONSTANTS,
    ENTRY,
    NODE,
    REQUEST,
    RESULT,
    SAMPLED,
    SPAN,
    STEP,
    TREE,
    bits,
    load_float,
    pool_slot,
)
from specserve_kernels.step_ops import DrafterPass

EXTEND, CONTEXT = tl.constexpr(int(DrafterPass.EXTEND)), tl.constexpr(int(DrafterPass.CONTEXT))
ANCHORED_BLOCK = tl.constexpr(int(DrafterPass.ANCHORED_BLOCK))


@triton.jit
def _write_header(header, num_spans, max_nodes):
    if tl.program_id(0) == 0:
        tl.store(header + BATCH.num_spans, num_spans)
        tl.store(header + BATCH.max_nodes, max_nodes)


@triton.jit
def _write_span(span, entry, start, num_known, num_masks, num_outputs, num_nodes, depth):
    tl.store(span + SPAN.request, tl.load(entry + ENTRY.request))
    tl.store(span + SPAN.num_evicted, tl.load(entry + ENTRY.num_evicted))
    tl.store(span + SPAN.start, start)
    tl.store(span + SPAN.num_known, num_known)
    tl.store(span + SPAN.num_masks, num_masks)
    tl.store(span + SPAN.num_outputs, num_outputs)
    tl.store(span + SPAN.num_nodes, num_nodes)
    tl.store(span + SPAN.depth, depth)


@triton.jit
def start_drafter_pass(step, entries, trees, header, spans, KIND: tl.constexpr, BLOCK_SIZE: tl.constexpr):
    _write_header(header, tl.load(step + STEP.num_drafting), 0)
    for number in range(tl.program_id(0), tl.load(step + STEP.num_drafting), tl.num_programs(0)):
        entry, tree = entries + number * ENTRY.words, trees + number * TREE.words
        root, may_draft = tl.load(tree + TREE.root), tl.load(tree + TREE.max_depth) > 0
        start, capacity = tl.minimum(tl.load(entry + ENTRY.drafter_start), root), tl.load(entry + ENTRY.capacity)
        runs, masks = start >= 0, 0
        if KIND == EXTEND:
            count, outputs = tl.minimum(root + 1, capacity) - start, may_draft.to(tl.int32)
        elif KIND == CONTEXT:
            count, outputs = root - start, 0
        else:
            count = tl.minimum(tl.minimum(capacity, tl.load(entry + ENTRY.limit) + 1) - root, BLOCK_SIZE)
            runs, start, masks = runs & may_draft, root, count - 1
            outputs = count if KIND == ANCHORED_BLOCK else masks
        factor = runs.to(tl.int32)
        _write_span(
            spans + number * SPAN.words, entry, start * factor, count * factor, masks * factor, outputs * factor, 0, 0
        )


@triton.jit
def _choose(tree, each, is_live, is_open, values, least, most, tip, branch_nodes, IS_TARGET: tl.constexpr):
    """Takes the best open nodes one by one, and gives each a slot. For the target, a node's children follow it."""
    ids = tl.arange(0, each.shape[0])
    parents, depths, slots = tl.load(each + NODE.parent), tl.load(each + NODE.depth), tl.load(each + NODE.slot)
    max_depth, max_branch_nodes = tl.load(tree + TREE.max_depth), tl.load(tree + TREE.max_branch_nodes)
    orders, count = tl.full(each.shape, -1, tl.int32), 0
    while count < most:
        possible = tl.where(is_open & ((parents == tip) | (branch_nodes < max_branch_nodes)), values, -1.0)
        best_value = tl.max(possible)
        if (best_value >= 0) & (best_value >= least):
            best = tl.min(tl.where(possible == best_value, ids, each.shape[0]))
            is_on_trunk = tl.max(tl.where(ids == best, parents, -1)) == tip
            tip, branch_nodes = tl.where(is_on_trunk, best, tip), tl.where(is_on_trunk, branch_nodes, branch_nodes + 1)
            slots = tl.where(ids == best, tl.where(is_on_trunk, depths, max_depth + branch_nodes), slots)
            orders, count = tl.where(ids == best, count, orders), count + 1
            is_open = is_open & (ids != best)
            if IS_TARGET:
                is_open = is_open | (is_live & (parents == best))
        else:
            most = count
    tl.debug_barrier()
    tl.store(each + NODE.order, orders)
    tl.store(each + NODE.slot, slots)
    return orders >= 0, tip, branch_nodes


@triton.jit
def choose_for_drafter(step, entries, trees, all_nodes, header, spans, MAX_TOKENS: tl.constexpr, NODES: tl.constexpr):
    _write_header(header, tl.load(step + STEP.num_drafting), MAX_TOKENS)
    for number in range(tl.program_id(0), tl.load(step + STEP.num_drafting), tl.num_programs(0)):
        entry, tree = entries + number * ENTRY.words, trees + number * TREE.words
        ids, nodes = tl.arange(0, NODES), all_nodes + number * (NODES * NODE.words)
        each = nodes + ids * NODE.words
        is_live = (ids > 0) & (ids < tl.load(tree + TREE.num_nodes)) & (load_float(each + NODE.share) > 0)
        parent_slots = tl.load(nodes + tl.load(each + NODE.parent) * NODE.words + NODE.drafter_slot, is_live, -1)
        depths, chances = tl.load(each + NODE.depth), load_float(each + NODE.chance)
        is_open = (
            (parent_slots >= 0) & (tl.load(each + NODE.drafter_slot) < 0) & (depths < tl.load(tree + TREE.max_depth))
        )
        hurdles = tl.maximum(load_float(entry + ENTRY.least_chance), chances * load_float(each + NODE.rival))
        gains = tl.zeros((NODES,), tl.float32)
        for share in tl.static_range(CONSTANTS.OUTLOOK):
            gains += tl.maximum(chances * load_float(entry + ENTRY.outlook + share) - hurdles, 0.0)
        gains = gains / CONSTANTS.OUTLOOK
        is_chosen, tip, branch_nodes = _choose(
            tree, each, is_live, is_open, gains, load_float(entry + ENTRY.least_gain), tl.load(step + STEP.width),
            tl.load(tree + TREE.drafter_tip), tl.load(tree + TREE.drafter_branch_nodes), False,
        )  # fmt: skip
        tl.store(tree + TREE.drafter_tip, tip)
        tl.store(tree + TREE.drafter_branch_nodes, branch_nodes)
        tl.store(tree + TREE.gain, bits(tl.sum(tl.where(is_chosen, gains, 0.0))))
        num_nodes, depth = tl.sum(is_chosen.to(tl.int32)), tl.max(tl.where(is_chosen, depths, 0))
        _write_span(spans + number * SPAN.words, entry, tl.load(tree + TREE.root) + 1, 0, 0, 0, num_nodes, depth)


@triton.jit
def choose_for_target(
    step, entries, requests, trees, all_nodes, moves, header, spans,
    GROUPS: tl.constexpr, MAX_MOVES: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    _write_header(header, tl.load(step + STEP.num_entries), tl.load(step + STEP.max_draft_tokens))
    if tl.program_id(0) == 0:
        for index in tl.static_range(2 * GROUPS):
            tl.store(moves + index * (1 + MAX_MOVES), 0)
    for number in range(tl.program_id(0), tl.load(step + STEP.num_entries), tl.num_programs(0)):
        entry = entries + number * ENTRY.words
        start = tl.load(requests + tl.load(entry + ENTRY.request) * REQUEST.words + REQUEST.num_computed)
        room = tl.minimum(tl.load(entry + ENTRY.limit), tl.load(entry + ENTRY.capacity)) - start
        count = tl.maximum(tl.minimum(tl.load(entry + ENTRY.num_tokens), room), 0)
        outputs = tl.maximum(start + count - tl.maximum(start, tl.load(entry + ENTRY.first_output)), 0)
        num_nodes, depth = 0, 0
        if number < tl.load(step + STEP.num_drafting):
            ids, tree = tl.arange(0, NODES), trees + number * TREE.words
            each = all_nodes + (number * NODES + ids) * NODE.words
            is_live = (ids > 0) & (ids < tl.load(tree + TREE.num_nodes)) & (load_float(each + NODE.share) > 0)
            is_chosen, _tip, _branch_nodes = _choose(
                tree, each, is_live, is_live & (tl.load(each + NODE.parent) == 0), load_float(each + NODE.chance),
                load_float(entry + ENTRY.least_chance), tl.load(entry + ENTRY.max_depth), num_nodes, num_nodes, True,
            )  # fmt: skip
            num_nodes = tl.sum(is_chosen.to(tl.int32))
            depth = tl.max(tl.where(is_chosen, tl.load(each + NODE.depth), 0))
        _write_span(spans + number * SPAN.words, entry, start, count, 0, outputs, num_nodes, depth)


@triton.jit
def _add_move(step, moves, block_tables, span, source, target, num_requests, max_blocks, GROUPS, MAX_MOVES, PAGE):
    count, row = tl.atomic_add(step + STEP.num_moves, 1) + 1, tl.load(span + SPAN.request).to(tl.int64)
    for group in tl.static_range(GROUPS):
        blocks, sources = block_tables + (group * num_requests + row) * max_blocks, moves + 2 * group * (1 + MAX_MOVES)
        evicted = 0 if group else tl.load(span + SPAN.num_evicted)
        tl.store(sources + count, pool_slot(blocks, source - evicted, True, PAGE))
        tl.store(sources + 1 + MAX_MOVES + count, pool_slot(blocks, target - evicted, True, PAGE))
        tl.atomic_max(sources, count)
        tl.atomic_max(sources + 1 + MAX_MOVES, count)


@triton.jit(do_not_specialize=["max_length", "num_requests", "max_blocks"])
def accept(
    step, requests, all_tokens, block_tables, trees, all_nodes, results, sampled, moves, header, spans, choices,
    max_length, num_requests, max_blocks,
    GROUPS: tl.constexpr, MAX_MOVES: tl.constexpr, MAX_DEPTH: tl.constexpr, PAGE: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    for number in range(tl.program_id(0), tl.load(header + BATCH.num_spans), tl.num_programs(0)):
        span, result = spans + number * SPAN.words, results + number * RESULT.words
        row, num_known = tl.load(span + SPAN.request).to(tl.int64), tl.load(span + SPAN.num_known)
        request, root = requests + row * REQUEST.words, tl.load(span + SPAN.start) + num_known - 1
        first_output, num_outputs = tl.load(span + SPAN.first_output), tl.load(span + SPAN.num_outputs)

        ids = tl.arange(0, NODES)
        each, is_drafting = all_nodes + (number * NODES + ids) * NODE.words, number < tl.load(step + STEP.num_drafting)
        inside = ids < tl.load(trees + number * TREE.words + TREE.num_nodes, mask=is_drafting, other=0)
        parents, tokens = tl.load(each + NODE.parent, inside, -1), tl.load(each + NODE.token, inside, -1)
        orders = tl.load(each + NODE.order, inside, -1)
        is_verified = (orders >= 0) & (orders < tl.load(span + SPAN.num_nodes))
        outcomes = tl.where(is_verified, CONSTANTS.VERIFIED, 0)

        output, depth, num_sampled, num_kept, ends_in_nan = first_output + num_outputs - 1, 0, 0, 0, 0
        node = tl.where((num_outputs > 0) & (root + 1 >= tl.load(request + REQUEST.prompt_length)), 0, -1)
        while node >= 0:
            choice = choices + output * (CONSTANTS.MAX_RANKS * CHOICE.words)
            token = tl.load(choice + CHOICE.token)
            if load_float(choice + CHOICE.confidence) == CONSTANTS.NAN_CONFIDENCE:
                node, ends_in_nan = -1, 1
            else:
                record = sampled + (number * (MAX_DEPTH + 1) + depth) * SAMPLED.words
                tl.store(record + SAMPLED.token, token)
                tl.store(record + SAMPLED.output, output)
                tl.store(all_tokens + row * (max_length + 1) + root + 1 + depth, token)
                is_accepted = (parents == node) & (tokens == token) & is_verified
                outcomes |= tl.where(parents == node, tl.where(tokens == token, CONSTANTS.RIGHT, CONSTANTS.WRONG), 0)
                outcomes |= tl.where(is_accepted, CONSTANTS.ACCEPTED, 0)
                node, num_sampled = tl.max(tl.where(is_accepted, ids, -1)), depth + 1
                if node >= 0:
                    accepted, depth = all_nodes + (number * NODES + node) * NODE.words, depth + 1
                    output = first_output + num_outputs + tl.load(accepted + NODE.order)
                    slot = tl.load(accepted + NODE.slot)
                    num_kept += (tl.load(accepted + NODE.drafter_slot) == depth).to(tl.int32)
                    if slot != depth:
                        _add_move(
                            step, moves, block_tables, span, root + slot, root + depth, num_requests, max_blocks,
                            GROUPS, MAX_MOVES, PAGE,
                        )  # fmt: skip
        tl.store(each + NODE.outcome, outcomes, mask=inside)
        tl.store(request + REQUEST.num_computed, root + 1 + depth)
        tl.store(result + RESULT.num_known, num_known)
        tl.store(result + RESULT.num_sampled, num_sampled)
        tl.store(result + RESULT.ends_in_nan, ends_in_nan)
        tl.store(result + RESULT.num_drafter_kept, num_kept)
        tl.store(result + RESULT.first_output, first_output)
