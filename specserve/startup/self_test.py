"""Tests on the GPU itself, once for each card and model, what its tuner does not: see `kernel_checks`."""

import hashlib

import torch

from specserve.config.limits import Limits
from specserve.errors import ConfigError
from specserve.kernel_checks import suites, whole_pass
from specserve.kernel_checks.attention import attention_check
from specserve.kernel_checks.harness import Harness
from specserve.kernel_checks.lora import LoraShape, lora_check
from specserve.kernel_checks.sampler import sampler_check
from specserve.kernel_checks.suites import ModelShapes
from specserve.models.lora import LoraBank
from specserve.runner.target_runner import TargetRunner
from specserve_kernels.ops import Backend
from specserve_kernels.persistent_batch import Capacity


def check_untuned_kernels(
    backend: Backend, target: ModelShapes, head: ModelShapes | None, capacity: Capacity, lora: LoraBank | None = None
) -> None:
    """The sampler, the MoE, recurrent and LoRA kernels, and a draft head's attention where it is not causal.

    It runs after a trial has compiled them, and before the KV pool takes the memory.
    """
    findings = backend.findings
    if findings is None:
        return
    checks = [sampler_check(target.config.vocab_size), *target.expert_checks(), *target.recurrent_checks()]
    weights = lora.weights if lora else []
    checks += suites.distinct(
        lora_check(LoraShape(one.inputs, one.widths, one.max_rank, one.up.dtype)) for one in weights
    )
    for shape in head.attention_shapes() if head else []:
        if not shape.spec.is_causal:
            checks.append(attention_check(shape, suites.SHORT_CONTEXT))
    # The context and the number of requests follow the free memory, which is not the same at every start.
    sizes = capacity.max_num_tokens, capacity.vocab, capacity.block_size, capacity.max_depth
    entry = suites.entry_for(checks, backend.name, sizes)
    if entry in findings.entries:
        return
    try:
        suites.run_all(checks, Harness(backend, capacity))
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"the weights leave too little of the GPU's memory to test its kernels: {error}") from error
    findings.entries[entry] = True
    findings.save()


def check_batch_invariance(runner: TargetRunner, limits: Limits) -> None:
    """The kernels have been tried one by one. This runs the whole pass, as it was recorded."""
    findings = runner.backend.findings
    if findings is None:
        return
    model, length, most_tokens = runner.model, whole_pass.trial_length(runner, limits), limits.max_num_batched_tokens
    shapes = model.model_config, model.kv_dtype, runner.model_runner.weight_bytes, model.tp_group.size
    identity = repr((shapes, runner.backend.name, length, most_tokens, limits.block_size, limits.max_draft_tokens))
    entry = f"batch-invariant {hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    if length < 2 or entry in findings.entries:
        return
    whole_pass.check_step_sizes(runner, limits)
    findings.entries[entry] = True
    findings.save()
