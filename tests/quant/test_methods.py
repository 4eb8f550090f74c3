"""The arithmetic of the methods, against plain statements of it."""

import pytest
import torch

from specserve.checkpoint.scheme import Scheme, extremes, round_to_nearest
from specserve.errors import QuantizationError
from specserve_quant.methods.feedback import Feedback
from specserve_quant.methods.hessian import Hessian, damped_cholesky, importance
from specserve_quant.methods.solver import METHODS, Solver, aim_at_original

SCHEME = Scheme(4, 32, symmetric=False, scale_dtype=torch.float16)


@pytest.fixture
def problem():
    """Weights, and inputs that are correlated and of unequal size."""
    torch.manual_seed(0)
    mixing = torch.eye(160) + torch.randn(160, 12) @ torch.randn(12, 160) / 15
    return torch.randn(48, 160), torch.randn(2000, 160) @ mixing * torch.randn(160).exp()


def test_the_hessian_is_the_gram_matrix():
    inputs, hessian = torch.randn(50, 900), Hessian(900, torch.device("cpu"))
    for batch in inputs.split(20):
        hessian.add(batch)
    torch.testing.assert_close(hessian.total(), inputs.T @ inputs, atol=1e-4, rtol=0)


def test_feedback_is_textbook_gptq(problem):
    weight, inputs = problem
    hessian = inputs.T @ inputs
    scales, zeros = SCHEME.grid(*extremes(SCHEME.grouped(weight)))
    actual = Feedback(hessian, 0.01).round(weight, scales, zeros, SCHEME)

    inverse = (hessian + torch.diag(0.01 * importance(hessian))).double().inverse()
    moving, expected = weight.double(), torch.empty_like(weight)
    for column in hessian.diagonal().argsort(descending=True).tolist():
        scale, zero = scales[:, column // 32], zeros[:, column // 32]
        expected[:, column] = (moving[:, column] / scale).round().clamp(-zero, 15 - zero)
        pivot = inverse[column] / inverse[column, column]
        moving -= torch.outer(moving[:, column] - expected[:, column] * scale, pivot)
        inverse -= torch.outer(inverse[:, column], pivot)
    assert (actual == expected).all(dim=1).float().mean() > 0.9  # one near-tie changes the rest of its row


@pytest.mark.parametrize("symmetric", [False, True])
def test_each_step_lowers_the_output_error(problem, symmetric):
    (weight, inputs), scheme = problem, Scheme(4, 32, symmetric)

    def loss(name, scaled):
        solver, scales = Solver(weight, inputs.T @ inputs, scheme, METHODS[name], 0.01), 1
        if scaled:
            solver.rescale(scales := solver.search_scales(torch.arange(160), [48]))
        return ((solver.solve().dequantize() / scales - weight) @ inputs.T).square().sum()

    plain = ((round_to_nearest(weight, scheme).dequantize() - weight) @ inputs.T).square().sum()
    clipped, compensated = loss("awq", False), loss("gptq", False)
    assert clipped < 0.8 * plain
    assert loss("awq", True) < 0.9 * clipped
    assert compensated < 0.8 * clipped
    assert loss("auto", True) < loss("gptq", True) < 0.9 * compensated


def test_aiming_at_the_original_undoes_a_distortion_of_the_inputs(problem):
    weight, inputs = problem
    distorted = inputs * (1 + 0.1 * torch.randn(160))
    wanted = inputs @ weight.T
    aimed = aim_at_original(weight, distorted.T @ distorted, (wanted - distorted @ weight.T).T @ distorted, 20000)
    assert (wanted - distorted @ aimed.T).norm() < 0.6 * (wanted - distorted @ weight.T).norm()


@pytest.mark.parametrize("method", ["auto", "awq", "gptq"])
@pytest.mark.parametrize("fault", ["few tokens", "dead inputs", "no signal", "zero weights"])
def test_degenerate_statistics_still_give_usable_weights(problem, method, fault):
    weight, inputs = problem
    inputs = {"few tokens": inputs[:3], "dead inputs": inputs * (torch.arange(160) < 50), "no signal": inputs * 0}.get(
        fault, inputs
    )
    if fault == "zero weights":
        weight[:, :40] = weight[:5] = 0
    solver = Solver(weight, inputs.T @ inputs, SCHEME, METHODS[method], damping=0)
    solver.rescale(scales := solver.search_scales(torch.arange(160), [48]))
    assert (solver.solve().dequantize() / scales - weight).norm() < 0.5 * weight.norm()


def test_damping_rises_only_for_a_singular_hessian(problem):
    _, inputs = problem
    assert damped_cholesky(inputs.T @ inputs, 0)[1] == 0
    assert damped_cholesky(inputs[:9].T @ inputs[:9], 0)[1] > 0
    with pytest.raises(QuantizationError, match="not finite"):
        damped_cholesky(torch.full((4, 4), torch.nan), 0.01)


@pytest.mark.parametrize("scheme", [SCHEME, Scheme(4, 48), Scheme(8), Scheme(4, 16, False, lowest_zero=1)], ids=str)
def test_plain_rounding_is_within_half_a_step(problem, scheme):
    weight = problem[0]
    weight[0], weight[1], weight[2] = weight[0].abs(), -weight[1].abs(), 0
    matrix = round_to_nearest(weight, scheme)
    assert (scheme.grouped(matrix.dequantize() - weight).abs() <= 0.51 * matrix.scales[..., None]).all()
    assert matrix.zeros.min() >= scheme.lowest_zero
