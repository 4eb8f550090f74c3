"""The loss, the optimizer and the budget, each beside its plain form."""

from types import SimpleNamespace as Namespace

import pytest
import torch

from specserve.training import loss, new_head
from specserve.training.budget import Budget, Spent, generating_share
from specserve.training.loss import OutputHead
from specserve.training.replies import Reply
from specserve.training.soap import Soap
from specserve_kernels.reference.autograd import AutogradBackend


def output_head(matrix, tokens, masses):
    backend = AutogradBackend(torch.device("cpu"))
    head = Namespace(weight=backend.pack([matrix], torch.float32), tokens=tokens)
    model = Namespace(decoder=Namespace(head=head), backend=backend, model_config=Namespace(logit_cap=None))
    return OutputHead(model, masses)


def test_the_sampled_softmax_estimates_the_whole_one(monkeypatch):
    torch.manual_seed(0)
    matrix, normed, tokens = torch.randn(3000, 16) * 0.08, torch.randn(12, 16), torch.arange(3000) * 2
    top = (8 * torch.randn(12, 6000)).log_softmax(dim=1).topk(20)
    wanted = torch.zeros(12, 6000).scatter(1, top.indices, (2 * top.values).softmax(dim=1))[:, tokens]
    own = (2 * normed @ matrix.T).softmax(dim=1)
    overlap = torch.minimum(wanted, own).sum(dim=1)
    expected = -0.3 * (wanted * own.log()).sum(dim=1) - (overlap + 0.01).log()

    def losses():
        head = output_head(matrix, tokens, torch.rand(6000) ** 4 * 50).sample(top.indices, top.values, 0.5)
        return head.losses(normed, top.indices, top.values)[0], len(head.matrix)

    monkeypatch.setattr(loss, "_SAMPLED_TOKENS", 3000)
    torch.testing.assert_close(losses()[0], expected)
    monkeypatch.setattr(loss, "_SAMPLED_TOKENS", 300)
    estimates, sizes = zip(*(losses() for _ in range(300)), strict=True)
    assert max(sizes) < 450
    torch.testing.assert_close(torch.stack(estimates).mean(dim=0), expected, atol=0, rtol=0.02)


def test_mixed_precision_multiplies_a_narrow_matrix_without_copying_it():
    torch.manual_seed(0)
    matrix, normed = torch.randn(50, 16).bfloat16(), torch.randn(3, 16)
    head = output_head(matrix, None, torch.ones(50))
    with torch.autocast("cpu"), torch.profiler.profile(record_shapes=True) as profile:
        guesses = head.guesses(normed)
    assert torch.equal(guesses, (normed.bfloat16() @ matrix.T).argmax(dim=1))
    assert [event.input_shapes[0] for event in profile.events() if event.name == "aten::_to_copy"] == [[3, 16]]


@pytest.mark.parametrize(("memory", "count"), [(1 << 30, 290), (20 * 16 * 32, 20)])
def test_the_examples_of_a_new_heads_fit_stay_within_memory(memory, count):
    tops = torch.zeros(30, 1)
    replies = [Reply(torch.arange(32), tops, tops, torch.ones(31, 24))] * 10
    assert [len(part) for part in new_head._examples(replies, 8, 1e-6, torch.device("cpu"), memory)] == [count] * 3


def test_a_vector_gets_plain_adam():
    torch.manual_seed(0)
    ours, theirs = (torch.ones(9, requires_grad=True) for _ in range(2))
    soap, adam = Soap({"v": ours}, {"v": 0.1}), torch.optim.Adam([theirs], 0.05, (0.85, 0.95), 1e-12)
    for number in range(1, 20):
        ours.grad = torch.randn(9)
        theirs.grad = ours.grad.clone()
        soap.step(number, 0.5)
        adam.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("is_wide", [False, True])
def test_soap_beats_adam_where_the_shorter_side_is_badly_conditioned(is_wide):
    torch.manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(16, 16)).Q * torch.logspace(0, -2, 16)
    goal = torch.randn(48, 16)

    def error(make_step):
        weight = torch.zeros((16, 48) if is_wide else (48, 16), requires_grad=True)
        step = make_step(weight)
        for number in range(1, 121):
            weight.grad = None
            (((weight.T if is_wide else weight) - goal) @ mixing).square().sum().backward()
            step(number)
        return float(((weight.T if is_wide else weight).detach() - goal).square().mean())

    def soap(weight):
        optimizer = Soap({"w": weight}, {"w": 0.1})
        return lambda number: optimizer.step(number, 1.0)

    def adam(weight):
        optimizer = torch.optim.Adam([weight], 0.1, (0.85, 0.95))
        return lambda number: optimizer.step()

    assert error(soap) < error(adam) / 10


def test_a_matrix_without_gradients_in_some_directions_stays_finite():
    weight = torch.ones(8, 4, requires_grad=True)
    soap = Soap({"w": weight}, {"w": 0.1})
    for number in range(1, 30):
        weight.grad = torch.zeros(8, 4) if number < 5 else torch.eye(8, 4) * 1e-20
        soap.step(number, 1.0)
    assert weight.isfinite().all()


def test_the_budget_divides_what_is_left_and_counts_earlier_runs(clock):
    budget = Budget(1000, 0.6, Spent(110, {"generating": 100, "training": 0}, engine_start=5), started=0)
    usable = 1000 - 10 - 40 - 2 * 5
    assert (budget.generating_left, budget.training_left) == pytest.approx((0.6 * usable - 100, 0.4 * usable))
    with budget.phase("generating"):
        clock.now += 200
    assert budget.training_owed == pytest.approx(200)
    with budget.phase("training"):
        clock.now += 94
    assert budget.training_progress == pytest.approx(0.25)
    clock.now += 1000
    assert budget.generating_left == budget.training_left == 0


def test_mixed_precision_gives_training_twice_the_time_for_each_token():
    target, drafter = Namespace(active_parameters=9e8), Namespace(active_layer_parameters=1e8, hidden_size=576)
    plain, mixed = (generating_share(target, drafter, 1.0, 1.3, is_mixed) for is_mixed in (False, True))
    assert (1 - mixed) / mixed == pytest.approx(2 * (1 - plain) / plain)
