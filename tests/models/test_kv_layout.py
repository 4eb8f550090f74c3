"""The KV cache of Gemma 4, whose layers differ in width and may borrow each other's caches."""

import random
from itertools import pairwise

import pytest
import torch

from specserve.config.limits import Windows
from specserve.models.families import parse_model_config
from specserve.runner.kv_layout import lay_out, owner_of, paged_windows
from specserve_kernels.ops import CacheSpec
from tests.support.engines import Rig, visible
from tests.support.shrunk import save_shrunk, shrunk_config
from tests.support.tiny_models import edit_tensors

PROMPT = [3 + 7 * place % 280 for place in range(480)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return save_shrunk(tmp_path_factory.mktemp("small"), "gemma4-small")


@pytest.mark.parametrize("seed", range(20))
def test_the_layers_of_a_group_lie_apart_and_within_their_slabs(seed):
    rng = random.Random(seed)
    full, sliding = CacheSpec(rng.choice([2, 4]), 8, torch.float32), CacheSpec(rng.randint(1, 6), 8, torch.float32, 9)
    specs = [full] * rng.randint(3, 5) + [sliding] * rng.randint(5, 12)
    rng.shuffle(specs)
    slabs, places = lay_out(specs, is_paged=True)
    assert sum(slabs) == full.width * specs.count(full)
    assert all((place.group == 0) == (spec == full) for spec, place in zip(specs, places, strict=True))
    laid = sorted(zip(places, (spec.width for spec in specs), strict=True))
    assert all(place.first + width <= slabs[place.slab] for place, width in laid)
    for (place, width), (following, _) in pairwise(laid):
        assert place[:2] != following[:2] or place.first + width <= following.first


def test_the_sliding_layers_of_the_31b_model_form_groups_that_fill_a_block(tmp_path):
    sizes = {"num_attention_heads": 32, "head_dim": 256, "num_key_value_heads": 16, "num_hidden_layers": 60}
    sizes |= {"global_head_dim": 512, "num_global_key_value_heads": 4, "sliding_window": 1024}
    stated = shrunk_config("gemma4-moe", **sizes, layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 10)
    config = parse_model_config(stated, tmp_path)
    assert (paged_windows(config), paged_windows(config, ranks=8)) == (Windows(1024, 10), Windows(1024, 5))


def test_a_borrowed_cache_takes_no_memory_and_sliding_blocks_are_freed(small):
    rig = Rig(small, max_num_batched_tokens=16, kv_cache_memory_bytes=40 * 16 * 256, spec_method="none")
    pool, blocks = rig.engine.runner.model_runner.pool, rig.engine.scheduler.kv_cache.pool
    assert [owner_of([cache.spec for cache in pool.caches], layer) for layer in range(5)] == [0, 1, 2, 1, 2]
    assert (pool.block_bytes, rig.engine.info.limits.max_model_len) == (16 * 256, 512)
    rig.engine.add(rig.request(PROMPT, max_tokens=9))
    while not rig.step():
        pass
    assert blocks.num_blocks - blocks.num_available == 30 + 1


def test_keys_and_values_that_the_files_keep_for_a_borrowing_layer_are_skipped(small, tmp_path):
    def add_unused(tensors):
        for part in ("k_proj", "v_proj", "k_norm"):
            name = f"model.language_model.layers.{{}}.self_attn.{part}.weight"
            tensors[name.format(4)] = tensors[name.format(2)] + 1

    edit_tensors(save_shrunk(tmp_path, "gemma4-small"), add_unused)
    first, second = (visible(Rig(folder).one(PROMPT[:20], max_tokens=4, logprobs=1)) for folder in (small, tmp_path))
    assert first == second


@pytest.mark.parametrize(("name", "window"), [("gemma4-small", 9), ("gemma4-moe", 60)])
def test_compression_does_not_depend_on_chunks_or_drafts(tmp_path, name, window):
    """A window above the budget makes all layers one group, with different numbers of KV heads."""
    folder, compression = save_shrunk(tmp_path, name, sliding_window=window), {"kv_compression": "h2o", "kv_budget": 40}
    plain, drafted, whole = (
        visible(Rig(folder, **settings).one(PROMPT[:90], max_tokens=30, logprobs=1, ignore_eos=True))
        for settings in (
            compression | {"spec_method": "none"},
            compression | {"spec_model": str(folder), "spec_tokens": 3, "max_num_batched_tokens": 17},
            {"spec_method": "none"},
        )
    )
    assert plain == drafted != whole
