"""The second promise, in simulation: the controller against every fixed length, none included."""

from dataclasses import replace
from statistics import mean

import numpy as np
import pytest

from specserve.speculation.account import ALLOWANCE, MOST_SAVED, Account
from specserve.speculation.costs import Load, StepCost
from tests.speculation.simulation import CPU, GPU, World, simulate

WORLDS = {
    "one request": World(CPU),
    "four requests": World(CPU, concurrency=4),
    "bound by arithmetic": World(CPU, concurrency=20, reply=60),
    "a poor drafter": World(CPU, (0.35,)),
    "a near-perfect drafter": World(CPU, (0.95,)),
    "always wrong, and sure of itself": World(CPU, (0.0,), is_confidence_telling=False),
    "always wrong, on long prompts": World(CPU, (0.0,), prompt=800, requests=16, is_confidence_telling=False),
    "good for every other request": World(CPU, (0.85, 0.15), is_confidence_telling=False),
    "long prompts, short replies": World(CPU, prompt=4000, reply=20),
    "a drafter a third as dear": World((StepCost(0.027, 0.005), StepCost(0.009, 0.0016))),
    "the same, four requests": World((StepCost(0.032, 0.0045), StepCost(0.008, 0.0013)), concurrency=4, reply=96),
    "a GPU": World(GPU, is_confidence_telling=False),
    "a GPU, 16 requests": World(GPU, concurrency=16, reply=60, is_confidence_telling=False),
    "a GPU, always wrong": World(GPU, (0.0,), is_confidence_telling=False),
}


@pytest.mark.parametrize("name", WORLDS)
@pytest.mark.slow
def test_it_is_about_as_fast_as_the_best_fixed_length_or_faster(name):
    speed, fixed = simulate(WORLDS[name]).speed, [simulate(WORLDS[name], n).speed for n in (0, 1, 2, 4, 8)]
    assert speed >= 0.98 * fixed[0]
    assert speed >= 0.98 * max(fixed)


@pytest.mark.parametrize("size", [2, 4, 8, 16])
@pytest.mark.parametrize("skill", [(0.75,), (0.9, 0.5)])
def test_one_wave_ends_no_later_than_without_speculation(size, skill):
    world = World(CPU, skill, concurrency=size, requests=size, reply=64)
    assert simulate(world).speed >= 0.99 * simulate(world, 0).speed


def test_a_wave_drafts_for_the_request_that_will_end_last():
    """The even requests are the easy ones, so most drafts would go to them if tokens a second were the aim."""
    verified = simulate(World(CPU, (0.9, 0.7), concurrency=4, requests=4)).verified
    assert max(map(len, verified.values())) < 1.3 * min(map(len, verified.values()))


def test_a_slow_host_makes_drafts_worth_more():
    world = World(CPU, requests=2)
    depths = [mean(map(mean, simulate(replace(world, host_seconds=host)).verified.values())) for host in (0, 0.5)]
    assert depths[1] > 1.4 * depths[0] > 2


def test_windows_and_experts_are_priced():
    assert StepCost(1, 0, windows=((100, 0.75),)).contexts(np.int32([50, 500])).tolist() == [50, 200]
    cost = StepCost(1, 0, expert_share=0.5, expert_chance=0.25)
    assert [cost.matmuls(tokens) for tokens in (1, 2, 999)] == pytest.approx([1, 0.5 + 0.5 * 1.75, 0.5 + 0.5 * 4])


def test_the_same_inputs_give_the_same_choices():
    first, again = (simulate(WORLDS["four requests"]) for _ in range(2))
    assert (first.now, first.verified) == (again.now, again.verified)


def test_a_drafter_that_will_not_be_used_reads_no_prompt():
    assert simulate(WORLDS["long prompts, short replies"]).drafter.tokens_read == 0
    assert simulate(World(CPU, concurrency=40, reply=30)).drafter.tokens_read == 0


def test_a_requests_own_history_counts():
    """The drafter does well on the even requests, and is as sure of itself on the odd ones."""
    verified = simulate(World(CPU, (0.9, 0.1), is_confidence_telling=False)).verified
    assert min(mean(verified[key]) for key in (0, 2, 4)) > 1.5 * max(mean(verified[key]) for key in (1, 3, 5))


def test_it_learns_that_replies_end_long_before_their_cap():
    world = World(CPU, prompt=1200, reply=4, cap=512, requests=60)
    assert simulate(world).drafter.tokens_read < 4 * world.prompt


@pytest.mark.parametrize("copied", [400, 440, 480, 520])
def test_the_draft_model_soon_takes_over_where_a_long_copy_ends(copied):
    costs = StepCost(0.03, 0.0032), StepCost(0.0045, 0.0005)
    depths = simulate(World(costs, reply=copied + 150, requests=1, copied=copied)).verified[0]
    assert depths.count(0) <= 15  # reading the copy costs the draft model about 8 plain steps


def test_a_slow_warm_up_does_not_leave_a_drafter_idle():
    assert simulate(World(CPU, drafter_warm_up=12, requests=16)).speed > 1.25 * simulate(World(CPU), 0).speed


def test_a_stall_or_a_wasted_catch_up_does_not_stop_the_drafts():
    account = Account(8.0)
    account.settle(1.0, spent=0.3, invested=40)
    account.settle(1.0, spent=500)
    assert account.is_enabled and account.prefill_allowance < 3
    for _ in range(40):
        account.settle(1.0, saved=1.3, spent=0.3)
    assert account.prefill_allowance > 20


def test_an_account_bounds_the_loss_whatever_was_won_before():
    account, lost = Account(0.0), 0.0
    for _ in range(500):
        account.settle(1.0, saved=5.0, spent=3.0)
    for _ in range(10_000):
        lost += (spent := 3.0 * account.is_enabled)
        account.settle(1.0, spent=spent)
    assert lost == pytest.approx(MOST_SAVED + 10_000 * ALLOWANCE, abs=3)


@pytest.mark.parametrize("overlap", [3.0, 5.0])
def test_step_costs_follow_the_measurements(overlap):
    truth = StepCost(0.06, 0.008, 1e-5, 4e-6, overlap=overlap)
    estimate = StepCost(0.2, 0.002, 3e-5, 1e-6, overlap=overlap)
    loads = [Load(tokens, context, tokens * context) for tokens in (1, 5, 20) for context in (50, 4000)]
    for load in loads * 600:
        estimate.observe(load, truth.seconds(load))
    assert [*map(estimate.seconds, loads)] == pytest.approx([*map(truth.seconds, loads)], rel=0.03)
    fitted = StepCost(truth.matmuls(1), 0, overlap=overlap)
    fitted.fit(12, truth.matmuls(12))
    assert fitted.matmuls(40) == pytest.approx(truth.matmuls(40), rel=0.01)
