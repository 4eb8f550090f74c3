"""The first promise holds for every weight format and for an FP8 cache."""

import pytest

from tests.support.engines import Rig
from tests.support.schedules import check_random_schedules
from tests.support.variants import KINDS

CASES = {name: (settings, {}) for name, settings in KINDS.items()} | {
    "unrounded-int4": ({}, {"quantize_activations": False}),
    "unrounded-int8": ({"method": "int8"}, {"quantize_activations": False}),
    "uncalibrated-e4m3": ({}, {"kv_cache_dtype": "fp8"}),
    "e5m2": ({"method": "fp8"}, {"kv_cache_dtype": "fp8_e5m2"}),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(variant, original, case):
    settings, serving = CASES[case]
    folder, first_seed = str(variant(**settings).path), 100 * list(CASES).index(case)
    plain = {folder: Rig(folder, spec_method="none", threads=1, **serving)}
    seen = check_random_schedules(plain, [str(original)], range(first_seed, first_seed + 5), **serving)
    assert min(seen[event] for event in ("accepted", "rejected", "cached")) > 0, seen
