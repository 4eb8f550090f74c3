import math

import numpy as np
import pytest
from scipy import optimize, stats

from specserve_eval import power, statistics
from specserve_eval.guards import kl_guard, length_guard
from specserve_eval.results import Verdict
from specserve_eval.rule import POOLED, Rule
from specserve_eval.statistics import Tally


def simulate(trials, margin, tasks, seed=0, batch=100):
    """`tasks` maps a name to its items, flip rate and true loss. The share of each verdict, and the mean items used."""
    random, verdicts, used = np.random.default_rng(seed), [], []
    total = sum(items for items, _, _ in tasks.values())
    looks = np.minimum(np.arange(batch, total + batch, batch), total)
    for _ in range(trials):
        counts = {}
        for name, (items, flips, loss) in tasks.items():
            sizes = np.diff(np.round(looks * items / total).astype(int), prepend=0)
            draws = random.multinomial(sizes, [(flips - loss) / 2, (flips + loss) / 2, 1 - flips])
            counts[name] = np.column_stack([sizes, draws[:, :2]]).cumsum(axis=0).tolist()
        rule = Rule(list(tasks), margin)
        for look, seen in enumerate(looks):
            if rule.look({name: Tally(*rows[look]) for name, rows in counts.items()}, seen == total) != "INCONCLUSIVE":
                break
        verdicts.append(rule.verdict)
        used.append(seen)
    return {verdict: verdicts.count(verdict) / trials for verdict in Verdict}, np.mean(used)


@pytest.mark.parametrize(("items", "flips", "margin"), [(2376, 0.08, 0.02), (1319, 0.12, 0.01), (600, 0.03, 0.02)])
@pytest.mark.slow
def test_a_loss_on_the_margin_rarely_gets_either_verdict(items, flips, margin):
    shares, _ = simulate(4000, margin, {"task": (items, flips, margin)})
    assert 0.02 < shares["PASS"] <= 0.05
    assert 0.02 < shares["FAIL"] <= 0.05


def test_with_several_tasks_too():
    shares, _ = simulate(1500, 0.02, {"a": (1000, 0.08, 0.0), "b": (1000, 0.1, 0.04)})
    assert shares["PASS"] <= 0.05
    assert shares["FAIL"] <= 0.05


def test_pooling_does_not_hide_a_loss_on_a_small_task():
    shares, _ = simulate(100, 0.02, {"trivia": (5000, 0.02, 0.0), "maths": (500, 0.16, 0.12)})
    assert shares["FAIL"] > 0.95


@pytest.mark.parametrize(
    ("flips", "loss", "verdict", "least", "most_items"),
    [(0.08, 0, "PASS", 0.92, 2100), (0.02, 0, "PASS", 0.99, 1000), (0.25, 0.15, "FAIL", 0.99, 280)],
)
def test_clear_cases_get_their_verdict_early(flips, loss, verdict, least, most_items):
    shares, used = simulate(400, 0.02, {"task": (2376, flips, loss)})
    assert shares[verdict] >= least
    assert used < most_items


def test_the_bets_are_fair_on_the_margin():
    margin, gain, loss, items = 0.05, 0.1, 0.15, 12
    outcomes = [(gained, lost) for gained in range(items + 1) for lost in range(items + 1 - gained)]
    chances = stats.multinomial(items, [gain, loss, 1 - gain - loss]).pmf([(*o, items - sum(o)) for o in outcomes])
    wealth = np.exp([statistics.log_evidence(Tally(items, *outcome), margin) for outcome in outcomes])
    assert chances @ wealth == pytest.approx([1, 1])


@pytest.mark.parametrize("tally", [Tally(200, 7, 15), Tally(50, 0, 3), Tally(1000, 60, 20), Tally(30, 0, 0)])
@pytest.mark.parametrize("difference", [-0.1, -0.02, 0.03])
def test_the_score_statistic_uses_the_likeliest_rates(tally, difference):
    counts = [tally.gained, tally.lost, tally.items - tally.gained - tally.lost]
    found = optimize.minimize_scalar(
        lambda lost: -np.dot(counts, np.log([lost + difference, lost, 1 - 2 * lost - difference])),
        bounds=(max(0, -difference), (1 - difference) / 2),
        options={"xatol": 1e-10},
    )
    variance = (2 * found.x + difference - difference**2) / tally.items
    expected = (tally.difference - difference) / math.sqrt(variance)
    assert statistics.score_z(tally, difference) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("tally", [Tally(200, 7, 15), Tally(1, 0, 0), Tally(5, 0, 5), Tally(5, 5, 0), Tally(900, 0, 0)])
