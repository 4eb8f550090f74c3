"""The chunked delta rule that the quantizer runs, against the plain recurrence."""

import pytest
import torch

from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Norm
from specserve_kernels.recurrent_ops import DeltaWeights, StateSpec
from specserve_kernels.reference.backend import ReferenceBackend
from specserve_kernels.reference.recurrent import delta_rule
from specserve_kernels.reference.recurrent_windows import WindowBatch, WindowRecurrentOps


@pytest.mark.parametrize("spec", [StateSpec(2, 6, 32, 16, 4), StateSpec(4, 4, 16, 64, 1)], ids=["grouped", "no conv"])
@pytest.mark.parametrize(("length", "repeats"), [(1, False), (64, False), (65, False), (200, False), (200, True)])
def test_windows_agree_with_the_plain_recurrence(spec, length, repeats):
    """Heads range from those that forget at once to those that never do. Equal keys couple a chunk the most."""
    torch.manual_seed(length)
    rows = torch.randn(3, 1 if repeats else length, sum(spec.input_widths)).expand(-1, length, -1).contiguous()
    weights = DeltaWeights(
        conv=torch.randn(spec.conv_width, spec.conv_channels),
        decay_rates=torch.logspace(-4, 1.3, spec.value_heads),
        step_biases=torch.randn(spec.value_heads),
        norm=Norm(1 + 0.2 * torch.randn(spec.value_dim), 1e-6),
    )
    ops, index = WindowRecurrentOps(), ReferenceBackend().index(3 * length)
    index.set(range(3 * length))
    out = Activations(torch.full((3 * length, spec.output_width), torch.nan), index)
    cache = ops.state_cache(spec, torch.float32, 0, 1, 1)
    ops.gated_delta(Activations(rows.flatten(0, 1), index), weights, WindowBatch(length), cache, 0, out)

    fresh = torch.zeros(spec.value_heads, spec.key_dim, spec.value_dim)
    padded = torch.nn.functional.pad(rows, (0, 0, spec.conv_width - 1, 0))
    expected = [output for window in padded for output, _ in delta_rule(window, fresh, weights, spec)]
    torch.testing.assert_close(out.data, torch.stack(expected), atol=5e-4, rtol=1e-4)
