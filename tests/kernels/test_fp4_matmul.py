import pytest
import torch

from specserve_kernels.ops import Norm
from specserve_kernels.quantized import Fp4Matrix
from specserve_kernels.reference.backend import ReferenceBackend
from tests.kernels.buffers import assert_same_bits, linear
from tests.kernels.fp4 import EACH_FP4, check_experts, every_code_and_scale, random_fp4
from tests.kernels.test_quantized_matmul import EITHER_ROUNDING, check_outliers


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@EACH_FP4
@EITHER_ROUNDING
def test_matches_the_reference_with_a_global_scale_for_each_part(cpu, scheme, rounded):
    shapes = [(1, 1, scheme.group_size), (2, 31, 3 * scheme.group_size), (13, 33, 288), (7, 20, 2880), (150, 9, 1408)]
    for rows, outputs, inputs in shapes:
        x, bias = torch.randn(rows, inputs), torch.randn(2 * outputs)
        parts = [random_fp4(outputs, inputs, scheme, factor) for factor in (1.0, 0.37)]
        for gated in (False, True):
            actual, expected = (
                linear(b, x, b.pack(parts, torch.float32, bias, gated, rounded)) for b in (cpu(2), ReferenceBackend())
            )
            torch.testing.assert_close(actual, expected, atol=3e-5, rtol=0)


@EACH_FP4
@EITHER_ROUNDING
def test_a_row_does_not_depend_on_its_batch_or_on_threads(cpu, scheme, rounded):
    x, parts = torch.randn(160, 352), [random_fp4(20, 352, scheme) for _ in range(2)]
    norm, backend = Norm(torch.randn(352), 1e-6), cpu(1)
    weight = backend.pack(parts, torch.float32, gated=True, round_activations=rounded)
    whole = linear(backend, x, weight, norm)
    for count in [*range(1, 15), 25, 145]:
        picked = torch.randperm(160)[:count]
        assert_same_bits(linear(cpu(count % 4 + 1), x[picked], weight, norm), whole[picked])


@EACH_FP4
@EITHER_ROUNDING
def test_every_code_and_scale_is_read_exactly(cpu, scheme, rounded):
    matrix, backend = every_code_and_scale(scheme), cpu(1)
    x = 127 * torch.eye(matrix.shape[1])  # which rounding keeps
    actual = linear(backend, x, backend.pack([matrix], torch.float32, round_activations=rounded))
    assert torch.equal(actual, 127 * matrix.dequantize().T)


@EACH_FP4
@pytest.mark.parametrize("sign", [1, -1])
def test_integer_sums_cannot_overflow(cpu, scheme, sign):
    codes = torch.tensor([[0x77], [0xFF]], dtype=torch.uint8).expand(2, 256)
    matrix = Fp4Matrix.of(codes, torch.full((2, 512 // scheme.group_size), 126, dtype=torch.uint8))
    backend, x = cpu(1), sign * torch.ones(1, 512)
    torch.testing.assert_close(linear(backend, x, backend.pack([matrix], torch.float32)), x @ matrix.dequantize().T)


@EACH_FP4
def test_slices_hold_the_weights_of_the_whole(cpu, scheme):
    matrix, backend = random_fp4(38, 192, scheme, 0.3), cpu(1)
    parts = [matrix[first::2].with_inputs(slice(96, 192)) for first in (0, 1)]
    actual = linear(backend, torch.eye(96), backend.pack(parts, torch.float32, round_activations=False))
    whole = matrix.dequantize()[:, 96:]
    torch.testing.assert_close(actual.T, torch.cat([whole[0::2], whole[1::2]]), atol=0, rtol=3e-7)
    with pytest.raises(ValueError, match="no whole groups"):
        matrix.with_inputs(slice(0, 24))


@EACH_FP4
def test_experts_match_the_reference_whatever_the_other_rows(cpu, scheme):
    check_experts(cpu(3), scheme, 40)


@EACH_FP4
def test_weights_stay_packed(cpu, scheme):
    weight = cpu(1).pack([random_fp4(64, 2880, scheme)], torch.bfloat16)
    assert weight.nbytes * 8 / (64 * 2880) == pytest.approx(4 + 8 / scheme.group_size, abs=0.05)


@EACH_FP4
def test_outliers_are_not_rounded(cpu, scheme):
    check_outliers(cpu, [random_fp4(40, 1408, scheme, 0.37)])
    check_outliers(cpu, [random_fp4(40, 352, scheme) for _ in range(2)])