def test_the_interval_agrees_with_the_final_test(tally):
    low, high = statistics.difference_interval(tally)
    assert -1 <= low <= tally.difference <= high <= 1
    for margin in (0.002, 0.02, 0.09, 0.4):
        assert (Rule(["task"], margin).look({"task": tally}, is_last=True) == "PASS") == (low >= -margin)


def test_the_fewest_items_that_can_pass():
    fewest = statistics.fewest_items(0.02)
    verdicts = [Rule(["task"], 0.02).look({"task": Tally(items)}, True) for items in (fewest - 1, fewest)]
    assert verdicts == ["INCONCLUSIVE", "PASS"]


def test_the_items_said_to_decide_mostly_do():
    items = statistics.items_to_decide(Tally(500, 20, 20), 0.02)
    assert 0.72 < simulate(400, 0.02, {"task": (items, 0.08, 0)})[0]["PASS"] < 0.9
    assert statistics.items_to_decide(Tally(500, 10, 20), 0.02) is None


def test_margins_of_several_tasks():
    assert {name: test.margin for name, test in Rule(["a", "b"], 0.02).tests.items()} == {
        "a": 0.04,
        "b": 0.04,
        POOLED: 0.02,
    }
    assert Rule([], 0.02).look({}, is_last=True) == "INCONCLUSIVE"


@pytest.mark.parametrize(("long", "verdict"), [((1, 2), "PASS"), ((5, 28), "INCONCLUSIVE"), ((200, 300), "FAIL")])
def test_the_kl_guard_sees_a_fault_in_long_documents_alone(long, verdict):
    kl, tokens = np.array([0.01] * 20 + list(long)), np.array([10] * 20 + [100, 100])
    assert kl_guard(kl, tokens, np.array(["answer"] * 20 + ["long"] * 2), 0.1).verdict == verdict


@pytest.mark.parametrize(
    ("factor", "verdict"), [(1, "PASS"), (1.05, "PASS"), (1.6, "FAIL"), (0.6, "FAIL"), (0, "FAIL")]
)
def test_the_length_guard_trips_in_both_directions_and_not_on_noise(factor, verdict):
    lengths = np.random.default_rng(0).integers(50, 400, size=(2, 64))
    before, after = ["x" * length for length in lengths[0]], ["x" * int(length * factor) for length in lengths[1]]
    assert length_guard("length", before, after, 10).verdict == verdict


@pytest.mark.parametrize(("prompts", "limit"), [(15, 0.2), (32, 0.1), (100, 0.1), (300, 0.05), (1000, 0.1)])
def test_without_labels_a_share_on_the_limit_rarely_passes(prompts, limit):
    assert 0.015 < power.unlabelled_pass_rate(prompts, limit, limit, runs=2000) <= 0.05


def test_without_labels_a_small_share_passes_and_the_fewest_prompts_are_known():
    assert power.unlabelled_pass_rate(300, 0.03, 0.1, runs=200) > 0.98
    fewest = statistics.fewest_prompts(0.1)
    assert [power.unlabelled_pass_rate(count, 0, 0.1, runs=1) for count in (fewest - 1, fewest)] == [0, 1]


def test_the_default_gate_passes_a_harmless_change_of_a_lossy_cache():
    assert power.preset_pass_rate("default", 0.1, 0, has_lossy_cache=True, runs=100) >= 0.9


def test_a_task_needs_items_until_its_own_test_and_the_pooled_one_are_decided():
    rule = Rule(["a", "b"], 0.02, ["c"], 0.1)
    rule.look({"a": Tally(200), "b": Tally(20, 5, 5), "c": Tally(100)}, is_last=False)
    assert [rule.needs(name) for name in "abc"] == [True, True, False]
    rule.look({"a": Tally(2000), "b": Tally(40, 9, 9), "c": Tally(100)}, is_last=False)
    assert [rule.needs(name) for name in "abc"] == [False, True, False]
