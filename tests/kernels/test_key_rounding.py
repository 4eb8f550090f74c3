import pytest
import torch

from specserve_kernels.ops import KEY_MOVES
from specserve_kernels.reference.key_rounding import round_keys
from tests.kernels.attending import FP8_KEY_CASES, check_fp8_keys

TYPES = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


@pytest.mark.parametrize(("heads", "spec"), FP8_KEY_CASES)
def test_the_kernel_stores_the_keys_of_the_reference(cpu, heads, spec):
    check_fp8_keys(cpu(2), heads, spec)


def score_error_ratio(dtype, likeness):
    """Of later queries, against rounding to the nearest. `likeness` is the size of the part that queries share."""
    torch.manual_seed(0)
    keys, shared = torch.randn(2000, 1, 64), likeness * torch.randn(1, 1, 3, 64)
    own, later = (shared + torch.randn(2000, 1, 3, 64) for _ in range(2))
    ours, nearest = (
        (later * (rounded - keys)[:, :, None]).sum(dim=3).square().mean()
        for rounded in (round_keys(keys, own, dtype), keys.to(dtype).float())
    )
    return ours / nearest


@TYPES
def test_errors_cancel_for_later_queries_that_resemble_the_tokens_own(dtype):
    assert score_error_ratio(dtype, likeness=3) < 0.35


@TYPES
def test_unrelated_queries_lose_little(dtype):
    assert score_error_ratio(dtype, likeness=0) < 1.15


@TYPES
def test_few_elements_move_and_only_to_their_other_neighbour(dtype):
    torch.manual_seed(0)
    keys = torch.randn(200, 2, 64)
    rounded, nearest = round_keys(keys, torch.randn(200, 2, 3, 64), dtype), keys.to(dtype).float()
    assert (rounded != nearest).sum(dim=2).max() == KEY_MOVES
    assert (rounded.to(dtype).view(torch.int8) - keys.to(dtype).view(torch.int8)).abs().max() == 1
    assert ((rounded - keys) * (nearest - keys) < 0)[rounded != nearest].all()


@pytest.mark.parametrize("filler", [0.0, torch.nan])
def test_without_usable_queries_a_key_is_rounded_to_the_nearest(filler):
    keys, dtype = torch.linspace(-448, 448, 64).view(1, 1, 64), torch.float8_e4m3fn
    assert torch.equal(round_keys(keys, torch.full([1, 1, 2, 64], filler), dtype), keys.to(dtype).float())
