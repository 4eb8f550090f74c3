"""On a device that queues its work, the engine launches a step before it has read the one before."""

import pytest

from specserve import StructuredOutputsParams
from tests.support.combinations import ALL_PAIRS, DRAFTERS, Combinations
from tests.support.engines import Oracle, Rig, visible
from tests.support.overlapping import OverlappingBackend
from tests.support.schedules import check_random_schedules
from tests.support.tiny_models import save_tiny_model

LONG = {"max_tokens": 40, "ignore_eos": True}


@pytest.mark.slow
def test_replies_are_those_of_an_engine_that_waits(tiny, tiny_heads, tmp_path):
    other = str(save_tiny_model(tmp_path, seed=1))
    seen = check_random_schedules(
        {tiny: Rig(tiny, spec_method="none")}, [other, *tiny_heads], range(100, 160), OverlappingBackend
    )
    assert seen.keys() >= set(DRAFTERS)
    assert min(seen.values()) >= 20, f"the schedules must exercise everything: {seen}"


@pytest.fixture(scope="module")
def combinations(tmp_path_factory, tiny_heads):
    return Combinations(tmp_path_factory.mktemp("combinations"), tiny_heads, lambda: None, OverlappingBackend)


@pytest.mark.parametrize(("drafter", "features"), ALL_PAIRS)
def test_every_drafter_is_exact_with_every_set_of_cache_features(combinations, drafter, features):
    combinations.check(drafter, features)


def events_by_step(rig, backend, **params):
    rig.engine.add(rig.request([5, 6, 7], **params))
    steps = []
    while not rig.engine.is_idle:
        backend.events.clear()
        rig.step()
        steps.append(backend.events.copy())
    return steps


def without_uploads(events):
    return [event for event in events if event != "upload"]


def test_each_plain_step_is_launched_before_the_last_is_read_and_none_past_the_end(tiny):
    backend = OverlappingBackend()
    steps = events_by_step(Rig(tiny, backend, spec_method="none"), backend, **LONG)
    assert [*map(without_uploads, steps)] == [["download"], *[["download", "wait"]] * 39, ["wait"]]


def test_without_async_scheduling_each_step_is_read_before_the_next(tiny):
    backend = OverlappingBackend()
    rig = Rig(tiny, backend, spec_method="none", async_scheduling=False)
    assert [*map(without_uploads, events_by_step(rig, backend, **LONG))] == [["download", "wait"]] * 40


@pytest.mark.parametrize("drafter", ["draft model", "eagle3", "dflash"])
def test_a_round_overlaps_too_with_at_most_four_uploads_and_one_download(tiny, tiny_heads, drafter):
    backend = OverlappingBackend()
    model = {"draft model": tiny, "eagle3": tiny_heads[0], "dflash": tiny_heads[1]}[drafter]
    rig = Rig(tiny, backend, spec_model=model, spec_tokens=4)
    rounds = events_by_step(rig, backend, prediction="the quick fox " * 9, **LONG)[1:-1]
    assert all(without_uploads(events) == ["download", "wait"] and events[-1] == "wait" for events in rounds)
    assert max(events.count("upload") for events in rounds) <= 4
    assert rig.stats().draft_tokens > 25


def test_a_grammars_masks_are_made_after_the_forward_pass_is_launched(tiny):
    backend, form = OverlappingBackend(), {"structured_outputs": StructuredOutputsParams(regex="[a-z ]{200}")}
    rig = Rig(tiny, backend, spec_model=tiny, spec_tokens=3)
    forward = rig.engine.runner.model_runner.forward
    rig.engine.runner.model_runner.forward = lambda: (backend.events.append("forward"), forward())
    rounds = events_by_step(rig, backend, **form, **LONG)[1:-2]
    assert {tuple(without_uploads(events)) for events in rounds} == {
        ("download", "forward", "wait", "wait", "download")
    }


def test_lookup_sees_the_tokens_that_the_host_does_not_know_yet(tiny):
    rig = Rig(tiny, OverlappingBackend(), spec_method="ngram", spec_tokens=5)
    rig.one([5, 6, 7], logit_bias={9: 100}, max_tokens=60)
    assert rig.stats().accepted_tokens == rig.stats().draft_tokens > 40


def test_guesses_from_the_host_are_moved_up_to_where_the_reply_has_got(tiny):
    oracle = Oracle()
    oracle.script, oracle.length = Rig(tiny, spec_method="none").one([5, 6, 7], **LONG).tokens, 40
    rig = Rig(tiny, OverlappingBackend(), [oracle], spec_method="none", spec_tokens=4)
    assert rig.one([5, 6, 7], **LONG).tokens == oracle.script
    assert rig.stats().accepted_tokens == rig.stats().draft_tokens >= 30


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_step_past_a_stop_token_leaves_no_trace(tiny, is_alone):
    plain, rig = Rig(tiny, spec_method="none"), Rig(tiny, OverlappingBackend(), spec_method="none")
    stop = {"stop_token_ids": [plain.one([5, 6, 7], **LONG).tokens[12]], **LONG}
    requests = [rig.request([5, 6, 7], **stop), *[rig.request([8], **LONG)] * (not is_alone)]
    assert visible(rig.run(requests)[0][0]) == visible(plain.one([5, 6, 7], **stop))
    assert (rig.engine._in_flight, rig.stats().kv_usage) == (None, 0)
