import pytest
import torch

from specserve_kernels.ops import CacheSpec
from tests.cuda.devices import gpu_backend
from tests.kernels.copying import check_copy_slots, check_place


@pytest.mark.parametrize(("width", "normed"), [(70, True), (5000, False)])
def test_place_matches_the_reference(width, normed):
    check_place(gpu_backend(), width, normed)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_copied_slots_are_as_good_as_their_sources(dtype):
    check_copy_slots(gpu_backend(), CacheSpec(3, 22, dtype))
