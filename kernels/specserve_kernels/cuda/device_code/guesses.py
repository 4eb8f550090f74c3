"""Adds guesses to the draft trees. `reference/trees.py` is the plain version.

One program of one warp takes one tree at a time. It keeps the tree in memory, so a barrier follows each change.
"""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.records import (
    CHOICE,
    CONSTANTS,
    ENTRY,
    NODE,
    OFFER,
    OUTPUT,
    REQUEST,
    SPAN,
    STEP,
    TREE,
    bits,
    load_float,
)


@triton.jit
def _write_node(node, token, parent, depth, drafter, cell, estimate, share):
    tl.store(node + NODE.token, token)
    tl.store(node + NODE.parent, parent)
    tl.store(node + NODE.depth, depth)
    tl.store(node + NODE.drafter, drafter)
    tl.store(node + NODE.cell, cell)
    tl.store(node + NODE.estimate, bits(estimate))
    tl.store(node + NODE.share, bits(share))
    tl.store(node + NODE.chance, bits(share))
    tl.store(node + NODE.rival, 0)
    tl.store(node + NODE.order, -1)
    tl.store(node + NODE.slot, 0)
    tl.store(node + NODE.drafter_slot, -1)
    tl.store(node + NODE.outcome, 0)


@triton.jit
def _add(tree, nodes, request, calibration, parent, token, confidence, drafter, rank, odds, NODES: tl.constexpr):
    """Returns the node that has this token, or -1, and that node's share."""
    number, depth = tl.load(tree + TREE.num_nodes), tl.load(nodes + parent * NODE.words + NODE.depth) + 1
    end_tokens = tl.load(request + REQUEST.end_tokens + tl.arange(0, CONSTANTS.MAX_END_TOKENS))
    live, live_share = -1, 0.0
    if (number < NODES) & (depth <= tl.load(tree + TREE.max_depth)) & (tl.max((end_tokens == token).to(tl.int32)) == 0):
        ids = tl.arange(0, NODES)
        each = nodes + ids * NODE.words
        shares, drafters = load_float(each + NODE.share), tl.load(each + NODE.drafter)
        is_child = (ids < number) & (tl.load(each + NODE.parent) == parent) & (shares > 0)
        is_twin = is_child & (tl.load(each + NODE.token) == token)
        is_other = is_child & ~is_twin
        twin, twin_share = tl.max(tl.where(is_twin, ids, 0)), tl.max(tl.where(is_twin, shares, 0.0))
        live, live_share = twin, twin_share
        if tl.max(tl.where(is_twin, drafters, -1)) != drafter:
            is_disputed = tl.max((is_other & (drafters != drafter)).to(tl.int32)) > 0
            relation = tl.where(twin > 0, CONSTANTS.AGREED, tl.where(is_disputed, CONSTANTS.DISPUTED, CONSTANTS.ALONE))
            stated = tl.where(twin > 0, 1 - (1 - confidence) * (1 - twin_share), confidence)
            stated = tl.minimum(tl.maximum(stated, 1 - CONSTANTS.SUREST), CONSTANTS.SUREST)
            cell = drafter * CONSTANTS.CELLS_PER_DRAFTER + rank * CONSTANTS.CELLS_PER_RANK
            cell += relation * CONSTANTS.CONFIDENCE_BANDS + (stated * CONSTANTS.CONFIDENCE_BANDS).to(tl.int32)
            corrected = stated / (1 - stated) * tl.load(calibration + cell) * tl.where(rank > 0, 1.0, odds)
            estimate = corrected / (1 + corrected)
            unclaimed = 1 - tl.sum(tl.where(is_other & (drafters == drafter), shares, 0.0))
            share = tl.maximum(tl.minimum(estimate, unclaimed), CONSTANTS.LEAST_SHARE)
            live, live_share = tl.where(twin > 0, twin, number), tl.maximum(share, twin_share)
            others = tl.minimum(shares, tl.maximum(1 - live_share, CONSTANTS.LEAST_SHARE))
            tl.debug_barrier()
            own_share = tl.where(twin > 0, 0.0, share)
            _write_node(nodes + number * NODE.words, token, parent, depth, drafter, cell, estimate, own_share)
            tl.store(tree + TREE.num_nodes, number + 1)
            tl.store(each + NODE.share, bits(tl.where(is_twin, live_share, others)), mask=is_child)
            tl.store(each + NODE.drafter, drafter, mask=is_twin & (share > twin_share) & (confidence > twin_share))
            rival = tl.maximum(live_share, tl.max(tl.where(is_other, others, 0.0)))
            tl.store(nodes + parent * NODE.words + NODE.rival, bits(rival))
            tl.debug_barrier()
    return live, live_share


