"""Chooses tokens by the Gumbel-max rule, and reports logprobs. One program does one whole row of logits."""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.records import (
    CHOICE,
    CONSTANTS,
    ENTRY,
    NODE,
    OUTPUT,
    REQUEST,
    SCORE,
    SPAN,
    STEP,
    bits,
    load_float,
    load_long,
)

LARGEST = tl.constexpr(3.4028234663852886e38)
NEVER = tl.constexpr(-float("inf"))
NAN_BITS = tl.constexpr(0x7FC00000)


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
def _output(listed, outputs, spans):
    """For this program's row of logits: the output's number and record, and its request's row."""
    number = tl.load(listed + 1 + tl.program_id(0))
    output = outputs + number * OUTPUT.words
    return number, output, tl.load(spans + tl.load(output + OUTPUT.span) * SPAN.words + SPAN.request).to(tl.int64)


@triton.jit
def _edits(output, request, entries, USES_MASKS: tl.constexpr):
    """Whether a row has a mask, penalties and bans, and whether anything at all changes its logits."""
    has_mask = tl.load(entries + tl.load(output + OUTPUT.span) * ENTRY.words + ENTRY.is_constrained) * USES_MASKS > 0
    has_penalties = (
        (load_float(request + REQUEST.repetition_penalty) != 1)
        | (load_float(request + REQUEST.frequency_penalty) != 0)
        | (load_float(request + REQUEST.presence_penalty) != 0)
    )
    has_bans = tl.load(output + OUTPUT.position) < tl.load(request + REQUEST.banned_until)
    return (
        has_mask,
        has_penalties,
        has_bans,
        has_mask | has_penalties | has_bans | (tl.load(request + REQUEST.num_biases) > 0),
    )


@triton.jit
def _apply_penalties(scores, counts, request, committed, num_committed, nodes, node, BLOCK: tl.constexpr):
    """The history is the committed tokens and then the node's path. `counts` is zero before and after."""
    lanes, drafted, length = tl.arange(0, BLOCK), tl.zeros((BLOCK,), tl.int32), num_committed
    while node > 0:  # the path is no longer than a block, so each of its places has a lane of its own
        place = num_committed + tl.load(nodes + node * NODE.words + NODE.depth) - 1
        drafted = tl.where(lanes == place % BLOCK, tl.load(nodes + node * NODE.words + NODE.token), drafted)
        node, length = tl.load(nodes + node * NODE.words + NODE.parent), length + 1
    prompt_length = tl.load(request + REQUEST.prompt_length)
    for first in range(0, length, BLOCK):
        places = first + lanes
        tokens = tl.load(committed + places, mask=places < num_committed, other=drafted)
        tl.atomic_or(counts + tokens, 1, mask=places < tl.minimum(length, prompt_length), sem="relaxed")
        tl.atomic_add(counts + tokens, 2, mask=(places >= prompt_length) & (places < length), sem="relaxed")
    tl.debug_barrier()
    repetition = load_float(request + REQUEST.repetition_penalty)
    presence = load_float(request + REQUEST.presence_penalty)
    frequency = load_float(request + REQUEST.frequency_penalty)
    for first in range(0, length, BLOCK):
        places = first + lanes
        tokens = tl.load(committed + places, mask=places < num_committed, other=drafted)
        # Of a token's occurrences, only one finds the mark still there.
        mark = tl.atomic_xchg(counts + tokens, 0, mask=places < length, sem="relaxed")
        has_mark = (places < length) & (mark > 0)
        score = tl.load(scores + tokens, mask=has_mark, other=0.0)
        score = tl.where(score > 0, tl.div_rn(score, repetition), score * repetition)
        score -= tl.where(mark > 1, frequency * (mark >> 1).to(tl.float32) + presence, 0.0)
        tl.store(scores + tokens, score, mask=has_mark)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["max_length", "vocab"])
