"""Calls a stage of a served layer on plain tensors, which are [windows, positions, width] or [tokens, width]."""

from collections.abc import Callable

import torch

from specserve.distributed.tp_group import TPGroup
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Backend


def run_stage(ops: Backend, stage: Callable[..., Activations], *arguments: torch.Tensor) -> torch.Tensor:
    return stage(*_operands(ops, arguments)).data.view(*arguments[0].shape[:-1], -1)


def add_to_stream(ops: Backend, stage: Callable[..., None], *arguments: torch.Tensor) -> torch.Tensor:
    """Runs a stage that adds to the stream, its last argument, on a copy of that."""
    *inputs, stream = arguments
    stream = stream.clone(memory_format=torch.contiguous_format)
    stage(*_operands(ops, (*inputs, stream)))
    return stream


def _operands(ops: Backend, arguments: tuple[torch.Tensor, ...]) -> list[Workspace | Activations]:
    """Each stage gets a new workspace, so that the caller owns the result and no buffer outlives its use."""
    num_tokens = arguments[0].shape[:-1].numel()
    index = ops.index(num_tokens)
    index.set(range(num_tokens))
    return [Workspace(ops, index, TPGroup(), torch.float32), *(Activations(x.flatten(0, -2), index) for x in arguments)]
