"""Checks of a model's whole forward pass, as the engine records it."""

import random

import torch

from specserve.config.limits import Limits
from specserve.kernel_checks.harness import require_same_bits
from specserve.runner.target_runner import TargetRunner
from specserve_kernels.errors import KernelError

_LEAST_CONTEXT = 300  # beyond the first segments of attention, which a decoding token takes in several programs


def trial_length(runner: TargetRunner, limits: Limits) -> int:
    room = min(runner.model_runner.max_positions - 1, limits.num_blocks // limits.num_groups * limits.block_size)
    return min(max(limits.max_num_batched_tokens, _LEAST_CONTEXT), room)


def _logits_after(runner: TargetRunner, limits: Limits, start: int, end: int) -> torch.Tensor:
    """Of a step over these positions of one random sequence."""
    length = trial_length(runner, limits)
    tokens, count = random.Random(0).choices(range(runner.state.capacity.vocab), k=length), limits.blocks_for(length)
    tables = [list(range(group * count, (group + 1) * count)) for group in range(limits.num_groups)]
    return runner.last_logits(tokens[start:end], start, tables)


def check_step_sizes(runner: TargetRunner, limits: Limits) -> None:
    """A token's logits may not depend on the size of its step."""
    length, most_tokens = trial_length(runner, limits), limits.max_num_batched_tokens

    def prefill(end: int) -> None:
        for start in range(0, end, most_tokens):
            _logits_after(runner, limits, start, min(start + most_tokens, end))

    prefill(length - 1)
    expected, most = _logits_after(runner, limits, length - 1, length), min(most_tokens, length)
    for size in sorted({min(1 << power, most) for power in range(4, most.bit_length() + 1)}):
        if runner.model_runner.pool.states:  # unlike the KV cache, a state cannot be taken back to an earlier token
            prefill(length - size)
        require_same_bits(
            _logits_after(runner, limits, length - size, length),
            expected,
            f"a token's logits in a step of {size} tokens differ from those in a step of one on "
            f"{runner.backend.name}, so replies would depend on their batch",
        )


def check_recording(recorded: TargetRunner, eager: TargetRunner, limits: Limits, token_counts: list[int]) -> None:
    for count in sorted({min(count, trial_length(recorded, limits)) for count in token_counts}):
        expected = _logits_after(eager, limits, 0, count)
        if not expected.isfinite().all():
            raise KernelError(f"the logits of an eager step of {count} tokens are not finite")
        fault = f"a recorded step of {count} tokens gives other logits than eager launches"
        require_same_bits(_logits_after(recorded, limits, 0, count), expected, fault)
