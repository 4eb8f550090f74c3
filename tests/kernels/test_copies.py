import pytest
import torch

from specserve_kernels.ops import CacheSpec
from specserve_kernels.reference.backend import ReferenceBackend
from tests.kernels.buffers import nan_rows, rows_of
from tests.kernels.copying import check_copy_slots, check_place


@pytest.mark.parametrize(("width", "normed"), [(5, True), (70, True), (5000, False)])
def test_place_matches_the_reference(cpu, width, normed):
    check_place(cpu(2), width, normed)


def test_columns_that_do_not_fit_are_refused(cpu):
    x = rows_of(backend := cpu(1), torch.ones(1, 4))
    with pytest.raises(ValueError, match="do not fit"):
        backend.place(x, nan_rows(backend, x.index, 6), 3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn], ids=str)
def test_copied_slots_are_as_good_as_their_sources(cpu, dtype):
    for backend in (cpu(2), ReferenceBackend()):
        check_copy_slots(backend, CacheSpec(3, 22, dtype))
