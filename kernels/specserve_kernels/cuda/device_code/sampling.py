"""Chooses tokens by the Gumbel-max rule, and reports logprobs. One program does one whole row.

`sampler.py` writes the tables of draws and questions, whose floats travel as their bits.
"""

import triton
import triton.language as tl

from specserve_kernels import sampling
from specserve_kernels.cuda.device_code.numbers import kept

LARGEST = tl.constexpr(3.4028234663852886e38)
NEVER = tl.constexpr(-float("inf"))
NAN_CONFIDENCE = tl.constexpr(sampling.NAN_CONFIDENCE)
NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit
def _float(address):
    return tl.load(address).to(tl.float32, bitcast=True)


@triton.jit
def _scores(row, tokens, count):
    """NaN becomes minus infinity, so that some valid token always wins."""
    scores = tl.load(row + tokens, mask=tokens < count, other=NEVER)
    return tl.where(scores == scores, tl.minimum(scores, LARGEST), NEVER)


@triton.jit
def _has_nan(row, count, BLOCK: tl.constexpr):
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, count, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        logits = tl.load(row + tokens, mask=tokens < count, other=0.0)
        found |= (logits != logits).to(tl.int32)
    return tl.max(found) > 0


@triton.jit
def _highest(row, count, BLOCK: tl.constexpr):
    highest = tl.full((BLOCK,), -LARGEST, tl.float32)
    for first in range(0, count, BLOCK):
        highest = tl.maximum(highest, _scores(row, first + tl.arange(0, BLOCK), count))
    return tl.max(highest)


@triton.jit
def _first_best(scores, tokens, vocab):
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, vocab))


@triton.jit
def _history(lists, committed, num_committed, drafted, length, places, choices):
    address = lists + tl.where(places < num_committed, committed + places, drafted + places - num_committed)
    return kept(tl.load(address, mask=places < length, other=0), choices)


