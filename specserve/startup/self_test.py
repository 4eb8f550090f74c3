"""Shows on the card itself that a token's logits do not depend on the size of its step."""

import hashlib
import random

import torch

from specserve.config.limits import Limits
from specserve.runner.target_runner import TargetRunner
from specserve_kernels.errors import KernelError

_LEAST_CONTEXT = 300  # beyond the first segments of attention, which a decoding token takes in several programs


def check_batch_invariance(runner: TargetRunner, limits: Limits) -> None:
    """The tuner has tried the matmuls and attention one by one. This runs the whole pass, as it was recorded."""
    findings = runner.backend.findings
    if findings is None:
        return
    most_tokens, num_groups = limits.max_num_batched_tokens, limits.num_groups
    room = min(runner.model_runner.max_positions - 1, limits.num_blocks // num_groups * limits.block_size)
    length = min(max(most_tokens, _LEAST_CONTEXT), room)
    model = runner.model
    shapes = model.model_config, model.kv_dtype, runner.model_runner.weight_bytes, model.tp_group.size
    identity = repr((shapes, runner.backend.name, length, most_tokens, limits.block_size, limits.max_draft_tokens))
    entry = f"batch-invariant {hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    if length < 2 or entry in findings.entries:
        return

    tokens, count = random.Random(0).choices(range(runner.state.capacity.vocab), k=length), limits.blocks_for(length)
    tables = [list(range(group * count, (group + 1) * count)) for group in range(num_groups)]

    def bits_after(start: int, end: int) -> torch.Tensor:
        return runner.last_logits(tokens[start:end], start, tables).view(torch.int32)

    for start in range(0, length - 1, most_tokens):
        bits_after(start, min(start + most_tokens, length - 1))
    expected, most = bits_after(length - 1, length), min(most_tokens, length)
    for size in sorted({min(1 << power, most) for power in range(4, most.bit_length() + 1)}):
        if not torch.equal(bits_after(length - size, length), expected):
            raise KernelError(
                f"a token's logits in a step of {size} tokens differ from those in a step of one on "
                f"{runner.backend.name}, so replies would depend on their batch"
            )
    findings.entries[entry] = True
    findings.save()
