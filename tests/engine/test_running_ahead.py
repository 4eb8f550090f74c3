"""On a device that queues its work, the engine starts a step before it has read the one before."""

import pytest

from tests.support.engines import Rig, visible
from tests.support.promising import PromisingBackend
from tests.support.schedules import check_random_schedules
from tests.support.tiny_models import save_tiny_model

LONG = {"max_tokens": 40, "ignore_eos": True}


@pytest.mark.slow
def test_replies_are_those_of_an_engine_that_waits(tiny, tiny_heads, tmp_path):
    other = str(save_tiny_model(tmp_path, seed=1))
    seen = check_random_schedules(
        {tiny: Rig(tiny, spec_method="none")}, [other, *tiny_heads], range(100, 160), PromisingBackend
    )
    assert min(seen.values()) >= 20, f"the schedules must exercise everything: {seen}"


def test_each_plain_step_is_queued_before_the_last_is_read_and_none_past_the_end(tiny):
    backend = PromisingBackend()
    assert len(Rig(tiny, backend, spec_method="none").one([5, 6, 7], **LONG).tokens) == 40
    assert backend.events == ["launch", *["launch", "wait"] * 39, "wait"]


def test_a_drafted_round_waits_once(tiny):
    backend = PromisingBackend()
    rig = Rig(tiny, backend, spec_method="draft_model", spec_model=tiny, spec_tokens=4)
    rig.one([5, 6, 7], **LONG)
    stats = rig.stats()
    assert backend.events.count("wait") == stats.steps < 20
    assert backend.events.count("launch") == stats.steps + stats.draft_tokens


def test_lookup_starts_from_a_promise(tiny):
    """Every step before the first draft runs ahead, so otherwise it would never see a known last token."""
    rig = Rig(tiny, PromisingBackend(), spec_method="ngram", spec_tokens=5)
    rig.one([5, 6, 7], logit_bias={9: 100}, max_tokens=60)
    assert rig.stats().accepted_tokens == rig.stats().draft_tokens > 40


@pytest.mark.parametrize("is_alone", [True, False])
def test_a_step_past_a_stop_token_leaves_no_trace(tiny, is_alone):
    plain, rig = Rig(tiny, spec_method="none"), Rig(tiny, PromisingBackend(), spec_method="none")
    stop = {"stop_token_ids": [plain.one([5, 6, 7], **LONG).tokens[12]], **LONG}
    requests = [rig.request([5, 6, 7], **stop), *[rig.request([8], **LONG)] * (not is_alone)]
    assert visible(rig.run(requests)[0][0]) == visible(plain.one([5, 6, 7], **stop))
    assert (rig.engine._ahead, rig.stats().kv_usage) == (None, 0)