@triton.jit
def _update_chances(tree, nodes, NODES: tl.constexpr):
    ids = tl.arange(0, NODES)
    each, inside = nodes + ids * NODE.words, ids < tl.load(tree + TREE.num_nodes)
    parents = tl.load(each + NODE.parent, mask=inside & (ids > 0), other=0)
    depths, shares = tl.load(each + NODE.depth, mask=inside, other=0), load_float(each + NODE.share)
    chances = tl.full((NODES,), 1.0, tl.float32)
    for depth in range(1, tl.max(depths) + 1):
        chances = tl.where(depths == depth, shares * tl.gather(chances, parents, 0), chances)
    tl.store(each + NODE.chance, bits(chances), mask=inside)


@triton.jit(do_not_specialize=["max_length"])
def start_trees(
    step, entries, requests, all_tokens, calibration, offers, trees, all_nodes, max_length, NODES: tl.constexpr
):
    for number in range(tl.program_id(0), tl.load(step + STEP.num_drafting), tl.num_programs(0)):
        entry, tree = entries + number * ENTRY.words, trees + number * TREE.words
        row, nodes = tl.load(entry + ENTRY.request).to(tl.int64), all_nodes + number * (NODES * NODE.words)
        request, tokens = requests + row * REQUEST.words, all_tokens + row * (max_length + 1)
        root = tl.load(request + REQUEST.num_computed)
        room = tl.load(entry + ENTRY.capacity) - 1 - root
        max_depth = tl.minimum(tl.load(entry + ENTRY.max_depth), tl.load(entry + ENTRY.limit) - 1 - root)
        max_depth = tl.maximum(tl.minimum(max_depth, room), 0)
        max_branch_nodes = tl.maximum(tl.minimum(tl.load(entry + ENTRY.max_branch_nodes), room - max_depth), 0)
        tl.store(tree + TREE.num_nodes, 1)
        tl.store(tree + TREE.root, root)
        tl.store(tree + TREE.max_depth, max_depth)
        tl.store(tree + TREE.max_branch_nodes, max_branch_nodes)
        tl.store(tree + TREE.drafter_tip, 0)
        tl.store(tree + TREE.drafter_branch_nodes, 0)
        tl.store(tree + TREE.gain, 0)
        _write_node(nodes, tl.load(tokens + root), -1, 0, 0, 0, 1.0, 1.0)
        tl.debug_barrier()

        own_offers = offers + tl.load(entry + ENTRY.first_offer) * OFFER.words
        for index in range(tl.load(entry + ENTRY.num_offers)):
            offer = own_offers + index * OFFER.words
            token = tl.load(offer + OFFER.token)
            position = tl.load(offer + OFFER.position)
            before = tl.load(offer + OFFER.parent)
            parent = tl.load(own_offers + before * OFFER.words + OFFER.node, mask=before >= 0, other=0)
            node = -1
            if (parent >= 0) & (2 * tl.load(tree + TREE.num_nodes) < NODES):
                if position <= root:
                    node = tl.where(token == tl.load(tokens + position), 0, -1)
                else:
                    confidence, odds = load_float(offer + OFFER.confidence), load_float(offer + OFFER.odds)
                    drafter = tl.load(offer + OFFER.drafter)
                    node, _share = _add(
                        tree, nodes, request, calibration, parent, token, confidence, drafter, 0, odds, NODES
                    )
            tl.store(offer + OFFER.node, node)
            tl.debug_barrier()
        _update_chances(tree, nodes, NODES)


