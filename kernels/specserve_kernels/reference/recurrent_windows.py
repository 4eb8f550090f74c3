"""The recurrent ops for whole windows of text: the delta rule a chunk at a time, for all windows and heads at once.

Within a chunk, each token's update of the state depends linearly on the updates before it. So one triangular solve
gives them all (arXiv 2406.06484, and 2412.06464 for the decay).
"""

import torch
from torch.nn import functional

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations
from specserve_kernels.recurrent_ops import DeltaWeights, RecurrentOps, StateCache, StateSpec
from specserve_kernels.reference.recurrent import DeltaTerms, delta_terms, gated_norm

_CHUNK = 64
# A smaller factor is lost in FP32 anyway, and its products would be denormal, which is slow on a CPU.
_LEAST_LOG_DECAY = -25


class WindowBatch(Batch):
    """All that `WindowRecurrentOps` needs to know of a batch. No other backend can read it."""

    def __init__(self, length: int) -> None:
        self.length = length


class WindowRecurrentOps(RecurrentOps):
    """Every window starts afresh and nothing follows it, so the cache holds nothing."""

    def layer_bytes(self, spec: StateSpec, dtype: torch.dtype, max_depth: int) -> int:
        return 0

    def gated_delta(
        self, inputs: Activations, weights: DeltaWeights, batch: Batch, cache: StateCache, layer: int, out: Activations
    ) -> None:
        assert isinstance(batch, WindowBatch)
        self._write(out, _run_windows(inputs.live.unflatten(0, (-1, batch.length)), weights, cache.spec).flatten(0, 1))

    def move_accepted(self, batch: Batch, cache: StateCache) -> None:
        raise ValueError("whole windows have no draft tokens")

    def _write(self, out: Activations, values: torch.Tensor) -> None:
        out.live.copy_(values)


def _run_windows(rows: torch.Tensor, weights: DeltaWeights, spec: StateSpec) -> torch.Tensor:
    """`rows` are [windows, positions, inputs]."""
    state = rows.new_zeros(len(rows), spec.value_heads, spec.key_dim, spec.value_dim)
    reach, results = spec.conv_width - 1, []
    # Never in BF16, since the state sums over the whole window.
    with torch.autocast("cuda" if rows.is_cuda else "cpu", enabled=False):
        for first in range(0, rows.shape[1], _CHUNK):
            own = rows[:, max(0, first - reach) : first + _CHUNK]
            terms = delta_terms(functional.pad(own, (0, 0, max(0, reach - first), 0)), weights, spec)
            mixed, state = _run_chunk(terms, state)
            results.append(gated_norm(mixed, terms.gates, weights))
    return torch.cat(results, dim=1)


def _run_chunk(terms: DeltaTerms, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The heads' outputs, and the state after the chunk, which is [windows, heads, key_dim, value_dim]."""
    queries, keys, values, _, betas, log_decays = (term.transpose(1, 2) for term in terms)
    logs = log_decays.cumsum(dim=2)
    since_start, until_end = _decay(logs), _decay(logs[:, :, -1:] - logs)
    between = _decay((logs - logs.mT).clamp(max=0)).tril()  # from the column's token to the row's
    coupling, wanted = betas * between * (keys @ keys.mT), betas * (values - since_start * (keys @ state))
    updates = torch.linalg.solve_triangular(coupling, wanted, upper=False, unitriangular=True)
    mixed = since_start * (queries @ state) + (between * (queries @ keys.mT)) @ updates
    return mixed.transpose(1, 2), since_start[:, :, -1:] * state + (until_end * keys).mT @ updates


def _decay(logs: torch.Tensor) -> torch.Tensor:
    return logs.clamp(min=_LEAST_LOG_DECAY).exp().masked_fill(logs < _LEAST_LOG_DECAY, 0)
