"""The input of an EAGLE-3 head or an MTP layer: a token's embedding beside the hidden state before that token."""

import torch

from specserve.runner.hidden_states import HiddenStateCache
from specserve.runner.model_runner import ForwardPass
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Norm


def join_inputs(
    forward: ForwardPass,
    target: HiddenStateCache,
    embedding_norm: Norm | None,
    hidden_norm: Norm | None,
    embedding_scale: float = 1.0,
) -> tuple[Activations, Activations]:
    """Lays out the batch. Returns the two side by side, each after its norm, and the hidden states as they are."""
    ops, batch, space, width = forward.model.backend, forward.batch, forward.tokens, target.rows.width
    embedded = space.activations("embedded", width, torch.float32)
    hidden = space.activations("hidden", width, torch.float32)
    joined = space.activations("joined", 2 * width)
    ops.step_ops.lay_out(batch)
    space.embed(forward.model.decoder.embedding, embedded, embedding_scale)
    ops.select(target.rows, batch.input_slots, Activations(hidden.data, batch.input_slots))
    ops.place(embedded, joined, norm=embedding_norm)
    ops.place(hidden, joined, width, norm=hidden_norm)
    return joined, hidden
