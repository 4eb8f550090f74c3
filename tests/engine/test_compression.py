"""KV compression: what it keeps, what it frees, and that nothing but the request decides either."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from specserve import LLM, ConfigError
from specserve.config.limits import Compression
from specserve.engine.logits import next_token_logits
from specserve.engine.messages import join_updates
from specserve.runner.eviction import choose
from specserve_kernels.reference.backend import ReferenceBackend
from tests.support.engines import TINY_KV_BYTES, Rig, preempt, visible
from tests.support.families import save_family
from tests.support.overlapping import OverlappingBackend
from tests.support.schedules import check_random_schedules
from tests.support.tiny_models import save_tiny_model

METHODS = ("snapkv", "h2o", "recent")
TOKENS = [3 + (7 * place**2 + place) % 280 for place in range(400)]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(tiny, tiny_heads, tmp_path, method):
    settings, first = {"kv_compression": method, "kv_budget": 35}, 100 * METHODS.index(method)
    two_layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    name = ("gemma3", "deepseek", "mixtral")[METHODS.index(method)]
    folders = [tiny, str(save_family(tmp_path, name, **two_layers if name == "gemma3" else {}))]
    plain = {folder: Rig(folder, spec_method="none", threads=1, **settings) for folder in folders}
    seen = check_random_schedules(plain, [tiny, *tiny_heads], range(first, first + 12), **settings)
    assert min(seen[event] for event in ("accepted", "rejected", "cached", "moved", "preempted")) > 0, seen


def keep_as_transformers_attends(folder, method, context, budget):
    """The logits after `context + 1` tokens, from a cache that is cut by transformers' own attention weights."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    compression, first = Compression(method, budget), model(torch.tensor([TOKENS[:context]]), output_attentions=True)
    for layer, weights in zip(first.past_key_values.layers, first.attentions, strict=True):
        watched = weights[0] if method == "h2o" else weights[0, :, -compression.recent :]
        kept = choose((watched.reshape(2, -1, context).sum(dim=1).double() * 2**30).long(), compression)
        index = kept[None, :, :, None].expand(1, -1, -1, layer.keys.shape[3])
        layer.keys, layer.values = layer.keys.gather(2, index), layer.values.gather(2, index)
    following = torch.tensor([TOKENS[context : context + 1]])
    return model(following, position_ids=torch.tensor([[context]]), cache=first.past_key_values).logits[0, 0]


@pytest.mark.parametrize("backend", [None, ReferenceBackend()], ids=["cpu", "reference"])
@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_the_logits_are_those_of_transformers_on_the_kept_tokens(tmp_path, method, backend):
    folder = save_tiny_model(tmp_path, dtype=torch.float32)
    rig = Rig(folder, backend, kv_compression=method, kv_budget=64, max_num_batched_tokens=50)
    actual = torch.cat([rows.clone() for rows in next_token_logits(rig.engine, TOKENS[:201], first=199)])[1]
    torch.testing.assert_close(actual, keep_as_transformers_attends(folder, method, 200, 64), atol=1e-3, rtol=0)


def test_the_choice_keeps_the_first_the_latest_and_the_most_attended():
    totals = torch.zeros(1, 100, dtype=torch.int64)
    totals[0, 20:26], totals[0, 50:56], totals[0, 70] = 5, 5, 9
    kept = {method: choose(totals, Compression(method, 32))[0].tolist() for method in METHODS}
    assert kept["recent"] == [*range(4), *range(72, 100)]
    assert kept["h2o"] == [*range(4), *range(20, 26), *range(50, 55), 70, *range(84, 100)]
    assert kept["snapkv"] == [*range(4), *range(67, 87), *range(92, 100)]


@pytest.mark.parametrize("method", METHODS)
def test_evicted_tokens_make_room_for_three_times_the_requests(tiny, method):
    def most_decoding(**settings):
        rig, most = Rig(tiny, kv_cache_memory_bytes=3500 * TINY_KV_BYTES, spec_method="none", **settings), 0
        for number in range(32):
            rig.engine.add(rig.request([number, *TOKENS[1:]], max_tokens=100, ignore_eos=True))
        while not rig.engine.is_idle:
            rig.step()
            most = max(most, rig.engine.scheduler.running.is_decoding(rig.engine.scheduler.running.rows).sum())
        return most

    assert most_decoding(kv_compression=method, kv_budget=100) >= 3 * most_decoding()


def test_only_whole_blocks_are_cached_and_a_short_request_loses_nothing(tiny):
    plain, rig = Rig(tiny), Rig(tiny, kv_compression="snapkv", kv_budget=64)
    reply = {"max_tokens": 40, "logprobs": 1, "ignore_eos": True}
    assert visible(rig.one(TOKENS[:33], **reply)) == visible(plain.one(TOKENS[:33], **reply))
    first = rig.one(TOKENS[:160], **reply)
    assert first.scores != plain.one(TOKENS[:160], **reply).scores
    assert rig.one(TOKENS[:160] + first.tokens, max_tokens=1).num_cached == 160


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.slow
def test_swap_and_sliding_windows_work_with_it(tiny_heads, tmp_path, method, overlaps):
    settings, first = {"kv_compression": method, "kv_budget": 35}, 50 * METHODS.index(method) + 500 * overlaps + 10
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 11}
    folder = str(save_family(tmp_path, "gemma3", **layers))
    plain = Rig(folder, spec_method="none", **settings)
    assert plain.engine.info.limits.num_groups == 2
    backend = OverlappingBackend if overlaps else lambda: None
    seen = check_random_schedules({folder: plain}, tiny_heads, range(first, first + 8), backend, tight=True, **settings)
    assert min(seen[event] for event in ("accepted", "preempted", "swapped")) > 0, seen


def test_sliding_layers_free_their_blocks_beside_it_and_a_swapped_request_stays_compressed(tmp_path):
    folder, reply = save_family(tmp_path, "gemma3"), {"max_tokens": 200, "logprobs": 1, "ignore_eos": True}
    rig = Rig(folder, kv_compression="snapkv", kv_budget=64, swap_space=0.01, spec_method="none")
    scheduler, expected = rig.engine.scheduler, rig.one(TOKENS[:200], **reply)
    scheduler.kv_cache.swap = replace(scheduler.kv_cache.swap, fixed_cost=0, block_cost=0)
    rig.engine.add(request := rig.request(TOKENS[:200], **reply))
    updates = [update for _ in range(100) for update in rig.step()]
    assert max(len(group.held(0)) for group in scheduler.kv_cache.groups) <= 5
    preempt(scheduler, 0)
    before = rig.stats().computed_tokens
    while not rig.engine.is_idle:
        updates += rig.step()
    assert visible(join_updates([request], updates)[0][0]) == visible(expected)
    assert rig.stats().computed_tokens - before == 100


def test_a_drafter_keeps_guessing_right_after_evictions(tiny):
    settings = {"kv_compression": "recent", "kv_budget": 64, "speculative_config": {"quantization": "none"}}
    rig = Rig(tiny, spec_method="draft_model", spec_model=tiny, spec_tokens=3, **settings)
    rig.one(TOKENS[:30], max_tokens=200, ignore_eos=True)
    assert rig.stats().accepted_tokens > 0.75 * rig.stats().draft_tokens > 100


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kv_budget": 64}, "needs a kv_compression"),
        ({"kv_compression": "H2O"}, "needs a kv_budget"),
        ({"kv_compression": "h2o", "kv_budget": 8}, "kv_budget must be"),
    ],
)
def test_half_a_setting_is_refused(tiny, settings, words):
    with pytest.raises(ConfigError, match=words):
        LLM(tiny, **settings)
