import pytest

from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.kernels.rounds import check_rounds


@pytest.mark.slow
def test_random_rounds_match_the_reference():
    seen = check_rounds(gpu_backend(), range(200 if ON_GPU else 32))
    assert min(seen.values()) > 0, seen
