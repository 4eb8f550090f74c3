"""Faults that speculation has caused in other servers, on SmolLM2-135M, drafted by itself at 4 bits."""

from importlib import resources

import pytest
import yaml

from tests.support.engines import HI, LOOP, Oracle, Rig, visible
from tests.support.tiny_models import edit_json, linked_copy

ARTICLES = yaml.safe_load((resources.files("specserve.bench") / "prompts.yaml").read_bytes())["load"]
KV_BYTES = 2 * 64 * 2 * 2 * 30 * 3  # a token in the target and the drafter


@pytest.fixture(scope="module")
def plain(smol_135m):
    return Rig(smol_135m, spec_method="none")


@pytest.fixture(scope="module")
def drafted_by(smol_135m):
    def make(drafter, **settings):
        rounded = {"method": "draft_model", "model": str(drafter), "quantization": "rtn"}
        return Rig(smol_135m, speculative_config=rounded, spec_tokens=4, **settings)

    return make


@pytest.fixture(scope="module")
def drafted(drafted_by, smol_135m):
    return drafted_by(smol_135m)


@pytest.fixture(scope="module")
def with_oracle(smol_135m):
    oracle = Oracle()
    rig = Rig(smol_135m, drafters=[oracle], spec_method="none", spec_tokens=8)

    def run(prompt, script, length, wrong_at=(), **params):
        oracle.script, oracle.length, oracle.wrong_at = script, length, wrong_at
        before = rig.stats().draft_tokens
        reply = rig.cold(prompt, **params)
        assert rig.stats().draft_tokens > before
        pool = rig.engine.scheduler.kv_cache.pool
        assert pool.num_available == pool.num_blocks
        return reply

    return run


def test_a_stop_string_early_in_an_accepted_run_ends_text_ids_and_logprobs(plain, with_oracle):
    script, expected = plain.cold(LOOP).tokens, plain.cold(LOOP, stop=["pink"], logprobs=1)
    assert (expected.text, expected.finish_reason, len(expected.tokens)) == (" green blue ", "stop", 3)
    for length in range(1, 9):
        assert visible(with_oracle(LOOP, script, length, stop=["pink"], logprobs=1)) == visible(expected)


def test_nothing_accepted_after_eos_is_sent_or_counted(plain, with_oracle):
    expected = plain.cold(HI, max_tokens=40)
    script = plain.cold(HI, max_tokens=40, ignore_eos=True).tokens
    assert expected.finish_reason == "stop"
    assert len(expected.tokens) < len(script)
    for length in (3, 8):
        assert visible(with_oracle(HI, script, length, max_tokens=40)) == visible(expected)


def test_accepted_corrected_and_bonus_tokens_carry_the_targets_logprobs(plain, with_oracle, drafted):
    params = {"max_tokens": 8, "logprobs": 2}
    expected = plain.cold(HI, **params)
    assert all(score.logprob < 0 for score in expected.scores)
    assert visible(with_oracle(HI, expected.tokens, 2, wrong_at={5}, **params)) == visible(expected)
    assert visible(drafted.cold(HI, **params)) == visible(expected)


def test_a_rejection_at_each_offset_round_a_page_edge_leaks_nothing(plain, with_oracle):
    expected = plain.cold(LOOP, max_tokens=10)  # the 11 tokens of the prompt end five short of the edge
    for place in range(1, 9):
        assert visible(with_oracle(LOOP, expected.tokens, 8, wrong_at={place}, max_tokens=10)) == visible(expected)


def test_a_request_past_the_drafters_window_runs_without_drafts(plain, drafted_by, smol_135m, tmp_path):
    edit_json(linked_copy(smol_135m, tmp_path) / "config.json", max_position_embeddings=64)
    rig, tokens = drafted_by(tmp_path), list(plain.request(ARTICLES[0]).prompt)
    assert visible(rig.one(tokens[:100])) == visible(plain.cold(tokens[:100]))
    assert rig.stats().drafts == 0
    assert visible(rig.one(tokens[:56])) == visible(plain.cold(tokens[:56]))  # crosses the edge while drafting
    assert rig.stats().drafts > 0


def test_a_prefix_hit_keeps_the_text_and_the_acceptance(drafted):
    prompt, runs = list(drafted.request(" ".join(ARTICLES[:2])).prompt[:200]), []
    for run in (drafted.cold, drafted.one):
        before, reply, after = drafted.stats(), run(prompt, max_tokens=32), drafted.stats()
        runs.append(
            (visible(reply), after.draft_tokens - before.draft_tokens, after.accepted_tokens - before.accepted_tokens)
        )
    assert reply.num_cached == 192
    assert runs[0] == runs[1]
    assert runs[0][2] > 8


def test_preempted_requests_finish_with_the_same_reply(plain, drafted_by, smol_135m):
    rig, params = drafted_by(smol_135m, kv_cache_memory_bytes=8 * 16 * KV_BYTES), {"max_tokens": 80, "ignore_eos": True}
    assert rig.engine.info.limits.num_blocks == 8
    replies = rig.run([rig.request(LOOP, **params) for _ in range(4)])
    assert rig.stats().preemptions > 0
    assert rig.stats().accepted_tokens > 0
    assert [visible(reply) for (reply,) in replies] == [visible(plain.cold(LOOP, **params))] * 4


def test_no_drafts_until_the_prefill_ends(plain, drafted_by, smol_135m):
    rig, tokens = drafted_by(smol_135m, max_num_batched_tokens=16), list(plain.request(ARTICLES[2]).prompt)
    for length in (15, 16, 17, 31, 32, 33, 48, 49):
        rig.engine.scheduler.kv_cache.pool.reset_prefix_cache()
        rig.engine.add(rig.request(tokens[:length], max_tokens=5))
        drafts = rig.stats().drafts
        while not (updates := rig.step()):
            pass
        assert rig.stats().drafts == drafts
        while not rig.engine.is_idle:
            updates[0].absorb(*rig.step())
        assert rig.stats().drafts > drafts
        assert visible(updates[0]) == visible(plain.one(tokens[:length], max_tokens=5))


def test_speculation_changes_no_bit_of_50_greedy_replies(plain, drafted):
    prompts = [" ".join(article.split()[start : start + 6]) for start in (0, 30, 60) for article in ARTICLES][:50]
    accepted = drafted.stats().accepted_tokens
    results = [rig.run([rig.request(prompt, logprobs=1) for prompt in prompts]) for rig in (plain, drafted)]
    assert [visible(reply) for (reply,) in results[0]] == [visible(reply) for (reply,) in results[1]]
    assert drafted.stats().accepted_tokens > accepted + 200