def adjust(
    listed, outputs, spans, requests, entries, all_tokens, all_nodes, first_masks, masks, logits, adjusted, marks,
    max_length, vocab,
    USES_MASKS: tl.constexpr, NODES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Copies each row that has a mask, a bias, penalties or bans, and applies them to the copy."""
    own, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    if own < tl.load(listed):
        _number, output, row = _output(listed, outputs, spans)
        request, scores = requests + row * REQUEST.words, adjusted + own * WIDTH
        has_mask, has_penalties, has_bans, is_edited = _edits(output, request, entries, USES_MASKS)
        if is_edited & (tl.load(output + OUTPUT.position) >= tl.load(request + REQUEST.prompt_length)):
            entry, node = tl.load(output + OUTPUT.span), tl.load(output + OUTPUT.node)
            nodes = all_nodes + entry * (NODES * NODE.words)
            mask_number = (
                tl.load(first_masks + entry) + tl.load(nodes + node * NODE.words + NODE.order, node > 0, -1) + 1
            )
            allowed = masks + mask_number.to(tl.int64) * tl.cdiv(vocab, 32)
            for first in range(0, vocab, BLOCK):
                ids = first + lanes
                words = tl.load(allowed + (ids >> 5), mask=(ids < vocab) & has_mask, other=-1)
                copied = tl.where((words >> (ids & 31) & 1) == 1, _scores(logits + own * WIDTH, ids, vocab), NEVER)
                tl.store(scores + ids, copied, mask=ids < vocab)
            tl.debug_barrier()

            biases = load_long(request + REQUEST.biases).to(tl.pointer_type(tl.int32))
            num_biases = tl.load(request + REQUEST.num_biases)
            for first in range(0, num_biases, BLOCK):
                inside = first + lanes < num_biases
                biased = scores + tl.load(biases + first + lanes, mask=inside, other=0)
                bias = tl.load(biases + num_biases + first + lanes, mask=inside, other=0).to(tl.float32, bitcast=True)
                tl.store(biased, tl.load(biased, mask=inside) + bias, mask=inside)
            tl.debug_barrier()

            if has_penalties:
                committed, num_committed = all_tokens + row * (max_length + 1), tl.load(output + OUTPUT.num_history)
                _apply_penalties(scores, marks + own * WIDTH, request, committed, num_committed, nodes, node, BLOCK)

            banned = load_long(request + REQUEST.early_banned).to(tl.pointer_type(tl.int32))
            num_banned = tl.where(has_bans, tl.load(request + REQUEST.num_early_banned), 0)
            for first in range(0, num_banned, BLOCK):
                inside = first + lanes < num_banned
                tl.store(scores + tl.load(banned + first + lanes, mask=inside, other=0), NEVER, mask=inside)


@triton.jit
def _seeds(key, position):
    """As `noise.seeds` defines them."""
    state = key + (position + 1).to(tl.uint64) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64)
    state = (state ^ state >> 30) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    state = (state ^ state >> 27) * tl.full((), 0x94D049BB133111EB, tl.uint64)
    state = state ^ state >> 31
    return state.to(tl.uint32), (state >> 32).to(tl.uint32)


@triton.jit
def _scramble(x):
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def _gumbel(tokens, low, high):
    """As `noise.gumbel` defines it."""
    mixed = _scramble(_scramble(tokens.to(tl.uint32) ^ low) + high)
    uniform = tl.minimum(((mixed >> 1).to(tl.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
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


@triton.jit
def _choice(row, request, position, rank, vocab, BLOCK: tl.constexpr):
    low, high = _seeds(load_long(request + REQUEST.key), position)
    sharpness, gap = load_float(request + REQUEST.inverse_temperature), load_float(request + REQUEST.min_p_gap)
    top_k, top_p = tl.load(request + REQUEST.top_k), load_float(request + REQUEST.top_p)
    best = 0.0
    if sharpness == 0:
        winner, confidence = _race(row, vocab, 0.0, gap, sharpness, low, high, False, BLOCK)
    else:
        best = _highest(row, vocab, BLOCK)
        if (top_k > 0) & (top_k < vocab):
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
    if rank > 0:
        winner, weight = _runner_up(row, vocab, best, gap, sharpness, low, high, rank, BLOCK)
        confidence *= weight
    return winner, confidence


@triton.jit(do_not_specialize=["vocab"])
def choose(
    listed, outputs, spans, requests, entries, step, logits, adjusted, choices, vocab,
    USES_MASKS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The grid is (rows of logits, ranks)."""
    own, rank = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if (own < tl.load(listed)) & (rank < tl.maximum(tl.load(step + STEP.num_ranks), 1)):
        number, output, row = _output(listed, outputs, spans)
        request, position = requests + row * REQUEST.words, tl.load(output + OUTPUT.position)
        if position >= tl.load(request + REQUEST.prompt_length):
            _has_mask, _has_penalties, _has_bans, is_edited = _edits(output, request, entries, USES_MASKS)
            scores = adjusted + own * WIDTH if is_edited else logits + own * WIDTH
            token, confidence = _choice(scores, request, position, rank, vocab, BLOCK)
            confidence = tl.where(_has_nan(logits + own * WIDTH, vocab, BLOCK), CONSTANTS.NAN_CONFIDENCE, confidence)
            choice = choices + (number * CONSTANTS.MAX_RANKS + rank) * CHOICE.words
            tl.store(choice + CHOICE.token, token)
            tl.store(choice + CHOICE.confidence, bits(confidence))


@triton.jit
def _score(row, token, num_top, answer, vocab, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    lanes, best, own = tl.arange(0, BLOCK), _highest(row, WIDTH, BLOCK), _scores(row, token, vocab)
    mass, above = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, WIDTH, BLOCK):
        tokens = first + lanes
        scores = _scores(row, tokens, WIDTH)
        mass += tl.exp(scores - best)
        above += ((tokens < vocab) & ((scores > own) | (scores == own) & (tokens < token))).to(tl.int32)
    log_mass = tl.log(tl.sum(mass))
    tl.store(answer + SCORE.rank, tl.sum(above) + 1)
    tl.store(answer + SCORE.token, token)
    logprob = (own - best - log_mass).to(tl.int32, bitcast=True)
    tl.store(answer + SCORE.logprob, tl.where(_has_nan(row, vocab, BLOCK), NAN_BITS, logprob))

    last_score, last_token = best, -1
    for place in range(num_top):
        leading, leaders = tl.full((BLOCK,), NEVER, tl.float32), tl.zeros((BLOCK,), tl.int32) + vocab
        for first in range(0, vocab, BLOCK):
            tokens = first + lanes
            scores = _scores(row, tokens, vocab)
            is_unlisted = (tokens < vocab) & ((scores < last_score) | (scores == last_score) & (tokens > last_token))
            leads = is_unlisted & ((scores > leading) | (leaders == vocab))
            leading, leaders = tl.where(leads, scores, leading), tl.where(leads, tokens, leaders)
        last_score, last_token = _first_best(leading, leaders, vocab)
        tl.store(answer + SCORE.top_tokens + place, last_token)
        tl.store(answer + SCORE.top_logprobs + place, bits(last_score - best - log_mass))


@triton.jit(do_not_specialize=["max_length", "vocab"])
def score(
    listed, outputs, spans, requests, all_tokens, choices, logits, scores, max_length, vocab,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0).to(tl.int64)
    if own < tl.load(listed):
        number, output, row = _output(listed, outputs, spans)
        request, position = requests + row * REQUEST.words, tl.load(output + OUTPUT.position)
        is_prompt = position < tl.load(request + REQUEST.prompt_length)
        num_top = tl.load(request + tl.where(is_prompt, REQUEST.num_prompt_logprobs, REQUEST.num_logprobs))
        if num_top >= 0:
            chosen = tl.load(choices + number * (CONSTANTS.MAX_RANKS * CHOICE.words) + CHOICE.token)
            token = tl.load(all_tokens + row * (max_length + 1) + position, mask=is_prompt, other=chosen)
            answer = scores + number * SCORE.words
            _score(logits + own * WIDTH, token, tl.minimum(num_top, vocab), answer, vocab, WIDTH, BLOCK)