@triton.jit(do_not_specialize=["vocab"])
def adjust(edits, lists, choices, logits, adjusted, marks, vocab, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Copies a row, with its mask, bias, penalties and bans. `marks` is zero before and after."""
    own, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    edit, scores, counts = edits + 14 * own, adjusted + own * WIDTH, marks + own * WIDTH
    source = logits + tl.load(edit).to(tl.int64) * WIDTH
    allowed = tl.load(edit + 13)  # 0 for no mask
    for first in range(0, vocab, BLOCK):
        ids = first + lanes
        words = tl.load(lists + allowed + (ids >> 5), mask=(ids < vocab) & (allowed > 0), other=-1)
        copied = tl.where((words >> (ids & 31) & 1) == 1, _scores(source, ids, vocab), NEVER)
        tl.store(scores + ids, copied, mask=ids < vocab)
    tl.debug_barrier()

    biases, num_biases = lists + tl.load(edit + 1), tl.load(edit + 2)
    for first in range(0, num_biases, BLOCK):
        inside = first + lanes < num_biases
        biased = scores + tl.load(biases + first + lanes, mask=inside, other=0)
        bias = tl.load(biases + num_biases + first + lanes, mask=inside, other=0).to(tl.float32, bitcast=True)
        tl.store(biased, tl.load(biased, mask=inside) + bias, mask=inside)

    committed, num_committed, drafted = tl.load(edit + 3), tl.load(edit + 4), tl.load(edit + 5)
    length, prompt_length = tl.load(edit + 6), tl.load(edit + 7)
    for first in range(0, length, BLOCK):
        places = first + lanes
        tokens = _history(lists, committed, num_committed, drafted, length, places, choices)
        tl.atomic_or(counts + tokens, 1, mask=places < tl.minimum(length, prompt_length), sem="relaxed")
        tl.atomic_add(counts + tokens, 2, mask=(places >= prompt_length) & (places < length), sem="relaxed")
    tl.debug_barrier()
    repetition, frequency, presence = _float(edit + 8), _float(edit + 9), _float(edit + 10)
    for first in range(0, length, BLOCK):
        places = first + lanes
        tokens = _history(lists, committed, num_committed, drafted, length, places, choices)
        # Of a token's occurrences, only one finds the mark still there.
        mark = tl.atomic_xchg(counts + tokens, 0, mask=places < length, sem="relaxed")
        has_mark = (places < length) & (mark > 0)
        score = tl.load(scores + tokens, mask=has_mark, other=0.0)
        score = tl.where(score > 0, tl.div_rn(score, repetition), score * repetition)
        score -= tl.where(mark > 1, frequency * (mark >> 1).to(tl.float32) + presence, 0.0)
        tl.store(scores + tokens, score, mask=has_mark)
    tl.debug_barrier()

    banned, num_banned = lists + tl.load(edit + 11), tl.load(edit + 12)
    for first in range(0, num_banned, BLOCK):
        inside = first + lanes < num_banned
        tl.store(scores + tl.load(banned + first + lanes, mask=inside, other=0), NEVER, mask=inside)


@triton.jit
def _scramble(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _gumbel(tokens, low, high):
    """As `noise.gumbel` defines it."""
    bits = _scramble(_scramble(tokens.to(tl.uint32) ^ low) + high)
    uniform = tl.minimum(((bits >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    # -log(1 - u), with the rounding error of the subtraction divided out: small numbers make the winners.
    rest = 1.0 - uniform
    return -tl.log(tl.where(rest == 1.0, uniform, -tl.log(rest) * uniform / tl.maximum(1.0 - rest, 1e-30)))


@triton.jit
def _top_k_gap(row, vocab, best, widest, top_k, BLOCK: tl.constexpr):
    """A gap below the best score that holds the top k. Positive floats are ordered as their bits, which it bisects."""
    low, high = 0, widest.to(tl.int32, bitcast=True)
    while low < high:
        middle = low + (high - low) // 2
        within = tl.zeros((BLOCK,), tl.int32)
        for first in range(0, vocab, BLOCK):
            gaps = best - _scores(row, first + tl.arange(0, BLOCK), vocab)
            within += (gaps <= middle.to(tl.float32, bitcast=True)).to(tl.int32)
        count = tl.sum(within)
        low = tl.where(count == top_k, middle, tl.where(count < top_k, middle + 1, low))
        high = tl.where(count >= top_k, middle, high)
    return high.to(tl.float32, bitcast=True)


@triton.jit
def _mass(row, vocab, best, gap, sharpness, BLOCK: tl.constexpr):
    mass = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, vocab, BLOCK):
        gaps = best - _scores(row, first + tl.arange(0, BLOCK), vocab)
        mass += tl.where(gaps <= gap, tl.exp(-gaps * sharpness), 0.0)
    return tl.sum(mass)


@triton.jit
def _runner_up(row, vocab, best, gap, sharpness, low, high, rank, BLOCK: tl.constexpr):
    """The token that `rank` others beat in the race, and its weight over the winner's."""
    winning, last_score, last_token = LARGEST, LARGEST, -1
    for place in range(rank + 1):
        leading, leaders = tl.full((BLOCK,), -LARGEST, tl.float32), tl.arange(0, BLOCK)
        for first in range(0, vocab, BLOCK):
            tokens = first + tl.arange(0, BLOCK)
            scores = _scores(row, tokens, vocab)
            if sharpness > 0:
                noisy = _gumbel(tokens, low, high) - (best - scores) * sharpness
                scores = tl.where(best - scores <= gap, noisy, NEVER)
            leads = ((scores < last_score) | (scores == last_score) & (tokens > last_token)) & (scores > leading)
            leading, leaders = tl.where(leads, scores, leading), tl.where(leads, tokens, leaders)
        last_score, last_token = _first_best(leading, leaders, vocab)
        winning = tl.where(place == 0, last_score, winning)
    return last_token, tl.exp(last_score - winning)


@triton.jit
def _race(row, vocab, best, gap, sharpness, low, high, IS_NOISY: tl.constexpr, BLOCK: tl.constexpr):
    """The winner among the tokens within `gap` of the best score, and its share of their softmax."""
    leading, leaders = tl.full((BLOCK,), -LARGEST, tl.float32), tl.arange(0, BLOCK)
    mass = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, vocab, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        scores = _scores(row, tokens, vocab)
        if IS_NOISY:
            scores = tl.where(best - scores <= gap, _gumbel(tokens, low, high) - (best - scores) * sharpness, NEVER)
        leads, smaller = scores > leading, tl.exp(-tl.abs(scores - leading))
        mass = tl.where(leads, mass * smaller + 1.0, mass + smaller)
        leading, leaders = tl.where(leads, scores, leading), tl.where(leads, tokens, leaders)
    winning, winner = _first_best(leading, leaders, vocab)
    return winner, 1.0 / tl.maximum(tl.sum(mass * tl.exp(leading - winning)), 1.0)


@triton.jit(do_not_specialize=["first_choice", "vocab"])
def choose(draws, logits, adjusted, choices, first_choice, vocab, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """`choices` is [places, (token, confidence)]. A row below 0 is one of `adjusted`."""
    draw = draws + 9 * tl.program_id(0)
    number, sharpness = tl.load(draw).to(tl.int64), _float(draw + 1)
    row = logits + number * WIDTH if number >= 0 else adjusted + (-1 - number) * WIDTH
    low, high = tl.load(draw + 2).to(tl.uint32, bitcast=True), tl.load(draw + 3).to(tl.uint32, bitcast=True)
    gap, top_k, top_p = _float(draw + 4), tl.load(draw + 5), _float(draw + 6)
    best = 0.0
    if sharpness == 0:
        winner, confidence = _race(row, vocab, 0.0, gap, sharpness, low, high, False, BLOCK)
    else:
        best = _highest(row, vocab, BLOCK)
        if top_k > 0:
            gap = _top_k_gap(row, vocab, best, gap, top_k, BLOCK)
        wanted = top_p * _mass(row, vocab, best, gap, sharpness, BLOCK) if top_p < 1 else LARGEST
        # Top-p without a sort. If the tokens above the winner already hold the mass, it is outside the nucleus,
        # and so is all below it: the race is run again without them. It rarely takes a second round.
        winner, confidence, is_open = 0, 1.0, True
        while is_open:
            winner, confidence = _race(row, vocab, best, gap, sharpness, low, high, True, BLOCK)
            behind = best - _scores(row, winner, vocab)
            is_open = (top_p < 1) & (behind > 0) & (behind <= gap)
            if is_open:
                gap = (behind.to(tl.int32, bitcast=True) - 1).to(tl.float32, bitcast=True)
                is_open = _mass(row, vocab, best, gap, sharpness, BLOCK) >= wanted
    rank = tl.load(draw + 7)
    if rank > 0:
        winner, weight = _runner_up(row, vocab, best, gap, sharpness, low, high, rank, BLOCK)
        confidence *= weight
    unedited = logits + tl.load(draw + 8).to(tl.int64) * WIDTH
    confidence = tl.where(_has_nan(unedited, vocab, BLOCK), NAN_CONFIDENCE, confidence)
    place = choices + 2 * (first_choice + tl.program_id(0))
    tl.store(place, winner)
    tl.store(place + 1, confidence.to(tl.int32, bitcast=True))


@triton.jit(do_not_specialize=["vocab"])
def score(questions, choices, logits, answers, vocab, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """An answer is (rank, then token and logprob: of the one asked for, and of each of the likeliest)."""
    question, lanes = questions + 4 * tl.program_id(0), tl.arange(0, BLOCK)
    row, token = logits + tl.load(question).to(tl.int64) * WIDTH, kept(tl.load(question + 1), choices)
    answer, best, own = answers + tl.load(question + 3), _highest(row, WIDTH, BLOCK), _scores(row, token, vocab)
    mass, above = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, WIDTH, BLOCK):
        tokens = first + lanes
        scores = _scores(row, tokens, WIDTH)
        mass += tl.exp(scores - best)
        above += ((tokens < vocab) & ((scores > own) | (scores == own) & (tokens < token))).to(tl.int32)
    log_mass = tl.log(tl.sum(mass))
    tl.store(answer, tl.sum(above) + 1)
    tl.store(answer + 1, token)
    logprob = (own - best - log_mass).to(tl.int32, bitcast=True)
    tl.store(answer + 2, tl.where(_has_nan(row, vocab, BLOCK), NAN_BITS, logprob))

    last_score, last_token = best, -1
    for place in range(tl.load(question + 2)):
        leading, leaders = tl.full((BLOCK,), NEVER, tl.float32), tl.zeros((BLOCK,), tl.int32) + vocab
        for first in range(0, vocab, BLOCK):
            tokens = first + lanes
            scores = _scores(row, tokens, vocab)
            is_unlisted = (tokens < vocab) & ((scores < last_score) | (scores == last_score) & (tokens > last_token))
            leads = is_unlisted & ((scores > leading) | (leaders == vocab))
            leading, leaders = tl.where(leads, scores, leading), tl.where(leads, tokens, leaders)
        last_score, last_token = _first_best(leading, leaders, vocab)
        tl.store(answer + 3 + 2 * place, last_token)
        tl.store(answer + 4 + 2 * place, (last_score - best - log_mass).to(tl.int32, bitcast=True))
