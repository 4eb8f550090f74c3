import pytest
import torch

from specserve.kernel_checks.harness import Harness
from specserve.kernel_checks.recurrent import recurrent_check
from specserve_kernels.persistent_batch import Capacity
from specserve_kernels.recurrent_ops import StateSpec

SHAPES = {
    "grouped": (StateSpec(2, 6, 32, 16, 4), 5),
    "published heads": (StateSpec(1, 2, 128, 128, 4), 16),
    "trees deeper than two chunks": (StateSpec(2, 2, 16, 64, 2), 64),
    "no convolution and no drafts": (StateSpec(1, 1, 16, 32, 1), 0),
}


@pytest.mark.parametrize(("spec", "max_depth"), SHAPES.values(), ids=SHAPES)
def test_gated_delta_matches_the_plain_recurrence_and_keeps_its_bits(cpu, spec, max_depth):
    capacity = Capacity(4, 400, 200, vocab=1, block_size=16, max_blocks=25, max_depth=max_depth)
    for seed in range(4):
        harness = Harness(cpu(1 + seed % 3), capacity)
        assert recurrent_check(spec, torch.float32, 160, seed).run(harness) < 0.1


@pytest.mark.parametrize("sizes", [(2, 3, 16, 16, 4), (1, 1, 24, 16, 4), (1, 1, 16, 512, 4), (1, 1, 16, 16, 9)])
def test_shapes_that_no_kernel_runs_are_refused(sizes):
    with pytest.raises(ValueError, match="recurrent layer's"):
        StateSpec(*sizes)
