"""Reports logprobs, ranks and the likeliest tokens."""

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
from specserve_kernels.cuda.device_code.logits import NEVER, find_output, load_scores
from specserve_kernels.cuda.device_code.records import CHOICE, CONSTANTS, OUTPUT, REQUEST, SCORE, bits

NAN_BITS = tl.constexpr(0x7FC00000)


@triton.jit(do_not_specialize=["vocab"])
def summarize_for_scores(
    listed, logits, summaries, vocab, WIDTH: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr
):
    """The grid is (blocks of tokens, rows of logits). Padding counts in the softmax, and is never listed."""
    own = tl.program_id(1).to(tl.int64)
    if own < tl.load(listed):
        groups = tl.program_id(0) * (BLOCK // SIZE) + tl.arange(0, BLOCK // SIZE)
        tokens = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        raw = tl.load(logits + own * WIDTH + tokens, mask=tokens < vocab, other=0.0)
        scores, summary = load_scores(logits + own * WIDTH, tokens, WIDTH), summaries + own * (SUMMARY_FIELDS * GROUPS)
        store_summary(summary, groups, scores, 1.0, tl.max((raw != raw).to(tl.int32), axis=1) > 0, GROUPS)
        tl.store(summary + 2 * GROUPS + groups, tl.max(tl.where(tokens < vocab, scores, NEVER), axis=1))


@triton.jit
def _score(
    row, summary, listing, token, num_top, answer, vocab,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    padded_maxima, masses, has_nan = load_summary(summary, WIDTH, SIZE, GROUPS)
    best, own, groups = highest(padded_maxima), load_scores(row, token, vocab), tl.arange(0, GROUPS)
    log_mass = tl.log(total_mass(padded_maxima, masses, best, 1.0))
    maxima = tl.load(summary + 2 * GROUPS + groups, mask=groups * SIZE < vocab, other=NEVER)
    tl.store(answer + SCORE.token, token)
    tl.store(answer + SCORE.logprob, tl.where(has_nan, NAN_BITS, (own - best - log_mass).to(tl.int32, bitcast=True)))

    count, above = list_groups(listing, maxima >= own, SIZE), tl.zeros((BLOCK // SIZE, SIZE), tl.int32)
    for first in range(0, count, BLOCK):
        tokens, scores = listed_scores(row, listing, first, count, vocab, SIZE, BLOCK)
        above += ((tokens < vocab) & ((scores > own) | (scores == own) & (tokens < token))).to(tl.int32)
    tl.store(answer + SCORE.rank, tl.sum(above) + 1)

    tl.static_assert(GROUPS * SIZE <= BLOCK or CONSTANTS.MAX_LOGPROBS * SIZE <= BLOCK)
    count = list_groups(listing, leading_groups(maxima, num_top), SIZE)
    tokens, scores = listed_scores(row, listing, 0, count, vocab, SIZE, BLOCK)
    for place in range(num_top):
        top_score, top_token = first_best(scores, tokens, vocab)
        tl.store(answer + SCORE.top_tokens + place, top_token)
        tl.store(answer + SCORE.top_logprobs + place, bits(top_score - best - log_mass))
        scores, tokens = tl.where(tokens == top_token, NEVER, scores), tl.where(tokens == top_token, vocab, tokens)


@triton.jit(do_not_specialize=["max_length", "vocab"])
def score(
    listed, outputs, spans, requests, all_tokens, choices, logits, summaries, listings, scores, max_length, vocab,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    own = tl.program_id(0).to(tl.int64)
    if own < tl.load(listed):
        number, output, row = find_output(listed, own, outputs, spans)
        request, position = requests + row * REQUEST.words, tl.load(output + OUTPUT.position)
        is_prompt = position < tl.load(request + REQUEST.prompt_length)
        num_top = tl.load(request + tl.where(is_prompt, REQUEST.num_prompt_logprobs, REQUEST.num_logprobs))
        if num_top >= 0:
            chosen = tl.load(choices + number * (CONSTANTS.MAX_RANKS * CHOICE.words) + CHOICE.token)
            token = tl.load(all_tokens + row * (max_length + 1) + position, mask=is_prompt, other=chosen)
            _score(
                logits + own * WIDTH, summaries + own * (SUMMARY_FIELDS * GROUPS), listings + own * GROUPS, token,
                tl.minimum(num_top, vocab), scores + number * SCORE.words, vocab, WIDTH, SIZE, GROUPS, BLOCK,
            )  # fmt: skip
