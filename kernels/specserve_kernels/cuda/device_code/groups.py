"""Lets one program search a vocabulary without reading it.

A first kernel, spread over the card, sums up each group of SIZE neighbouring tokens. The k best tokens lie in the k
groups with the highest maxima, so the program that decides a row lists those groups, and reads only their tokens.
"""

import triton
import triton.language as tl

from specserve_kernels.cuda.device_code.logits import LARGEST, NEVER, load_scores

# A row's summary is this many arrays, with an entry for each group.
SUMMARY_FIELDS = tl.constexpr(4)


@triton.jit
def store_summary(summary, groups, scores, sharpness, has_nan, GROUPS: tl.constexpr):
    """Two arrays: each group's best score, and the mass of its tokens beside that one. A NaN makes the mass NaN."""
    best = tl.max(scores, axis=1)
    mass = tl.sum(tl.exp((scores - tl.maximum(best, -LARGEST)[:, None]) * sharpness), axis=1)
    tl.store(summary + groups, best)
    tl.store(summary + GROUPS + groups, tl.where(has_nan, float("nan"), mass))


@triton.jit
def load_summary(summary, count, SIZE: tl.constexpr, GROUPS: tl.constexpr):
    """For the groups of the first `count` tokens: the maxima, the masses, and whether there is a NaN."""
    groups = tl.arange(0, GROUPS)
    maxima = tl.load(summary + groups, mask=groups * SIZE < count, other=NEVER)
    masses = tl.load(summary + GROUPS + groups, mask=groups * SIZE < count, other=0.0)
    return maxima, tl.where(masses == masses, masses, 0.0), tl.max((masses != masses).to(tl.int32)) > 0


@triton.jit
def highest(maxima):
    return tl.maximum(tl.max(maxima), -LARGEST)


@triton.jit
def total_mass(maxima, masses, best, sharpness):
    return tl.sum(masses * tl.exp((maxima - best) * sharpness))


@triton.jit
def leading_groups(maxima, count):
    """The first `count` by their maxima. Among equals, the lower ids come first, as with tokens."""
    groups, is_taken = tl.arange(0, maxima.shape[0]), tl.zeros(maxima.shape, tl.int1)
    for _ in range(count):
        best = tl.max(tl.where(is_taken, NEVER, maxima))
        is_taken |= groups == tl.min(tl.where((maxima == best) & (is_taken == 0), groups, maxima.shape[0]))
    return is_taken


@triton.jit
def list_groups(listing, is_wanted, SIZE: tl.constexpr):
    """Writes their numbers in order. Returns how many tokens they have."""
    ones = is_wanted.to(tl.int32)
    tl.debug_barrier()  # others may still read the last list
    tl.store(listing + tl.cumsum(ones) - 1, tl.arange(0, ones.shape[0]), mask=is_wanted)
    tl.debug_barrier()
    return tl.sum(ones) * SIZE


@triton.jit
def listed_scores(row, listing, first, count, vocab, SIZE: tl.constexpr, BLOCK: tl.constexpr):
    """A block of the listed tokens, and their scores. Past the list's end, the token is `vocab` or above."""
    places = first // SIZE + tl.arange(0, BLOCK // SIZE)
    groups = tl.load(listing + places, mask=places * SIZE < count, other=tl.cdiv(vocab, SIZE))
    tokens = groups[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    return tokens, load_scores(row, tokens, vocab)


@triton.jit
def first_best(scores, tokens, vocab):
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, vocab))
