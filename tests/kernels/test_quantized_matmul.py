from dataclasses import replace

import pytest
import torch

from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve_kernels.ops import Norm
from specserve_kernels.quantized import FLOAT8, QuantizedMatrix
from specserve_kernels.reference.backend import ReferenceBackend
from tests.kernels.buffers import assert_same_bits, linear, nan_rows

SCHEMES = {
    "int4-g16": Scheme(4, 16, False, scale_dtype=torch.float16),
    "int4-g96": Scheme(4, 96, False, scale_dtype=torch.bfloat16),
    "int4-g128-symmetric": Scheme(4, 128),
    "int4-per-output": Scheme(4, None, False),
    "int8-g32": Scheme(8, 32, False, scale_dtype=torch.float16),
    "int8-per-output": Scheme(8),
    "fp8-g128": Scheme(8, 128, is_float=True),
}
EACH_SCHEME = pytest.mark.parametrize("scheme", SCHEMES.values(), ids=SCHEMES)
EITHER_ROUNDING = pytest.mark.parametrize("rounded", [True, False], ids=["rounded", "unrounded"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_matrix(outputs, inputs, scheme):
    return round_to_nearest(torch.randn(outputs, inputs) / inputs**0.5, scheme)


def tolerance(isa, scheme):
    return 2e-2 if isa == "avx512_bf16" and scheme.is_float else 2e-4


@EACH_SCHEME
@EITHER_ROUNDING
def test_matches_the_reference(cpu, isa, scheme, rounded):
    for rows, outputs, inputs in [(1, 1, 1), (2, 31, 15), (7, 33, 256), (13, 64, 257), (25, 40, 600), (150, 20, 1400)]:
        x, matrix = torch.randn(rows, inputs), random_matrix(outputs, inputs, scheme)
        actual, expected = (
            linear(b, x, b.pack([matrix], torch.float32, round_activations=rounded))
            for b in (cpu(2), ReferenceBackend())
        )
        torch.testing.assert_close(actual, expected, atol=tolerance(isa, scheme), rtol=0)


@EACH_SCHEME
@EITHER_ROUNDING
def test_a_row_does_not_depend_on_its_batch_or_on_threads(cpu, scheme, rounded):
    x, parts = torch.randn(160, 330), [random_matrix(40, 330, scheme) for _ in range(2)]
    norm, backend = Norm(torch.randn(330), 1e-6), cpu(1)
    weight = backend.pack(parts, torch.float32, gated=True, round_activations=rounded)
    whole = linear(backend, x, weight, norm)
    for count in [*range(1, 15), 25, 145]:
        picked = torch.randperm(160)[:count]
        assert_same_bits(linear(cpu(count % 4 + 1), x[picked], weight, norm), whole[picked])


def test_an_outlier_spoils_no_other_group(cpu):
    x, matrix, backend = torch.randn(1, 512), random_matrix(8, 512, Scheme(4, None, False)), cpu(1)
    x[0, :128], x[0, 5] = 0, 1e4
    matrix.codes[:, 5] = matrix.zeros[:, 0]
    actual = linear(backend, x, backend.pack([matrix], torch.float32))
    torch.testing.assert_close(actual, x @ matrix.dequantize().T, atol=0.03, rtol=0)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("sign", [1, -1])
def test_integer_sums_cannot_overflow(cpu, bits, sign):
    top = 2**bits - 1
    codes = torch.tensor([[top], [0]], dtype=torch.uint8).expand(2, 1024)
    matrix, backend = QuantizedMatrix(codes, torch.ones(2, 1), top - codes[:, :1], bits, 1024), cpu(1)
    result = linear(backend, sign * torch.ones(1, 1024), backend.pack([matrix], torch.float32))
    assert result[0].tolist() == pytest.approx([sign * top * 1024, -sign * top * 1024], rel=1e-6)


def test_every_fp8_code_is_read_exactly(cpu):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8).view(FLOAT8)
    matrix = QuantizedMatrix(codes[:, None], torch.ones(254, 1), torch.zeros(254, 1, dtype=torch.uint8), 8, 1)
    backend = cpu(1)
    assert torch.equal(linear(backend, torch.ones(1, 1), backend.pack([matrix], torch.float32))[0], codes.float())


@pytest.mark.parametrize("gated", [False, True])
def test_parts_that_are_stored_differently(cpu, gated):
    int4 = random_matrix(37, 320, SCHEMES["int4-g16"])
    shuffled = [replace(int4, order=torch.randperm(320)) for _ in range(2)]
    int8, plain = random_matrix(37, 320, SCHEMES["int8-g32"]), torch.randn(37, 320) / 18
    x, norm = 9 * torch.randn(5, 320), Norm(torch.rand(320) + 0.5, 1e-5)
    for parts in [shuffled, [shuffled[0]] * 2, [plain, int8], [int8, int4]] + [[int4, int4, plain]] * (not gated):
        bias = torch.randn(37 * len(parts))
        actual, expected = (
            linear(b, x, b.pack(parts, torch.float32, bias, gated), norm) for b in (cpu(2), ReferenceBackend())
        )
        torch.testing.assert_close(actual, expected, atol=5e-3, rtol=0)  # an activation may round the other way


def test_an_8_bit_embedding_reads_back_its_rows(cpu):
    table, backend = random_matrix(70, 300, Scheme(8, 64, False, scale_dtype=torch.bfloat16)), cpu(2)
    tokens = backend.index(4)
    tokens.set([69, 0, 16, 33])
    out = nan_rows(backend, tokens, 300)
    backend.embed(backend.pack([table], torch.float32), tokens, out)
    assert torch.equal(out.live, table.dequantize()[tokens.live])


def test_weights_stay_packed(cpu):
    weight = cpu(1).pack([random_matrix(64, 2048, Scheme(4, 128, False))], torch.bfloat16)
    assert weight.nbytes * 8 / (64 * 2048) == 4.25


def with_outliers(rows, inputs):
    """Rows with none, a few, and as many as there can be; at the ends of a row too."""
    x = torch.randn(rows, inputs)
    for number, row in enumerate(x[1:]):
        places = torch.randperm(inputs)[: (1, 3, inputs // 11)[number % 3]]
        row[places] = 1000 * row[places].sign()
    x[-1, [0, -1]] = 900.0
    return x


def check_outliers(cpu, parts):
    x, gated = with_outliers(30, parts[0].shape[1]), len(parts) == 2
    actual, expected = (linear(b, x, b.pack(parts, torch.float32, gated=gated)) for b in (cpu(2), ReferenceBackend()))
    torch.testing.assert_close(actual, expected, atol=1e-5 * float(expected.abs().max()), rtol=0)
    weight = cpu(1).pack(parts, torch.float32, gated=gated)
    for count in (1, 2, 7):
        picked = torch.randperm(30)[:count]
        assert_same_bits(linear(cpu(count % 4 + 1), x[picked], weight), actual[picked])
    if not gated:  # rounded with the rest, each outlier would cost about 0.3
        torch.testing.assert_close(actual, x @ parts[0].dequantize().T, atol=0.05, rtol=0)


@pytest.mark.parametrize("name", [name for name in SCHEMES if "int4" in name])
def test_outliers_are_not_rounded(cpu, name):
    for inputs in (330, 1400):
        check_outliers(cpu, [random_matrix(40, inputs, SCHEMES[name])])
    check_outliers(cpu, [random_matrix(40, 330, SCHEMES[name]) for _ in range(2)])
    check_outliers(cpu, [replace(random_matrix(40, 384, SCHEMES[name]), order=torch.randperm(384))])


@pytest.mark.parametrize(
    ("inputs", "size", "is_kept"), [(2048, 9, False), (2048, 11, True), (8192, 19, False), (8192, 21, True)]
)
def test_the_limit_for_outliers_grows_with_the_width(cpu, inputs, size, is_kept):
    """Equal magnitudes are rounded without any error, unless a larger one sets their scale."""
    matrix, x = random_matrix(40, inputs, Scheme(4, 128, False)), torch.randn(1, inputs).sign()
    x[0, 5] = size
    exact = x @ matrix.dequantize().T
    for backend in (cpu(1), ReferenceBackend()):
        error = (linear(backend, x, backend.pack([matrix], torch.float32)) - exact).abs().max() / exact.abs().max()
        assert (error < 2e-5) == is_kept