@triton.jit
def _best_match(tokens, length, after, LONGEST: tl.constexpr, BLOCK: tl.constexpr):
    """Among the ends past `after`: the longest match of the last tokens, and its end, the latest among equals."""
    matched, best_end = 0, after
    for first in range(after + 1, length, BLOCK):
        ends = first + tl.arange(0, BLOCK)
        common, is_open, size = tl.zeros((BLOCK,), tl.int32), ends < length, 0
        while (size < tl.minimum(length, LONGEST)) & (tl.max(is_open.to(tl.int32)) > 0):
            earlier = tl.load(tokens + ends - 1 - size, mask=is_open & (ends > size), other=-1)
            is_open = earlier == tl.load(tokens + length - 1 - size)
            common, size = common + is_open.to(tl.int32), size + 1
        most = tl.max(common)
        best_end = tl.where(most >= matched, tl.max(tl.where((common == most) & (ends < length), ends, 0)), best_end)
        matched = tl.maximum(matched, most)
    return matched, best_end


@triton.jit(do_not_specialize=["max_length"])
def propose_lookup(
    step, entries, requests, all_tokens, calibration, trees, all_nodes, confidences, max_length,
    DRAFTER: tl.constexpr, SHORTEST: tl.constexpr, LONGEST: tl.constexpr, CONFIDENCES: tl.constexpr,
    NODES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    for number in range(tl.program_id(0), tl.load(step + STEP.num_drafting), tl.num_programs(0)):
        entry, tree = entries + number * ENTRY.words, trees + number * TREE.words
        row, nodes = tl.load(entry + ENTRY.request).to(tl.int64), all_nodes + number * (NODES * NODE.words)
        request, tokens = requests + row * REQUEST.words, all_tokens + row * (max_length + 1)
        least_chance, odds = load_float(entry + ENTRY.least_chance), load_float(entry + ENTRY.lookup_odds)
        length, after = tl.load(tree + TREE.root) + 1, 0
        num_ranks = tl.where(tl.load(tree + TREE.max_depth) > 0, tl.minimum(tl.load(step + STEP.num_ranks), 2), 0)
        for rank in range(num_ranks):
            matched, after = _best_match(tokens, length, after, LONGEST, BLOCK)
            node, chance, copied = tl.where(matched >= SHORTEST, 0, -1), 1.0, 0
            while (node >= 0) & (chance >= least_chance):
                token = tl.load(tokens + after + copied % (length - after))
                confidence = tl.load(confidences + tl.minimum(matched + copied, CONFIDENCES - 1))
                node, share = _add(
                    tree, nodes, request, calibration, node, token, confidence, DRAFTER, rank, odds, NODES
                )
                chance, copied = chance * share, copied + 1
        _update_chances(tree, nodes, NODES)


@triton.jit
def add_guesses(
    step, entries, requests, calibration, trees, all_nodes, spans, outputs, choices,
    DRAFTER: tl.constexpr, IS_BLOCK: tl.constexpr, NODES: tl.constexpr,
):  # fmt: skip
    for number in range(tl.program_id(0), tl.load(step + STEP.num_drafting), tl.num_programs(0)):
        entry, tree, span = entries + number * ENTRY.words, trees + number * TREE.words, spans + number * SPAN.words
        nodes = all_nodes + number * (NODES * NODE.words)
        request = requests + tl.load(entry + ENTRY.request) * REQUEST.words
        odds, first, parent = load_float(entry + ENTRY.model_odds), tl.load(span + SPAN.first_output), 0
        for output in range(first, first + tl.load(span + SPAN.num_outputs) + tl.load(span + SPAN.num_nodes)):
            if not IS_BLOCK:
                parent = tl.load(outputs + output * OUTPUT.words + OUTPUT.node)
                tl.store(
                    nodes + parent * NODE.words + NODE.drafter_slot, tl.load(nodes + parent * NODE.words + NODE.slot)
                )
            first_choice = -1
            for rank in range(tl.load(step + STEP.num_ranks)):
                choice = choices + (output * CONSTANTS.MAX_RANKS + rank) * CHOICE.words
                token, share = tl.load(choice + CHOICE.token), load_float(choice + CHOICE.confidence)
                if (share > 0) & (parent >= 0):
                    confidence = tl.where(rank > 0, 0.03 + 0.8 * share, 0.25 + 0.72 * share)
                    node, _share = _add(
                        tree, nodes, request, calibration, parent, token, confidence, DRAFTER, rank, odds, NODES
                    )
                    first_choice = tl.where(rank > 0, first_choice, node)
            parent = first_choice
        _update_chances(tree, nodes, NODES)
