"""Drafters and cache features together, on the GPU's kernels, with graphs and overlap."""

import os

import pytest

from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.support.combinations import ALL_PAIRS, DRAFTERS, FEATURE_SETS, Combinations

# The interpreter needs ten minutes for all pairs. By default each drafter and each set appears once.
if ON_GPU or os.environ.get("SPECSERVE_ALL_COMBINATIONS") == "1":
    PAIRS = ALL_PAIRS
else:
    PAIRS = [*zip(DRAFTERS, FEATURE_SETS, strict=True), ("mtp", "swap"), ("assistant", "window")]


@pytest.fixture(scope="module")
def combinations(tmp_path_factory, tiny_heads):
    return Combinations(
        tmp_path_factory.mktemp("combinations"), tiny_heads, lambda: gpu_backend(use_graphs=False), gpu_backend
    )


@pytest.mark.parametrize(("drafter", "features"), PAIRS)
@pytest.mark.usefixtures("untimed_start")
@pytest.mark.slow
def test_replies_are_bit_identical(combinations, drafter, features):
    combinations.check(drafter, features)
