"""Whole distributions over the vocabulary, for comparing one model with another."""

import secrets
from collections.abc import Iterator
from collections.abc import Sequence as Tokens

import numpy as np
import torch

from specserve.engine.engine import Engine
from specserve.runner.inputs import step_inputs
from specserve.scheduler.sequence import Sequence
from specserve_kernels.records import RESULT
from specserve_kernels.sampling import SamplingRule


def next_token_logits(
    engine: Engine, tokens: Tokens[int], first: int = 0, lora: str | None = None
) -> Iterator[torch.Tensor]:
    """The logits that follow each of `tokens[first:]`, as a reply from there on would meet them, a few at a time.

    The engine must stay idle until the last slice, and each slice lasts until the next.
    """
    runner, scheduler, length = engine.runner, engine.scheduler, len(tokens)
    assert engine.is_idle
    rule = SamplingRule(prompt_length=length)
    sequence = Sequence([*tokens], length, rule, cache_salt=secrets.token_bytes(16), context_length=first + 1)
    engine.loras.apply(lora, sequence)
    scheduler.add(sequence)
    try:
        while step := scheduler.schedule():
            inputs = step_inputs(step._replace(first_outputs=np.array([first], np.int64)))
            runner.update(step.update)
            runner.load(inputs)
            runner.choose(0)
            runner.forward(inputs.num_tokens, inputs.num_outputs)
            for number in range(runner.model_runner.num_slices):
                yield runner.logits_slice(number).live.cpu()
            runner.accept(0)
            results = np.zeros(1, RESULT)
            results["num_known"] = step.num_tokens
            scheduler.commit(step, results, np.zeros(1, np.int64))
    finally:
        scheduler.remove(sequence)
