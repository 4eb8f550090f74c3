"""KL between two models that are never in memory together.

A whole distribution for each token would take gigabytes. The baseline leaves a sketch of a kilobyte instead: its
likeliest tokens, and a random sample of the rest that stands for their share. The estimate from it has no bias.
"""

from collections.abc import Iterable, Sequence

import torch

_LIKELIEST, _SAMPLED = 96, 32
# Stands for a token's KL where a ruined model gives no finite one. It is above any limit that a gate may set.
WORST_KL = 1000.0

Sketch = dict[str, torch.Tensor]  # tokens and logprobs: [positions, entries]; rest: [positions]


def sketch(logits: Iterable[torch.Tensor], actual: Sequence[int]) -> tuple[Sketch, float]:
    """Of slices of logits, and the summed logprob of the tokens that really follow."""
    generator, parts, total, start = torch.Generator().manual_seed(0), [], 0.0, 0
    for rows in logits:
        logprobs = rows.log_softmax(dim=1)
        likeliest = logprobs.topk(min(_LIKELIEST, rows.shape[1])).indices
        others = logprobs.exp().scatter_(1, likeliest, 0.0)
        weights = others.nan_to_num(0.0) + torch.finfo(torch.float32).tiny
        tokens = torch.cat([likeliest, torch.multinomial(weights, _SAMPLED, True, generator=generator)], dim=1)
        parts.append((tokens.int(), logprobs.gather(1, tokens), others.sum(dim=1)))
        total += _likelihood(logprobs, actual[start : start + len(rows)])
        start += len(rows)
    return dict(zip(("tokens", "logprobs", "rest"), map(torch.cat, zip(*parts, strict=True)), strict=True)), total


def divergence(baseline: Sketch, logits: Iterable[torch.Tensor], actual: Sequence[int]) -> tuple[float, float]:
    """The KL of these logits from the baseline, and the logprob of the tokens that really follow, both summed."""
    kl, total, start = 0.0, 0.0, 0
    for rows in logits:
        logprobs, own = rows.log_softmax(dim=1), slice(start, start + len(rows))
        expected = baseline["logprobs"][own]
        ratios = expected - logprobs.gather(1, baseline["tokens"][own].long())
        likeliest = (expected.exp() * ratios)[:, :-_SAMPLED].sum(dim=1)
        by_token = likeliest + baseline["rest"][own] * ratios[:, -_SAMPLED:].mean(dim=1)
        kl += float(by_token.nan_to_num(WORST_KL, WORST_KL, WORST_KL).double().sum())
        total += _likelihood(logprobs, actual[own])
        start += len(rows)
    return kl, total


def _likelihood(logprobs: torch.Tensor, tokens: Sequence[int]) -> float:
    return float(logprobs.gather(1, torch.tensor(tokens)[:, None]).double().sum())
