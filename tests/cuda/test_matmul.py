from dataclasses import replace

import pytest
import torch

from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve_kernels.cuda.tiles import count_splits
from specserve_kernels.ops import Norm
from specserve_kernels.quantized import FLOAT8, QuantizedMatrix
from specserve_kernels.reference.backend import ReferenceBackend
from tests.cuda.devices import gpu_backend
from tests.kernels.buffers import assert_same_bits, linear, nan_rows, rows_of
from tests.kernels.test_quantized_matmul import SCHEMES

FORMATS = {"plain": None, **SCHEMES, "fp8-per-output": Scheme(8, is_float=True)}
EACH_FORMAT = pytest.mark.parametrize("scheme", FORMATS.values(), ids=FORMATS)
EACH_TYPE = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def random_matrix(outputs, inputs, scheme):
    matrix = torch.randn(outputs, inputs) / inputs**0.5
    return round_to_nearest(matrix, scheme) if scheme else matrix


def assert_matches_the_reference(backend, x, parts, dtype, bias=None, gated=False, **operands):
    actual, expected = (
        linear(b, x, b.pack(parts, dtype, bias, gated, round_activations=False), **operands)
        for b in (backend, ReferenceBackend())
    )
    torch.testing.assert_close(actual, expected, atol=max(2e-5, 4 * torch.finfo(dtype).eps) * (1 + 2 * gated), rtol=0)


@EACH_FORMAT
@EACH_TYPE
def test_matches_the_reference(scheme, dtype):
    for rows, outputs, inputs in [(2, 31, 15), (19, 130, 257)]:
        assert_matches_the_reference(
            gpu_backend(), torch.randn(rows, inputs), [random_matrix(outputs, inputs, scheme)], dtype
        )


@EACH_FORMAT
@pytest.mark.parametrize("gated", [False, True])
def test_fused_norm_bias_gate_and_residual(scheme, gated):
    x, parts = 30 * torch.randn(9, 300), [random_matrix(37, 300, scheme) for _ in range(2)]
    operands = {"norm": Norm(torch.rand(300) + 0.5, 1e-5), "onto": torch.randn(9, 37 if gated else 74)}
    assert_matches_the_reference(gpu_backend(80), x, parts, torch.float16, torch.randn(74), gated, **operands)


@pytest.mark.parametrize("name", ["plain", "int4-g128-symmetric", "int8-g32", "fp8-per-output"])
def test_a_row_does_not_depend_on_its_batch(name):
    """The counts reach every kind of tile, and sums that are split over programs as well as within one."""
    x, backend = torch.randn(260, 1024), gpu_backend()
    weight = backend.pack([random_matrix(40, 1024, FORMATS[name]) for _ in range(2)], torch.bfloat16, gated=True)
    assert count_splits(weight.pieces[0]) == (1 if name == "plain" else 2)
    whole = linear(backend, x, weight)
    for count in (1, 17, 70):
        picked = torch.randperm(len(x))[:count]
        assert_same_bits(linear(backend, x[picked], weight), whole[picked])


def test_fp8_arithmetic_rounds_each_row_by_its_own_scale_and_only_where_the_card_has_it():
    x = torch.randn(5, 300) * torch.logspace(-3, 3, 5)[:, None]
    matrix = random_matrix(70, 300, Scheme(8, is_float=True))
    scales = x.abs().amax(dim=1, keepdim=True) / 448
    for backend in (gpu_backend(90), gpu_backend(80)):
        met = (x / scales).to(FLOAT8).float() if backend.gpu.has_fp8 else x.bfloat16().float() / scales
        actual = linear(backend, x, backend.pack([matrix], torch.bfloat16)) / scales
        torch.testing.assert_close(actual, met @ matrix.dequantize().T, atol=0.5, rtol=0)  # of about 150


@pytest.mark.parametrize("architecture", [80, 90])
def test_every_fp8_code_is_read_exactly(architecture):
    codes = torch.tensor([code for code in range(256) if code & 127 != 127], dtype=torch.uint8).view(FLOAT8)
    matrix = QuantizedMatrix(codes[:, None], torch.ones(254, 1), torch.zeros(254, 1, dtype=torch.uint8), 8, 1)
    backend = gpu_backend(architecture)
    weight = backend.pack([matrix], torch.bfloat16, round_activations=False)
    assert torch.equal(linear(backend, torch.ones(1, 1), weight)[0], codes.float())


@pytest.mark.parametrize("gated", [False, True])
def test_parts_that_are_stored_differently(gated):
    int4, int8, plain = (random_matrix(37, 320, FORMATS[name]) for name in ("int4-g16", "int8-g32", "plain"))
    shuffled = [replace(int4, order=torch.randperm(320)) for _ in range(2)]
    for parts in (shuffled, [shuffled[0]] * 2, [plain, int8]):
        assert_matches_the_reference(gpu_backend(), torch.randn(5, 320), parts, torch.float16, torch.randn(74), gated)


@pytest.mark.parametrize("scheme", [None, Scheme(8, 64, False, scale_dtype=torch.bfloat16), Scheme(8)], ids=str)
def test_embedding_reads_back_the_packed_rows(scheme):
    table, results = random_matrix(70, 300, scheme), []
    for backend in (gpu_backend(), ReferenceBackend()):
        tokens = backend.index(5)
        tokens.set([69, 0, 16, 33, 33])
        results.append(nan_rows(backend, tokens, 300))
        backend.embed(backend.pack([table], torch.bfloat16), tokens, results[-1])
    assert torch.equal(results[0].live.cpu(), results[1].live)


@pytest.mark.parametrize("use_graphs", [True, False])
def test_a_recorded_step_follows_the_buffers(use_graphs):
    backend = gpu_backend(use_graphs=use_graphs)
    weight, x = backend.pack([torch.randn(20, 8)], torch.float16), rows_of(backend, torch.randn(6, 8))
    picks = backend.index(40)
    picked, out = nan_rows(backend, picks, 8), nan_rows(backend, picks, 20)
    replay = backend.capture(lambda: (backend.select(x, picks, picked), backend.linear(picked, weight, out)), picks)
    for rows in ([4], [5, 0, 2] * 13, [1] * 17):
        picks.set(rows)
        replay()
        assert_same_bits(out.live.cpu(), linear(backend, x.live[rows], weight))


def test_weights_stay_packed():
    weight = gpu_backend().pack([random_matrix(128, 4096, Scheme(4, 128, False))], torch.bfloat16)
    assert weight.nbytes * 8 / (128 * 4096) == pytest.approx(4.25, abs=0.01)
