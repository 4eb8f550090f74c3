"""Chooses tokens by the Gumbel-max rule."""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.groups import (
    SUMMARY_FIELDS,
    first_best,
    highest,
    leading_groups,
    list_groups,
    listed_scores,
    load_summary,
    store_summary,
    total_mass,
)
from specserve_kernels.cuda.device_code.logits import LARGEST, NEVER, edits, find_output, load_scores
from specserve_kernels.cuda.device_code.noise import gumbel, seeds
from specserve_kernels.cuda.device_code.records import (
    CHOICE,
    CONSTANTS,
    OUTPUT,
    REQUEST,
    STEP,
    bits,
    load_float,
    load_long,
)


@triton.jit(do_not_specialize=["vocab"])
def summarize(
    listed, outputs, spans, requests, entries, logits, adjusted, summaries, vocab,
    USES_MASKS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid is (blocks of tokens, rows of logits). With a temperature, it sums up the noisy scores as well.

    Those are relative to their group's best score, because the row's is not known yet.
    """
    own = tl.program_id(1).to(tl.int64)
    if own < tl.load(listed):
        groups = tl.program_id(0) * (BLOCK // SIZE) + tl.arange(0, BLOCK // SIZE)
        tokens = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        raw = tl.load(logits + own * WIDTH + tokens, mask=tokens < vocab, other=0.0)
        _number, output, row = find_output(listed, own, outputs, spans)
        request, position = requests + row * REQUEST.words, tl.load(output + OUTPUT.position)
        if position >= tl.load(request + REQUEST.prompt_length):
            _has_mask, _has_penalties, _has_bans, is_edited = edits(output, request, entries, USES_MASKS)
            scores = load_scores(adjusted + own * WIDTH if is_edited else logits + own * WIDTH, tokens, vocab)
            sharpness = load_float(request + REQUEST.inverse_temperature)
            summary, has_nan = (
                summaries + own * (SUMMARY_FIELDS * GROUPS),
                tl.max((raw != raw).to(tl.int32), axis=1) > 0,
            )
            store_summary(summary, groups, scores, tl.where(sharpness > 0, sharpness, 1.0), has_nan, GROUPS)
            if (sharpness > 0) & _keeps_all(request, vocab):
                low, high = seeds(load_long(request + REQUEST.key), position)
                best = tl.maximum(tl.max(scores, axis=1, keep_dims=True), -LARGEST)
                noisy = gumbel(tokens, low, high) - (best - scores) * sharpness
                store_summary(summary + 2 * GROUPS, groups, noisy, 1.0, False, GROUPS)


@triton.jit
def _keeps_all(request, vocab):
    """Whether neither top-k nor min-p cuts tokens off."""
    top_k = tl.load(request + REQUEST.top_k)
    return ((top_k <= 0) | (top_k >= vocab)) & (load_float(request + REQUEST.min_p_gap) == LARGEST)


@triton.jit
def _narrow(low, high, middle, count, wanted):
    """One step of bisecting for a gap that holds `wanted` scores. Positive floats are ordered as their bits."""
    low = tl.where(count == wanted, middle, tl.where(count < wanted, middle + 1, low))
    return low, tl.where(count >= wanted, middle, high)


@triton.jit
def _gap_for_groups(maxima, best, widest, top_k):
    """A gap below the best score that holds the maxima of k groups, and so the top k tokens."""
    low, high = 0, widest.to(tl.int32, bitcast=True)
    while low < high:
        middle = low + (high - low) // 2
        count = tl.sum((best - maxima <= middle.to(tl.float32, bitcast=True)).to(tl.int32))
        low, high = _narrow(low, high, middle, count, top_k)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _gap_for_tokens(row, listing, count, vocab, best, widest, top_k, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A gap that holds the top k tokens, and no more but for ties. The first block, often all, stays in registers."""
    _tokens, first_scores = listed_scores(row, listing, 0, count, vocab, SIZE, BLOCK)
    low, high = 0, widest.to(tl.int32, bitcast=True)
    while low < high:
        middle = low + (high - low) // 2
        within = (best - first_scores <= middle.to(tl.float32, bitcast=True)).to(tl.int32)
        for first in range(BLOCK, count, BLOCK):
            _tokens, scores = listed_scores(row, listing, first, count, vocab, SIZE, BLOCK)
            within += (best - scores <= middle.to(tl.float32, bitcast=True)).to(tl.int32)
        low, high = _narrow(low, high, middle, tl.sum(within), top_k)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _mass(row, listing, count, vocab, best, gap, sharpness, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    mass = tl.zeros((BLOCK // SIZE, SIZE), tl.float32)
    for first in range(0, count, BLOCK):
        _tokens, scores = listed_scores(row, listing, first, count, vocab, SIZE, BLOCK)
        mass += tl.where(best - scores <= gap, tl.exp((scores - best) * sharpness), 0.0)
    return tl.sum(mass)


@triton.jit
def _race(row, listing, count, vocab, best, gap, sharpness, low, high, rank, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """Among the listed tokens within `gap` of the best score: the winner, the token that `rank` others beat, that
    token's weight over the winner's, and the sum of all such weights.
    """
    winning, winner, total, last_score, last_token = LARGEST, 0, 1.0, float("inf"), -1
    for place in range(rank + 1):
        leading = tl.full((BLOCK // SIZE, SIZE), -LARGEST, tl.float32)
        leaders, mass = tl.zeros(leading.shape, tl.int32), tl.zeros(leading.shape, tl.float32)
        for first in range(0, count, BLOCK):
            tokens, scores = listed_scores(row, listing, first, count, vocab, SIZE, BLOCK)
            if sharpness > 0:
                scores = tl.where(best - scores <= gap, gumbel(tokens, low, high) - (best - scores) * sharpness, NEVER)
            is_unplaced = (scores < last_score) | (scores == last_score) & (tokens > last_token)
            leads, smaller = is_unplaced & (scores > leading), tl.exp(-tl.abs(scores - leading))
            mass = tl.where(leads, mass * smaller + 1.0, mass + smaller)
            leading, leaders = tl.where(leads, scores, leading), tl.where(leads, tokens, leaders)
        last_score, last_token = first_best(leading, leaders, vocab)
        if place == 0:
            winning, winner, total = last_score, last_token, tl.sum(mass * tl.exp(leading - last_score))
    return winner, last_token, tl.exp(last_score - winning), total


@triton.jit
def _choice(
    row, summary, listing, request, position, rank, vocab, SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr
):
    """The token of that rank, and its share of the softmax over the scores of the race."""
    low, high = seeds(load_long(request + REQUEST.key), position)
    sharpness, gap = load_float(request + REQUEST.inverse_temperature), load_float(request + REQUEST.min_p_gap)
    top_k, top_p = tl.load(request + REQUEST.top_k), load_float(request + REQUEST.top_p)
    maxima, masses, has_nan = load_summary(summary, vocab, SIZE, GROUPS)
    best, is_summed_up = highest(maxima), (sharpness == 0) | _keeps_all(request, vocab)

    if is_summed_up:
        leading, weights, mass = maxima, masses, 0.0
        if sharpness > 0:
            leading, weights, _has_nan = load_summary(summary + 2 * GROUPS, vocab, SIZE, GROUPS)
            leading -= (best - maxima) * sharpness
            mass = total_mass(maxima, masses, best, sharpness)
        whole = total_mass(leading, weights, highest(leading), 1.0)
        # The noisy summary is rounded differently from the race, so the next group runs too.
        count = list_groups(listing, leading_groups(leading, rank + 1 + (sharpness > 0).to(tl.int32)), SIZE)
    else:
        has_top_k = (top_k > 0) & (top_k < vocab)
        if has_top_k:
            gap = _gap_for_groups(maxima, best, gap, top_k)
        count = list_groups(listing, best - maxima <= gap, SIZE)
        if has_top_k:
            gap = _gap_for_tokens(row, listing, count, vocab, best, gap, top_k, SIZE, BLOCK)
        whole, mass = 0.0, _mass(row, listing, count, vocab, best, gap, sharpness, SIZE, BLOCK)

    # Top-p without a sort. If the tokens above the winner already hold the mass, it is outside the nucleus,
    # and so is all below it: the race is run again without them. It rarely takes a second round.
    token, confidence, is_open = 0, 1.0, True
    while is_open:
        winner, token, weight, total = _race(
            row, listing, count, vocab, best, gap, sharpness, low, high, rank, SIZE, BLOCK
        )
        confidence = weight / tl.maximum(tl.maximum(total, whole), 1.0)
        behind = best - load_scores(row, winner, vocab)
        is_open = (sharpness > 0) & (top_p < 1) & (behind > 0) & (behind <= gap)
        if is_open:
            whole, gap = 0.0, (behind.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)
            count = list_groups(listing, best - maxima <= gap, SIZE)
            is_open = _mass(row, listing, count, vocab, best, gap, sharpness, SIZE, BLOCK) >= top_p * mass
    return token, tl.where(has_nan, CONSTANTS.NAN_CONFIDENCE, confidence)


@triton.jit(do_not_specialize=["vocab"])
def choose(
    listed, outputs, spans, requests, entries, step, logits, adjusted, summaries, listings, choices, vocab,
    USES_MASKS: tl.constexpr, WIDTH: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid is (rows of logits, ranks)."""
    own, rank = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if (own < tl.load(listed)) & (rank < tl.maximum(tl.load(step + STEP.num_ranks), 1)):
        number, output, row = find_output(listed, own, outputs, spans)
        request, position = requests + row * REQUEST.words, tl.load(output + OUTPUT.position)
        if position >= tl.load(request + REQUEST.prompt_length):
            _has_mask, _has_penalties, _has_bans, is_edited = edits(output, request, entries, USES_MASKS)
            token, confidence = _choice(
                adjusted + own * WIDTH if is_edited else logits + own * WIDTH,
                summaries + own * (SUMMARY_FIELDS * GROUPS), listings + (own * CONSTANTS.MAX_RANKS + rank) * GROUPS,
                request, position, rank, vocab, SIZE, GROUPS, BLOCK,
            )  # fmt: skip
            choice = choices + (number * CONSTANTS.MAX_RANKS + rank) * CHOICE.words
            tl.store(choice + CHOICE.token, token)
            tl.store(choice + CHOICE.confidence, bits(confidence))
