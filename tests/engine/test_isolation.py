"""One call, however large or faulty, leaves the others their pace and their bits."""

import threading
from dataclasses import replace

import pytest

from specserve.engine.messages import join_updates
from specserve.scheduler import policy
from specserve.server import backlog
from specserve.server.backlog import Backlog
from tests.support.engines import Oracle, Rig, visible
from tests.support.local_service import local_service
from tests.support.tiny_models import edit_tensors, linked_copy

DAMAGED = 77


@pytest.fixture(scope="module")
def damaged(tiny, tmp_path_factory):
    """Its logits are NaN from the first time that it reads one token."""
    folder = linked_copy(tiny, tmp_path_factory.mktemp("damaged"))
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][DAMAGED].fill_(float("nan")))
    return folder


@pytest.mark.parametrize(
    "params",
    [{}, {"temperature": 1, "top_p": 0.9}, {"top_k": 3, "temperature": 1}, {"max_tokens": 0, "prompt_logprobs": 1}],
)
def test_nan_logits_end_their_own_request_with_an_error_and_no_other(damaged, params):
    rig = Rig(damaged, enable_prefix_caching=False)
    healthy = {"prompt": [5, 6, 7], "max_tokens": 40, "logprobs": 1, "logit_bias": {DAMAGED: -100}}
    expected = visible(rig.one(**healthy))
    (faulty,), (beside,) = rig.run([rig.request([DAMAGED] * 40, **params), rig.request(**healthy)])
    assert (faulty.finish_reason, faulty.error_code, faulty.tokens) == ("error", "nan_logits", [])
    assert visible(beside) == visible(rig.one(**healthy)) == expected  # the last is in blocks that held NaN


def test_a_nan_in_a_draft_counts_only_where_the_reply_goes(damaged):
    oracle = Oracle()
    plain, drafted = Rig(damaged), Rig(damaged, drafters=[oracle]).with_free_tokens()
    oracle.script, oracle.length = [DAMAGED] * 20, 4
    for bias, reason in ((-100, "length"), (100, "error")):
        params = {"logit_bias": {DAMAGED: bias}, "ignore_eos": True}
        assert visible(reply := drafted.one([5, 6], **params)) == visible(plain.one([5, 6], **params))
        assert reply.finish_reason == reason
    assert drafted.stats().draft_tokens > 0


def test_nan_logits_are_a_server_error_in_the_api(damaged):
    with local_service(Rig(damaged)) as service:
        whole = service.http.post("/v1/completions", json={"prompt": [DAMAGED]})
        fields = {"prompt": [5], "logit_bias": {DAMAGED: 100}, "stream": True}
        assert (whole.status_code, whole.json()["error"]["code"]) == (500, "nan_logits")
        assert '"code":"nan_logits"' in service.http.post("/v1/completions", json=fields).text


def test_keys_take_turns_in_the_queue(tiny):
    rig = Rig(tiny, max_num_seqs=1, scheduling_policy="fair")
    requests = [replace(rig.request([5 + place], max_tokens=1), caller=key) for place, key in enumerate("a" * 20 + "b")]
    for request in requests:
        rig.engine.add(request)
    first_served = [update.request_id for _ in range(2) for update in rig.step()]
    assert first_served == [requests[0].id, requests[-1].id]


def test_a_long_prompt_takes_smaller_chunks_beside_a_stream_as_its_context_grows(tiny, monkeypatch):
    monkeypatch.setattr(policy, "_ORDINARY_CONTEXT", 100)
    rig, chunks = Rig(tiny, max_num_batched_tokens=65, scheduling_policy="fair"), []
    rig.engine.add(rig.request([5], max_tokens=400, ignore_eos=True, max_spec_tokens=0))
    rig.step()
    rig.engine.add(rig.request([6] * 400, max_tokens=1))
    while (before := rig.stats().prompt_tokens) < 401:  # so prompt tokens are also counted as they go
        rig.step()
        chunks.append(rig.stats().prompt_tokens - before)
    assert chunks[0] == 64
    assert chunks == sorted(chunks, reverse=True) and chunks[-2] < 32


def steps_without_the_stream(rig, batch):
    rig.engine.add(stream := rig.request([5], max_tokens=500, ignore_eos=True, max_spec_tokens=0))
    for _ in range(policy.LONG_REPLY + 1):
        rig.step()
    rig.engine.add(batch)
    steps = []
    while sum(bool(update.finish_reason) for step in steps for update in step) < batch.params.n:
        steps.append(rig.step())
    return [step for step in steps if stream.id not in {update.request_id for update in step}], steps


def test_a_batch_does_not_push_out_a_long_stream(tiny):
    rig = Rig(tiny, max_num_seqs=4, scheduling_policy="fair")
    assert steps_without_the_stream(rig, rig.request([6], n=12, max_tokens=5, ignore_eos=True))[0] == []


def test_choices_with_long_contexts_take_turns_beside_a_stream_with_the_same_bits(tiny, monkeypatch):
    monkeypatch.setattr(policy, "_ORDINARY_CONTEXT", 100)
    rig = Rig(tiny, max_num_seqs=16, scheduling_policy="fair", spec_method="none")
    batch = rig.request([6] * 310, n=12, max_tokens=9, temperature=1, seed=0, logprobs=1, ignore_eos=True)
    expected = [*map(visible, rig.run([batch])[0])]
    paused, steps = steps_without_the_stream(rig, batch)
    own = [[update for update in step if update.request_id == batch.id] for step in steps]
    assert (paused, max(map(len, own[12:]))) == ([], 4)
    assert [*map(visible, join_updates([batch], [update for step in own for update in step])[0])] == expected


def test_a_large_call_is_added_a_little_at_a_time_and_gives_the_same_replies(tiny):
    rig, updates = Rig(tiny, max_num_seqs=4), []
    requests = [rig.request([5 + place] * 20, n=5, temperature=1, seed=1, max_tokens=3) for place in range(10)]
    expected = [[visible(reply) for reply in replies] for replies in rig.run(requests)]
    pending = Backlog(rig.engine, lambda request_id: None, lambda: None)
    pending.put(requests)
    while not (pending.is_empty and rig.engine.is_idle):
        pending.add_some()
        assert rig.stats().running + rig.stats().waiting <= 8
        pending.count_finished(step := rig.step())
        updates += step
    assert [[visible(reply) for reply in replies] for replies in join_updates(requests, updates)] == expected


def test_calls_take_turns_at_being_added_and_a_cancelled_one_is_dropped(tiny, monkeypatch):
    monkeypatch.setattr(backlog, "_SECONDS_A_STEP", 0)
    rig, added = Rig(tiny), []
    large, small = rig.request([5], n=100), rig.request([6])
    pending = Backlog(rig.engine, added.append, lambda: None)
    for request in (large, small):
        pending.put([request])
    for _ in range(3):
        pending.add_some()
    pending.cancel({large.id})
    assert added == [large.id, small.id, large.id]
    assert pending.is_empty and rig.stats().waiting == 1


def test_a_call_does_not_wait_for_the_grammar_of_another(tiny, monkeypatch):
    rig, may_compile, has_compiled = Rig(tiny), threading.Event(), threading.Event()
    monkeypatch.setattr(rig.engine.compiler, "matcher", lambda grammar: may_compile.wait(20) and None)
    pending = Backlog(rig.engine, lambda request_id: None, has_compiled.set)
    for request in (replace(rig.request([5]), grammar="slow"), rig.request([6])):
        pending.put([request])
    pending.add_some()
    assert (rig.stats().waiting, pending.can_add) == (1, False)
    may_compile.set()
    assert has_compiled.wait(20) and pending.can_add
