import pytest

from specserve.kernel_checks.harness import Harness
from specserve.kernel_checks.matmuls import scatter_check
from specserve.kernel_checks.suites import SMALL_CAPACITY
from specserve.models.layer_shape import MoEConfig
from tests.cuda.devices import gpu_backend
from tests.kernels import mixing


@pytest.mark.parametrize("scheme", mixing.EXPERT_SCHEMES)
def test_experts_match_the_reference_whatever_the_other_rows(scheme):
    mixing.check_mixture(gpu_backend(), mixing.EXPERT_SCHEMES[scheme], 19, 2e-4)


@pytest.mark.parametrize("spec", mixing.SPECS)
@pytest.mark.slow
def test_attention_and_its_totals_match_the_reference_however_they_are_chunked(spec):
    mixing.check_attention_and_its_totals(gpu_backend(), mixing.SPECS[spec], 67)


def test_gelu_output_norms_and_a_share_of_the_embedding():
    mixing.check_gemma_and_shard_ops(gpu_backend())


def test_pairs_are_scattered_across_several_blocks_of_columns():
    check = scatter_check(MoEConfig(count=70, top_k=9, size=120))
    assert check.run(Harness(gpu_backend(), SMALL_CAPACITY)) == 0
