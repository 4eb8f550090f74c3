import pytest
import torch

from specserve_kernels.ops import Norm
from specserve_kernels.reference.backend import ReferenceBackend
from tests.kernels.buffers import assert_same_bits, linear, nan_rows, rows_of

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def tolerance(isa, dtype):
    """For outputs of size 1. One path rounds the activations to BF16."""
    return 2e-2 if (isa, dtype) == ("avx512_bf16", torch.bfloat16) else 2e-5


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"),
    [(1, 1, 1), (2, 31, 15), (7, 33, 256), (13, 64, 257), (25, 100, 600), (150, 300, 770)],
)
def test_matches_the_reference(cpu, isa, dtype, rows, outputs, inputs):
    x, matrix = torch.randn(rows, inputs), torch.randn(outputs, inputs) / inputs**0.5
    actual, expected = (linear(b, x, b.pack([matrix], dtype)) for b in (cpu(2), ReferenceBackend()))
    torch.testing.assert_close(actual, expected, atol=tolerance(isa, dtype), rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_fused_norm_bias_gate_and_residual(cpu, isa, dtype, gated):
    x, parts = 30 * torch.randn(9, 300), [torch.randn(37, 300) / 17 for _ in range(2)]
    bias, norm, onto = torch.randn(74), Norm(torch.rand(300) + 0.5, 1e-5), torch.randn(9, 37 if gated else 74)
    actual, expected = (
        linear(b, x, b.pack(parts, dtype, bias, gated), norm, onto) for b in (cpu(2), ReferenceBackend())
    )
    torch.testing.assert_close(actual, expected, atol=3 * tolerance(isa, dtype), rtol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_row_does_not_depend_on_its_batch_or_on_threads(cpu, dtype):
    x, parts = torch.randn(160, 700), [torch.randn(150, 700) for _ in range(2)]
    norm, backend = Norm(torch.randn(700), 1e-6), cpu(1)
    weight = backend.pack(parts, dtype, gated=True)
    whole = linear(backend, x, weight, norm)
    for count in [*range(1, 15), 25, 145]:
        picked = torch.randperm(160)[:count]
        assert_same_bits(linear(cpu(count % 4 + 1), x[picked], weight, norm), whole[picked])


def test_the_gate_is_right_at_extremes(cpu):
    gate = torch.tensor([-1e30, -200, -88, -20, -1, 0, 1, 20, 88, 200, 1e30])[:, None]
    backend = cpu(1)
    result = linear(backend, torch.ones(1, 1), backend.pack([gate, torch.ones_like(gate)], torch.float32, gated=True))
    torch.testing.assert_close(result[0], torch.nn.functional.silu(gate[:, 0]), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_embedding_reads_back_the_packed_rows(cpu, dtype):
    table, results = torch.randn(70, 300) * torch.logspace(-7, 2, 300), []  # FP16's subnormals too
    for backend in (cpu(2), ReferenceBackend()):
        tokens = backend.index(5)
        tokens.set([69, 0, 16, 33, 33])
        results.append(nan_rows(backend, tokens, 300))
        backend.embed(backend.pack([table], dtype), tokens, results[-1])
    assert torch.equal(results[0].live, results[1].live)


def test_a_recorded_step_follows_the_buffers(cpu):
    backend = cpu(2)
    weight, x = backend.pack([torch.randn(20, 8)], torch.float32), rows_of(backend, torch.randn(6, 8))
    picks = backend.index(6)
    picked, out = nan_rows(backend, picks, 8), nan_rows(backend, picks, 20)
    replay = backend.capture(lambda: (backend.select(x, picks, picked), backend.linear(picked, weight, out)), picks)
    for rows in ([], [4], [5, 0, 2]):
        picks.set(rows)
        replay()
        assert_same_bits(out.live, linear(backend, x.live[rows], weight))


def test_a_wrong_shape_is_refused_before_it_reaches_a_kernel(cpu):
    backend = cpu(1)
    with pytest.raises(ValueError, match="is 9, expected 8"):
        linear(backend, torch.randn(2, 9), backend.pack([torch.randn(4, 8)], torch.float32))
