"""Reads rows of logits, and applies masks, biases, penalties and bans to them."""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.records import ENTRY, NODE, OUTPUT, REQUEST, SPAN, load_float, load_long

LARGEST = tl.constexpr(3.4028234663852886e38)
NEVER = tl.constexpr(-float("inf"))


@triton.jit
def load_scores(row, tokens, count):
    """NaN becomes minus infinity, so that some valid token always wins."""
    scores = tl.load(row + tokens, mask=tokens < count, other=NEVER)
    return tl.where(scores == scores, tl.minimum(scores, LARGEST), NEVER)


@triton.jit
def find_output(listed, own, outputs, spans):
    """For a row of logits: the output's number and record, and its request's row."""
    number = tl.load(listed + 1 + own)
    output = outputs + number * OUTPUT.words
    return number, output, tl.load(spans + tl.load(output + OUTPUT.span) * SPAN.words + SPAN.request).to(tl.int64)


@triton.jit
def edits(output, request, entries, USES_MASKS: tl.constexpr):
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
        _number, output, row = find_output(listed, own, outputs, spans)
        request, scores = requests + row * REQUEST.words, adjusted + own * WIDTH
        has_mask, has_penalties, has_bans, is_edited = edits(output, request, entries, USES_MASKS)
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
                copied = tl.where((words >> (ids & 31) & 1) == 1, load_scores(logits + own * WIDTH, ids, vocab), NEVER)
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
