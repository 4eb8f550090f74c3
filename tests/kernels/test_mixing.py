import pytest

from tests.kernels import mixing


@pytest.mark.parametrize("scheme", mixing.EXPERT_SCHEMES)
def test_experts_match_the_reference_whatever_the_other_rows(cpu, isa, scheme):
    is_rounded = isa == "avx512_bf16" and scheme == "fp8"
    mixing.check_mixture(cpu(3), mixing.EXPERT_SCHEMES[scheme], 160, 0.2 if is_rounded else 2e-4)


@pytest.mark.parametrize("spec", mixing.SPECS)
def test_attention_and_its_totals_match_the_reference_however_they_are_chunked(cpu, spec):
    mixing.check_attention_and_its_totals(cpu(3), mixing.SPECS[spec], 150)


def test_gelu_output_norms_and_a_share_of_the_embedding(cpu):
    mixing.check_gemma_and_shard_ops(cpu(2))
