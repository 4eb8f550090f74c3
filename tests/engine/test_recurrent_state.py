"""Hybrid models: their recurrent state under random schedules, in the prefix cache, and in the memory plan."""

import json
import random
from pathlib import Path

import pytest

from specserve.bench import hybrid_table
from specserve.config.engine import EngineConfig
from specserve.config.limits import fit_limits
from specserve.errors import ConfigError
from specserve.models.families import parse_model_config, read_model_config
from specserve_kernels.chunks import CHUNK, PROMPT_LAG
from specserve_kernels.reference.backend import ReferenceBackend
from tests.support.engines import Oracle, Rig, SecondThoughts, state_slots, visible
from tests.support.overlapping import OverlappingBackend
from tests.support.schedules import check_random_schedules
from tests.support.shrunk import save_shrunk, shrunk_config

MIB = 1 << 20
EACH_BACKEND = pytest.mark.parametrize("make_backend", [lambda: None, OverlappingBackend], ids=["waits", "overlaps"])


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return str(save_shrunk(tmp_path_factory.mktemp("hybrid"), "qwen3.5"))


@pytest.fixture(scope="module")
def plain(hybrid):
    return Rig(hybrid, spec_method="none", threads=1)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(10, 290), k=count)


def recomputed(rig, plain, prompts, **params):
    """Runs the prompts together, checks their replies, and returns how many of their tokens were not cached."""
    before, params = rig.stats(), {"max_tokens": 3, "ignore_eos": True, "logprobs": 1, "seed": 1} | params
    requests = [rig.request(prompt, **params) for prompt in prompts]
    for request, replies in zip(requests, rig.run(requests), strict=True):
        plain.engine.reset_prefix_cache()
        assert [*map(visible, replies)] == [*map(visible, plain.run([request])[0])]
    return sum(map(len, prompts)) - (rig.stats().cached_prompt_tokens - before.cached_prompt_tokens)


@pytest.mark.slow
@EACH_BACKEND
@pytest.mark.parametrize("tight", [False, True], ids=["any pool", "tight pool"])
def test_replies_are_bit_identical_under_random_schedules(hybrid, plain, tiny, make_backend, tight):
    first = 100 * tight + 50 * (make_backend is OverlappingBackend)
    seen = check_random_schedules({hybrid: plain}, [tiny], range(first, first + 8), make_backend, tight)
    events = ["accepted", "rejected", "moved", "cached", *["preempted", "swapped"] * tight]
    assert min(seen[event] for event in events) > 0, seen


@EACH_BACKEND
@pytest.mark.parametrize("block_size", [8, 16, 32])
def test_a_second_turn_recomputes_its_new_tokens_and_at_most_one_chunk(hybrid, plain, make_backend, block_size):
    oracle, rng = Oracle(), random.Random(block_size)
    rig = Rig(hybrid, make_backend(), [oracle], block_size=block_size).with_free_tokens()
    for seed in range(12):
        prompt = tokens(rng.randint(20, 70), seed)
        oracle.script, oracle.length = plain.cold(prompt, max_tokens=60, ignore_eos=True).tokens, rng.choice([0, 5, 20])
        reply = rig.one(prompt, max_tokens=rng.randint(1, 60), ignore_eos=True).tokens
        oracle.script = []
        assert recomputed(rig, plain, [prompt + reply + tokens(9, 99)]) <= 9 + CHUNK


@EACH_BACKEND
def test_a_reply_that_stops_amid_accepted_drafts_leaves_no_wrong_snapshot(hybrid, plain, make_backend):
    oracle = Oracle()
    rig, prompt = Rig(hybrid, make_backend(), [oracle]).with_free_tokens(), tokens(30)
    whole = plain.cold(prompt, max_tokens=90, ignore_eos=True, temperature=1, seed=3).tokens
    for stop in whole[5:60:3]:
        rig.engine.reset_prefix_cache()
        oracle.script, oracle.length = whole, 30
        # A request's drafts avoid only its first few end tokens.
        reply = rig.one(prompt, max_tokens=90, temperature=1, seed=3, ignore_eos=True, stop_token_ids=[*range(6), stop])
        oracle.script = []
        assert recomputed(rig, plain, [prompt + reply.tokens + tokens(9, 99)]) <= len(reply.tokens) + 9 + CHUNK
    assert rig.stats().accepted_tokens > 300


def test_a_turn_whose_template_drops_the_reasoning_goes_on_from_the_first_prompt(hybrid, plain):
    """It also lacks the last tokens of that prompt, which opened the reasoning. The prefill is not split for this."""
    rig = Rig(hybrid, spec_method="none")
    for length in range(40, 40 + CHUNK):
        prompt, steps = tokens(length, length), rig.stats().steps
        rig.one(prompt, max_tokens=40, ignore_eos=True)
        assert rig.stats().steps - steps == 40
        assert recomputed(rig, plain, [prompt[:-PROMPT_LAG] + tokens(9, 99)]) < 9 + CHUNK


