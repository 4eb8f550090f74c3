"""Sampling and logprobs for one row of logits, in FP64."""

from collections.abc import Sequence

import torch

from specserve_kernels import noise
from specserve_kernels.records import NAN_CONFIDENCE
from specserve_kernels.sampling import SamplingRule, TokenScore


def processed_scores(
    logits: torch.Tensor, rule: SamplingRule, history: Sequence[int], position: int, allowed: torch.Tensor | None
) -> torch.Tensor:
    """The logits whose softmax the token at `position` follows, with minus infinity for those that are ruled out."""
    scores = logits.double().clone()
    for token, bias in zip(rule.bias.tokens, rule.bias.values, strict=True):
        scores[token] += bias
    earlier = torch.tensor(history, dtype=torch.long)
    seen = scores[earlier]
    scores[earlier] = torch.where(seen > 0, seen / rule.repetition_penalty, seen * rule.repetition_penalty)
    counts = torch.bincount(earlier[rule.prompt_length :], minlength=len(scores))
    scores -= rule.frequency_penalty * counts + rule.presence_penalty * (counts > 0)
    if position < rule.banned_until:
        scores[list(rule.early_banned)] = -torch.inf
    if allowed is not None:
        bits = allowed[:, None] >> torch.arange(32) & 1
        scores[bits.flatten()[: len(scores)] == 0] = -torch.inf
    if rule.temperature == 0:
        return scores

    scores /= rule.temperature
    scores[(scores - scores.max()).exp() < rule.min_p] = -torch.inf
    if 0 < rule.top_k < len(scores):
        scores[scores < scores.topk(rule.top_k).values[-1]] = -torch.inf
    if rule.top_p < 1:
        ordered = scores.sort(descending=True).values
        needed = int((ordered.softmax(dim=0).cumsum(dim=0) < rule.top_p).sum())
        scores[scores < ordered[min(needed, len(scores) - 1)]] = -torch.inf
    return scores


def ranked_choices(
    logits: torch.Tensor, scores: torch.Tensor, rule: SamplingRule, position: int, num_ranks: int
) -> list[tuple[int, float]]:
    """(token, confidence) for the winner and the runners-up, from the processed scores of these logits."""
    if rule.temperature > 0:
        scores = scores + torch.from_numpy(noise.gumbel(rule.key, position, len(scores)))
    shares, has_nan = scores.softmax(dim=0), logits.isnan().any()
    order = scores.argsort(descending=True, stable=True)[:num_ranks].tolist()
    choices = [(token, NAN_CONFIDENCE if has_nan else float(shares[token])) for token in order]
    return choices + [(0, 0.0)] * (num_ranks - len(choices))


def score_token(logits: torch.Tensor, vocab: int, token: int, num_top: int) -> TokenScore:
    values = logits.double().clone()
    values[vocab:].nan_to_num_(nan=-torch.inf)  # a NaN in the padding belongs to no token
    logprobs = values.log_softmax(dim=0)[:vocab]
    order = logprobs.argsort(descending=True, stable=True).tolist()
    top = [(other, float(logprobs[other])) for other in order[:num_top]]
    return TokenScore(token, float(logprobs[token]), order.index(token) + 1, top)
