"""Chooses each row's experts, lists each expert's pairs, and sums a row's results."""

import triton
import triton.language as tl


@triton.jit
def _first_best(ranks, numbers):
    return tl.min(tl.where(ranks == tl.max(ranks), numbers, numbers.shape[0]))


@triton.jit
def _shut_groups(
    ranks, experts, SIZE: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SUMMED: tl.constexpr
):
    """Gives the experts of all but the best groups the lowest rank."""
    groups, group_ranks = experts // SIZE, tl.full(ranks.shape, -float("inf"), tl.float32)  # each expert's
    for group in range(GROUPS):
        own = tl.where(groups == group, ranks, -float("inf"))
        total = tl.max(own)
        if SUMMED == 2:
            total += tl.max(tl.where(experts == _first_best(own, experts), -float("inf"), own))
        group_ranks = tl.where(groups == group, total, group_ranks)
    for _ in range(TOP_GROUPS):
        group_ranks = tl.where(groups == _first_best(group_ranks, experts) // SIZE, -float("inf"), group_ranks)
    return tl.where(group_ranks == -float("inf"), ranks, -float("inf"))


@triton.jit
def route(
    index, logits, rank_bias, expert_scales, choices, shares,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALIZES: tl.constexpr, SCALE: tl.constexpr,
    IS_SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SUMMED: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        experts, places = tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
        scores = tl.load(logits + row * EXPERTS + experts, mask=experts < EXPERTS, other=-float("inf"))
        weights = tl.sigmoid(scores) if IS_SIGMOID else tl.exp(scores - tl.max(scores))
        total = 1.0 if IS_SIGMOID else tl.sum(weights)
        weights = tl.where(weights == weights, weights, 0.0)
        ranks = weights
        if rank_bias is not None:
            ranks += tl.load(rank_bias + experts, mask=experts < EXPERTS, other=0.0)
        ranks = tl.where((experts < EXPERTS) & (ranks == ranks), ranks, -float("inf"))
        if TOP_GROUPS < GROUPS:
            ranks = _shut_groups(ranks, experts, EXPERTS // GROUPS, GROUPS, TOP_GROUPS, SUMMED)
        chosen, own = tl.zeros((BLOCK_K,), tl.int32), tl.zeros((BLOCK_K,), tl.float32)
        for place in tl.static_range(TOP_K):
            expert = _first_best(ranks, experts)
            weight = tl.max(ranks if rank_bias is None else tl.where(experts == expert, weights, 0.0))
            chosen, own = tl.where(places == place, expert, chosen), tl.where(places == place, weight, own)
            ranks = tl.where(experts == expert, -float("inf"), ranks)
        own *= SCALE / (tl.sum(own) + 1e-20 if NORMALIZES else total)  # sigmoids can all be 0
        if expert_scales is not None:
            own *= tl.load(expert_scales + chosen)
        tl.store(choices + row * TOP_K + places, chosen, mask=places < TOP_K)
        tl.store(shares + row * TOP_K + places, own, mask=places < TOP_K)


@triton.jit
def list_pairs(index, choices, lists, TOP_K: tl.constexpr, LIST: tl.constexpr, BLOCK: tl.constexpr):
    """The grid is (experts,)."""
    own, all_pairs, count = lists + tl.program_id(0) * LIST, tl.load(index) * TOP_K, 0
    for first in range(0, all_pairs, BLOCK):
        pairs = first + tl.arange(0, BLOCK)
        is_own = tl.load(choices + pairs, mask=pairs < all_pairs, other=-1) == tl.program_id(0)
        tl.store(own + count + tl.cumsum(is_own.to(tl.int32)), pairs, mask=is_own)
        count += tl.sum(is_own.to(tl.int32))
    tl.store(own, count)


@triton.jit
def mix(index, x, shares, out, TOP_K: tl.constexpr, ADDS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """The grid is (rows, blocks of columns)."""
    row = tl.program_id(0).to(tl.int64)
    if row < tl.load(index):
        columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        total, inside = tl.zeros((BLOCK,), tl.float32), columns < WIDTH
        for place in tl.static_range(TOP_K):
            pair = row * TOP_K + place
            total += tl.load(shares + pair) * tl.load(x + pair * WIDTH + columns, mask=inside).to(tl.float32)
        if ADDS:
            total += tl.load(out + row * WIDTH + columns, mask=inside)
        tl.store(out + row * WIDTH + columns, total, mask=inside)


@triton.jit
def scatter_pairs(
    index, x, choices, columns, out,
    FILLER: tl.constexpr, TOP_K: tl.constexpr, PAIR_WIDTH: tl.constexpr, OUT_WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_X: tl.constexpr,
):  # fmt: skip
    """The grid is (rows, blocks of columns). Each program fills its own block, and then writes only there."""
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    if row < tl.load(index):
        own = block * BLOCK + tl.arange(0, BLOCK)
        tl.store(out + row * OUT_WIDTH + own, FILLER, mask=own < OUT_WIDTH)
        tl.debug_barrier()
        for first in range(0, TOP_K * PAIR_WIDTH, BLOCK_X):
            places = first + tl.arange(0, BLOCK_X)
            inside = places < TOP_K * PAIR_WIDTH
            experts = tl.load(choices + row * TOP_K + places // PAIR_WIDTH, mask=inside, other=0)
            targets = tl.load(columns + experts * PAIR_WIDTH + places % PAIR_WIDTH)
            is_own = inside & (targets // BLOCK == block)
            values = tl.load(x + row * (TOP_K * PAIR_WIDTH) + places, mask=is_own)
            tl.store(out + row * OUT_WIDTH + targets, values, mask=is_own)