def test_a_shared_system_prompt_is_cached_once_it_was_seen_to_be_shared(hybrid, plain):
    rig, system = Rig(hybrid, spec_method="none"), tokens(96)
    assert [recomputed(rig, plain, [system + tokens(50, seed)]) for seed in range(1, 5)] == [146, 146, 50, 50]


@EACH_BACKEND
@pytest.mark.parametrize("step_tokens", [40, 256])
def test_requests_that_arrive_together_compute_their_shared_prefix_once(hybrid, plain, make_backend, step_tokens):
    rig, system = Rig(hybrid, make_backend(), max_num_batched_tokens=step_tokens), tokens(96)
    assert recomputed(rig, plain, [system + tokens(50, seed) for seed in range(1, 5)]) == 96 + 4 * 50


def test_a_request_that_arrives_during_a_long_prefill_shares_it(hybrid):
    rig, system = Rig(hybrid, max_num_batched_tokens=32), tokens(160)
    rig.engine.add(rig.request(system + tokens(50, 1), max_tokens=1))
    rig.step()
    rig.engine.add(rig.request(system + tokens(50, 2), max_tokens=1))
    while not rig.engine.is_idle:
        rig.step()
    assert rig.stats().cached_prompt_tokens == 160


def test_choices_share_their_prompt_without_the_prefix_cache(hybrid, plain):
    rig = Rig(hybrid, spec_method="none", enable_prefix_caching=False)
    recomputed(rig, plain, [tokens(100)], n=4, max_tokens=1, temperature=1)
    assert rig.stats().known_tokens == 100 + 3 * 4


def test_the_only_slot_serves_as_its_own_snapshot(hybrid, plain):
    with state_slots(2):
        rig = Rig(hybrid, spec_method="none")
    assert rig.engine.info.limits.max_num_seqs == 1
    reply = rig.one(tokens(50), max_tokens=20, ignore_eos=True).tokens
    assert recomputed(rig, plain, [tokens(50) + reply + [7]]) == 71 - 64


def test_the_reference_backend_agrees_on_trees_and_after_a_hit(hybrid):
    drafter, params = SecondThoughts(), {"max_tokens": 24, "ignore_eos": True}
    drafter.script = Rig(hybrid, dtype="float32").one(tokens(37), **params).tokens
    rig = Rig(hybrid, ReferenceBackend(), [drafter], dtype="float32").with_free_tokens()
    moved = rig.count_moves()
    assert [rig.one(tokens(37), **params).tokens for _ in range(2)] == [drafter.script] * 2
    assert moved
    assert rig.stats().cached_prompt_tokens == 32


@pytest.mark.parametrize(
    ("settings", "spare", "expected"),
    [
        ({}, 100_000, (40 - 1, 30, 4096)),  # the default size for each of the two
        ({}, 2500, (10 - 1, 7, 1000)),  # half of what there is
        ({"max_num_seqs": 12}, 2500, (12, 12, 700)),
        ({"max_num_seqs": 256}, 2500, (15 - 1, 14, 500)),
        ({"max_model_len": 1600}, 2500, (4 - 1, 3, 1600)),
        ({"kv_cache_memory_bytes": "216M"}, 2500, (1, 1, 16)),
    ],
)
def test_states_and_kv_share_the_caches_memory(settings, spare, expected):
    limits = fit_limits(EngineConfig("m", **settings), 4096, MIB, spare * MIB, state_bytes=100 * MIB)
    assert (limits.num_states, limits.max_num_seqs) == expected[:2]
    assert limits.num_blocks == expected[2] // 16


def test_what_cannot_work_with_recurrent_layers_is_refused_by_name(hybrid):
    for settings, words in [
        ({"kv_compression": "snapkv", "kv_budget": 64}, "kv_compression does not work with the recurrent layers"),
        ({"spec_model": hybrid}, "cannot be a draft model"),
        ({"spec_method": "self"}, "cannot be a draft model"),
        ({"kv_cache_memory_bytes": 100_000}, "with the recurrent layers' state needs"),
    ]:
        with pytest.raises(ConfigError, match=words):
            Rig(hybrid, **settings)


def test_the_benchmarks_llama_has_the_hybrid_models_weights():
    shape = Path("configs/shapes/qwen3.5-2b")
    config = read_model_config(shape)
    llama = parse_model_config(hybrid_table.llama_of_equal_size(config), shape)
    assert llama.active_parameters == pytest.approx(config.active_parameters, rel=0.005)


@pytest.mark.slow
def test_the_benchmark_prints_every_figure(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(shrunk_config("qwen3.5")["text_config"]))
    hybrid_table.main([str(tmp_path), "--prompt-tokens", "40"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines[2:]] == [
        "Weights,",
        "Prefill",
        "Decoding",
        "A",
        "A",
        "Prefill",
        "Prefill",
    ]
