"""Whole distributions over the vocabulary, for comparing one model with another."""

from collections.abc import Iterator, Sequence

import torch

from specserve.engine.engine import Engine
from specserve_kernels.batch import Span


def next_token_logits(engine: Engine, tokens: Sequence[int], first: int = 0) -> Iterator[torch.Tensor]:
    """The logits that follow each of `tokens[first:]`, as a request would meet them, a few rows at a time.

    The engine must stay idle until the last slice, and each slice lasts until the next.
    """
    runner, pool = engine.verifier.runner, engine.scheduler.pool
    assert engine.is_idle
    blocks = [pool.allocate() for _ in range(engine.info.limits.blocks_for(len(tokens)))]
    try:
        for start in range(0, len(tokens), runner.max_rows):
            chunk = tokens[start : start + runner.max_rows]
            runner.forward([Span(chunk, start, blocks, max(0, len(chunk) - max(0, first - start)))])
            for _, logits in runner.logits():
                yield logits.live.cpu()
    finally:
        pool.release(blocks)
