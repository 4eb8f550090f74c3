"""Whole distributions over the vocabulary, for comparing one model with another."""

import secrets
from collections.abc import Iterator
from collections.abc import Sequence as Tokens

import torch

from specserve.engine.engine import Engine
from specserve.scheduler.sequence import Sequence
from specserve_kernels.batch import Span
from specserve_kernels.sampling import SamplingRule


def next_token_logits(engine: Engine, tokens: Tokens[int], first: int = 0) -> Iterator[torch.Tensor]:
    """The logits that follow each of `tokens[first:]`, as a reply from there on would meet them, a few rows at a time.

    The engine must stay idle until the last slice, and each slice lasts until the next.
    """
    runner, scheduler, length = engine.verifier.runner, engine.scheduler, len(tokens)
    assert engine.is_idle
    sequence = Sequence(
        [*tokens],
        length,
        SamplingRule(prompt_length=length),
        cache_salt=secrets.token_bytes(16),
        context_length=first + 1,
    )
    scheduler.add(sequence)
    try:
        while sequence.computed < length:
            (work,) = scheduler.schedule()
            start, outputs = sequence.computed, max(0, work.end - max(first, sequence.computed))
            runner.forward([Span(tokens[start : work.end], start, sequence.blocks, outputs, (), sequence.evicted)])
            for _, logits in runner.logits():
                yield logits.live.cpu()
            scheduler.advance(work)
    finally:
        scheduler.remove(sequence)
