"""A few nodes are handled one by one, and many as arrays. Both must come to the same result."""

import numpy as np
import pytest

from specserve.runner.output import RunnerOutput
from specserve.speculation.acceptance import AcceptanceEstimator
from specserve.speculation.costs import CatchUpCost, StepCost
from specserve.speculation.outcomes import DraftTotals
from specserve_kernels import records

DRAFTERS, DEPTH, ROWS = 3, 5, 4


def random_nodes(rng, *shape):
    nodes = np.zeros(shape, records.NODE)
    nodes["token"], nodes["depth"] = rng.integers(1000, size=shape), rng.integers(1, DEPTH + 1, shape)
    nodes["drafter"], nodes["outcome"] = rng.integers(DRAFTERS, size=shape), rng.integers(16, size=shape)
    nodes["cell"] = rng.choice(rng.integers(DRAFTERS * records.CELLS_PER_DRAFTER, size=6), shape)  # so that some repeat
    nodes["estimate"] = rng.random(shape)
    return nodes


@pytest.mark.parametrize("seed", range(5))
def test_outcomes_are_counted_alike(seed):
    rng, one_by_one, as_arrays = np.random.default_rng(seed), DraftTotals(DRAFTERS, DEPTH), DraftTotals(DRAFTERS, DEPTH)
    for _ in range(20):
        trees = np.zeros(rng.integers(1, ROWS), records.TREE)
        trees["num_nodes"] = rng.integers(9, size=len(trees))
        output = RunnerOutput(None, None, None, trees, random_nodes(rng, len(trees), 8))
        num_new = rng.integers(DEPTH + 2, size=ROWS)
        actual, expected = as_arrays.add_as_arrays(output, num_new), one_by_one.add_one_by_one(output, num_new)
        for own, other in zip([*actual.counts, *actual[1:]], [*expected.counts, *expected[1:]], strict=True):
            assert own.tolist() == other.tolist()
    assert one_by_one.num_accepted.any()
    np.testing.assert_equal(vars(as_arrays), vars(one_by_one))


@pytest.mark.parametrize("seed", range(5))
def test_corrections_are_learned_alike(seed):
    rng, estimators = np.random.default_rng(seed), [AcceptanceEstimator(DRAFTERS, ROWS) for _ in range(2)]
    for count in rng.integers(1, 30, 20):
        nodes, rows = random_nodes(rng, count), rng.integers(ROWS, size=count)
        estimators[0].learn_one_by_one(nodes, rows)
        estimators[1].learn_as_arrays(nodes, rows)
    expected, actual = ([*each.calibration(), *each.request_odds(np.arange(ROWS)).flat] for each in estimators)
    assert max(expected) > 1.1
    assert actual == pytest.approx(expected, rel=1e-6)


def test_the_price_of_catching_up_follows_measurements_down_but_not_a_stall_up():
    cost, catch_up, unread, contexts = StepCost(0.006, 0.001), CatchUpCost(), np.array([400.0]), np.array([400.0])
    assert catch_up.seconds(cost, unread, contexts) == pytest.approx(0.4)
    catch_up.observe(cost, unread, contexts, 0.1)
    assert catch_up.seconds(cost, 2 * unread, 2 * contexts) == pytest.approx(0.2)
    catch_up.observe(cost, unread, contexts, 60.0)
    assert 0.1 < catch_up.seconds(cost, unread, contexts) < 0.4
