"""A request's bits depend on its own adapter, and on nothing else in the engine."""

import random
from dataclasses import replace

import pytest

from specserve.engine.messages import join_updates
from tests.engine.test_ranks import act_order_attention
from tests.lora.conftest import TOKENS, logprobs, with_lora
from tests.support.adapters import save_adapter
from tests.support.engines import TINY_KV_BYTES, Rig, SecondThoughts, preempt, visible
from tests.support.families import save_family
from tests.support.shrunk import save_shrunk

REPLY = {"max_tokens": 20, "logprobs": 2, "temperature": 0.7, "ignore_eos": True}


def random_asks(names, seed, count=14):
    """Several share a prompt, so that the prefix cache would mix their adapters up if it could."""
    rng = random.Random(seed)
    return [(rng.choice([None, *names]), TOKENS[: rng.choice([5, 40, 70])], number) for number in range(count)]


def replies(rig, asks):
    requests = [with_lora(rig, lora, prompt, seed=seed, **REPLY) for lora, prompt, seed in asks]
    return [visible(reply) for (reply,) in rig.run(requests)]


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_bits_do_not_depend_on_other_adapters_on_slots_or_on_speculation(tiny, adapters, quantization):
    alone = {
        name: Rig(tiny, quantization=quantization, spec_method="none", lora_modules=name and {name: adapters[name]})
        for name in (None, *adapters)
    }
    crowded = Rig(
        tiny,
        quantization=quantization,
        lora_modules=dict(reversed(adapters.items())),
        max_lora_rank=64,
        spec_model=tiny,
        threads=3,
        max_num_batched_tokens=50,
        max_model_len=128,
        kv_cache_memory_bytes=400 * TINY_KV_BYTES * 2,
    ).with_free_tokens()
    for seed in range(2):
        asks = random_asks(adapters, seed)
        assert replies(crowded, asks) == [replies(alone[ask[0]], [ask])[0] for ask in asks]
    stats = crowded.stats()
    assert min(stats.accepted_tokens, stats.cached_prompt_tokens, stats.draft_tokens - stats.accepted_tokens) > 0


def test_the_prefix_cache_is_shared_only_by_the_same_weights(tiny, adapters):
    rig = Rig(tiny, lora_modules={"a": adapters["wide"], "twin": adapters["wide"], "b": adapters["mixed"]})
    cached = [rig.run([with_lora(rig, name, max_tokens=1)])[0][0].num_cached for name in ("a", "b", None, "twin", "b")]
    assert cached == [0, 0, 0, 64, 64]


def test_adapters_stay_with_their_requests_when_the_drafter_is_replaced(tiny, adapters):
    rig, asks = Rig(tiny, lora_modules=adapters), random_asks(adapters, 5, 4)
    expected = replies(rig, asks)
    requests = [with_lora(rig, lora, prompt, seed=seed, **REPLY) for lora, prompt, seed in asks]
    for request in requests:
        rig.engine.add(request)
    updates = [*rig.step(), *rig.step(), *rig.swap_drafter(method="self")]
    while not rig.engine.is_idle:
        updates += rig.step()
    tokens = [
        [token for update in updates if update.request_id == one.id for token in update.tokens] for one in requests
    ]
    assert tokens == [reply[0] for reply in expected]


@pytest.mark.parametrize("family", ["llama", "deepseek", "qwen3.5"])
@pytest.mark.slow
def test_two_ranks_compute_what_one_does(tiny, tmp_path, family):
    savers = {"llama": lambda *_: tiny, "deepseek": save_family, "qwen3.5": save_shrunk}
    model = savers[family](tmp_path / "model", family)
    modules = {"a": save_adapter(model, tmp_path / "adapter", without=("lm_head", "kv_b_proj", "mlp.gate"))}
    one, two = (Rig(model, lora_modules=modules, dtype="float32", tensor_parallel_size=ranks) for ranks in (1, 2))
    assert (logprobs(two, "a") - logprobs(one, "a")).abs().max() < 1e-3
    assert (logprobs(two, "a") - logprobs(two)).abs().max() > 0.05


@pytest.mark.slow
def test_two_ranks_compute_what_one_does_on_act_order_weights(tmp_path):
    model = act_order_attention(tmp_path / "model")
    modules = {"a": save_adapter(tmp_path / "model", tmp_path / "adapter")}
    settings = {"lora_modules": modules, "dtype": "float32", "quantize_activations": False}
    one, two = (Rig(model, tensor_parallel_size=ranks, **settings) for ranks in (1, 2))
    assert (logprobs(two, "a") - logprobs(one, "a")).abs().max() < 1e-3
    assert (logprobs(two, "a") - logprobs(two)).abs().max() > 0.05


def test_a_branch_of_a_draft_tree_has_its_requests_adapter(tiny, adapters):
    drafter = SecondThoughts()
    drafter.script = []
    rig = Rig(tiny, drafters=[drafter], spec_method="none", lora_modules=adapters).with_free_tokens()
    (plain,), moves = replies(rig, [("wide", TOKENS, 1)]), rig.count_moves()
    drafter.script = plain[0]
    assert replies(rig, [("wide", TOKENS, 1), (None, TOKENS, 1)])[0] == plain
    assert moves


@pytest.mark.parametrize("method", ["h2o", "snapkv"])
def test_compression_measures_attention_with_the_requests_adapter(tiny, adapters, method):
    """Measuring writes the keys and values again. With the base model's, the adapter would be half forgotten."""
    settings, ask = {"kv_compression": method, "kv_budget": 32, "dtype": "float32"}, ("wide", TOKENS, 1)
    beside = Rig(tiny, lora_modules=adapters, spec_method="none", **settings)
    (own,), (merged,) = replies(beside, [ask]), replies(Rig(adapters["wide"], **settings), [(None, TOKENS, 1)])
    assert own[0] == merged[0]
    drafting = Rig(tiny, lora_modules=adapters, spec_model=tiny, **settings).with_free_tokens()
    assert replies(drafting, [ask, (None, TOKENS, 1), ("mixed", TOKENS, 1)])[0] == own


@pytest.mark.parametrize(("swap_space", "kv_cache_dtype"), [(0, "auto"), (0.01, "fp8")])
def test_a_preempted_request_comes_back_with_its_adapter(tiny, adapters, swap_space, kv_cache_dtype):
    settings = {"swap_space": swap_space, "kv_cache_dtype": kv_cache_dtype, "enable_prefix_caching": False}
    rig = Rig(tiny, lora_modules=adapters, spec_method="none", **settings)
    asks, scheduler = [(lora, TOKENS, 1) for lora in ("wide", None, "mixed")], rig.engine.scheduler
    expected = replies(rig, asks)
    if swap_space:
        scheduler.kv_cache.swap = replace(scheduler.kv_cache.swap, fixed_cost=0, block_cost=0)
    requests = [with_lora(rig, lora, prompt, seed=seed, **REPLY) for lora, prompt, seed in asks]
    for request in requests:
        rig.engine.add(request)
    updates = [update for _ in range(8) for update in rig.step()]
    for row in scheduler.running.rows.tolist():
        preempt(scheduler, row)
    while not rig.engine.is_idle:
        updates += rig.step()
    assert [visible(reply) for (reply,) in join_updates(requests, updates)] == expected
    assert (rig.stats().swapped_in_tokens > 0) == bool(swap_space)
