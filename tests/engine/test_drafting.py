"""When the engine drafts, and how far. Step costs are fixed here, so no test depends on a clock."""

import pytest

from specserve.startup import start as startup
from specserve_kernels.ops import Stopwatch
from tests.support.engines import FixedCost, Rig
from tests.support.tiny_models import save_tiny_model

LONG = {"max_tokens": 200, "ignore_eos": True}
CYCLE = {"logit_bias": {9: 100}, "max_tokens": 60}
SAMPLED = {"temperature": 1, "seed": 0, **LONG}


@pytest.fixture
def make(monkeypatch, tiny):
    """A target that verifies about eight tokens for the price of one, and a drafter a tenth as dear."""

    def make_rig(**settings):
        costs = [FixedCost(0.01, 0.001)] * ("spec_model" in settings) + [FixedCost(0.1, 0.0125)]
        monkeypatch.setattr(startup, "warm_up", lambda runner: costs.pop(0))
        rig = Rig(tiny, **settings)
        controller = rig.engine.speculator.controller
        observe = controller.observe

        def observe_fixed_cost(step, seconds, budget, counts, times):
            tokens = step.num_decodes + len(counts.verified_entries)
            return observe(step, controller.cost.matmuls(tokens), budget, counts, times)

        controller.observe = observe_fixed_cost
        return rig

    monkeypatch.setattr(Stopwatch, "seconds", lambda _: 0.0)
    return make_rig


def longest_draft(rig):
    return sum(count > 0 for count in rig.stats().drafted_by_position)


def test_lookup_is_on_by_default_and_follows_a_cycle(make):
    rig = make()
    rig.one([5, 6, 7], **CYCLE)
    assert rig.stats().accepted_tokens == rig.stats().draft_tokens > 40


def test_spec_method_none_drafts_nothing(make):
    rig = make(spec_method="none")
    rig.one([9] * 9, **CYCLE)
    assert rig.stats().drafts == 0


def test_drafts_grow_where_they_are_accepted(make, tiny):
    rig = make(spec_method="draft_model", spec_model=tiny)
    rig.one([5, 6, 7], **SAMPLED)
    assert rig.stats().generated_tokens / rig.stats().steps > 3


def test_a_drafter_that_is_wrong_is_given_up_unless_pinned(make, tmp_path):
    stranger = {"spec_method": "draft_model", "spec_model": save_tiny_model(tmp_path, seed=9)}
    adaptive, pinned = make(**stranger), make(**stranger, spec_tokens=3)
    for rig in (adaptive, pinned):
        rig.one([5, 6, 7], **LONG)
    assert 0 < adaptive.stats().draft_tokens < pinned.stats().draft_tokens / 5
    assert pinned.stats().drafted_by_position[2] > 180


def test_num_speculative_tokens_is_a_cap_and_no_pin(make, tiny, tmp_path):
    good = make(spec_model=tiny, speculative_config={"num_speculative_tokens": 2})
    bad = make(spec_model=save_tiny_model(tmp_path, seed=9), speculative_config={"num_speculative_tokens": 2})
    for rig in (good, bad):
        rig.one([5, 6, 7], **LONG)
    assert longest_draft(good) == 2
    assert bad.stats().drafts < bad.stats().steps / 2


def test_a_batch_bound_by_arithmetic_runs_no_drafter_and_it_catches_up_later(make, tiny):
    rig = make(spec_method="draft_model", spec_model=tiny)
    passes = rig.count_drafter_tokens()
    rig.engine.scheduler._has_ended_one = True  # as under steady load; a last wave would draft for its slowest
    for first in range(24):
        rig.engine.add(rig.request([first, 6, 7], **LONG if first == 0 else LONG | {"max_tokens": 40}))
    for _ in range(40):
        rig.step()
    assert passes == []
    rig.run([])
    assert 42 <= passes[0] < 46  # within the few steps that an idle drafter takes to look again
    assert rig.stats().accepted_by_position[0] > 0.7 * rig.stats().drafts > 0


def test_the_drafter_reuses_its_kv_in_cached_blocks_and_fills_the_gaps(make, tiny):
    rig, prompt = make(spec_method="draft_model", spec_model=tiny, spec_tokens=2), list(range(10, 110))
    passes = rig.count_drafter_tokens()
    rig.one(prompt, max_tokens=1)  # cached by the target alone
    assert rig.one(prompt).num_cached == 96
    assert passes[:2] == [100, 1]
    passes.clear()
    rig.one(prompt)
    assert passes[0] == 5
