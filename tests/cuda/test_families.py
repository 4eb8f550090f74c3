"""The kernel variants that only some families launch, under the doctor's checks."""

import pytest
import torch

from specserve.kernel_checks import suites
from specserve.kernel_checks.harness import Harness
from tests.cuda.devices import gpu_backend


@pytest.mark.parametrize("trait", ["activate", "MoE ranking", "sinks", "borrowed cache", "LoRA"])
@pytest.mark.slow
def test_a_variant_matches_the_reference_and_is_batch_invariant(trait):
    checks = [check for check in suites.uncommon_checks(torch.bfloat16) if trait in check.name]
    assert suites.run_all(checks, Harness(gpu_backend(), suites.SMALL_CAPACITY)) <= 1
