"""A running engine takes another drafter."""

import gc
import os
import shutil
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import torch

from specserve import LLM, CheckpointError, ConfigError, SamplingParams
from specserve.config.engine import EngineConfig
from specserve.config.speculation import DrafterSource
from specserve.engine.messages import join_updates
from specserve.process import host
from specserve.startup import drafter_swap
from specserve.startup.start import start_engine_with_swapper
from tests.support.assistants import save_assistant
from tests.support.engines import Rig, visible
from tests.support.families import save_family
from tests.support.heads import save_dflash
from tests.support.mtp import save_with_mtp
from tests.support.overlapping import OverlappingBackend
from tests.support.schedules import OWN_MTP, Workload, check_random_schedules
from tests.support.tiny_models import edit_json, edit_tensors, save_tiny_model, sentencepiece_tokenizer

SHARED = [3 + 7 * place % 280 for place in range(48)]
REPLY = {"max_tokens": 30, "ignore_eos": True, "logprobs": 1, "temperature": 0.7, "seed": 1}
SHORT = Workload(requests=6)


@pytest.fixture(scope="module")
def swaps(tiny, tiny_heads, narrow_head):
    return [(folder, "auto") for folder in (*tiny_heads, narrow_head, tiny)] + [(None, "self"), (None, "none")]


class CompilingBackend(OverlappingBackend):
    """As a GPU does, it runs whatever it records."""

    def capture(self, step, rows=None):
        step()
        return super().capture(step, rows)


def check_swaps(model, drafters, swaps, seeds, make_backend=lambda: None, **settings):
    plain = {str(model): Rig(model, spec_method="none", **settings)}
    return check_random_schedules(plain, drafters, seeds, make_backend, True, SHORT, swaps, **settings)


@pytest.mark.slow
def test_swaps_at_random_steps_change_no_bit(tiny, tiny_heads, swaps):
    seen = check_swaps(tiny, tiny_heads, swaps, [2, 6, 11])
    assert min(seen[event] for event in ("swaps_while_swapped_out", "eagle3", "dflash", "draft_model", "self")) > 0


def test_nor_with_overlap_sliding_windows_and_compression(tmp_path, tiny_heads, swaps):
    kinds = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 11}
    model = save_family(tmp_path / "model", "gemma3", num_hidden_layers=2, **kinds)
    shape = {"head_dim": 32, "global_head_dim": 32, "num_global_key_value_heads": 2}
    assistant = save_assistant(tmp_path / "assistant", "gemma4-moe", layer_types=kinds["layer_types"], **shape)
    swaps = [*swaps, (assistant, "auto")]
    seen = check_swaps(model, tiny_heads, swaps, [0, 6, 7], CompilingBackend, kv_compression="h2o", kv_budget=32)
    assert min(seen[event] for event in ("swaps_while_swapped_out", "eagle3", "mtp")) > 0


def test_nor_with_recurrent_state_and_an_mtp_layer(tmp_path, tiny_heads):
    model = save_with_mtp(tmp_path, "qwen3.5", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    swaps = [(None, "mtp"), (tiny_heads[0], "auto"), (None, "none")]
    seen = check_swaps(model, [OWN_MTP], swaps, [3, 12, 14], CompilingBackend)
    assert min(seen[event] for event in ("swaps_while_swapped_out", "eagle3", "mtp", "cached")) > 0


def run_with(rig, acts):
    """One reply, during which each of `acts` happens a few steps after the last."""
    rig.engine.reset_prefix_cache()  # or lookup would know the reply
    rig.engine.add(request := rig.request(SHARED, **REPLY))
    updates = []
    for act in acts:
        updates += [*rig.step(), *rig.step()]
        updates += act() or []
    assert not rig.engine.is_idle
    while not rig.engine.is_idle:
        updates += rig.step()
    return visible(join_updates([request], updates)[0][0])


def fail_once(monkeypatch):
    def fail(runner):
        monkeypatch.undo()
        raise MemoryError

    monkeypatch.setattr(drafter_swap, "warm_up", fail)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_old_drafter_comes_back_if_the_new_one_fails_in_the_pause(tmp_path, tiny_heads, monkeypatch, ranks):
    def fail():
        fail_once(monkeypatch)
        with pytest.raises(ConfigError, match=r"cannot run the dflash head .*MemoryError"):
            rig.swap_drafter(tiny_heads[1])
        assert rig.swapper.info.kind == "eagle3"

    model = save_with_mtp(tmp_path, "qwen3.5", num_hidden_layers=2, layer_types=["full_attention"] * 2)
    rig = Rig(model, spec_method="ngram", spec_tokens=2, tensor_parallel_size=ranks)
    expected = visible(rig.one(SHARED, **REPLY))
    acts = [lambda: rig.swap_drafter(None, "mtp"), lambda: rig.swap_drafter(tiny_heads[0]), fail]
    assert run_with(rig, acts) == expected
    assert min(rig.stats().drafted["mtp", 0], rig.stats().drafted["eagle3", 0] - 4) > 0


def guesses(rig, prompt):
    """The logits of each of the drafter's passes for one reply, and how much of the prompt was cached."""
    drafter, seen = rig.engine.speculator.model, []
    grow = drafter.grow
    drafter.grow = lambda: (seen.append(drafter.runner._heads[0][1].live.clone()), grow())
    num_cached = rig.one(prompt, **REPLY).num_cached
    drafter.grow = grow
    return torch.cat(seen), num_cached


@pytest.mark.parametrize("before", ["nothing", "another head"])
@pytest.mark.parametrize("kind", ["head", "draft model"])
def test_new_requests_get_the_guesses_of_an_engine_that_started_with_it(tiny, tiny_heads, narrow_head, before, kind):
    """Though the shared prompt is cached from before the swap, and an older request publishes more of it after."""
    new = tiny_heads[0] if kind == "head" else tiny
    settings = {"spec_tokens": 2, "block_size": 8, "max_num_batched_tokens": 20, "enable_prefix_caching": True}
    settings["speculative_config"] = {"suffix_decoding_corpus_tokens": 0}
    fresh = Rig(tiny, spec_model=new, **settings)
    rig = Rig(tiny, spec_model=None if before == "nothing" else narrow_head, **settings)
    rig.engine.add(rig.request([*SHARED, 9], **REPLY))
    rig.step()
    rig.swap_drafter(new)
    rig.run([])
    hits = []
    for last in (5, 6):
        logits, num_cached = guesses(rig, [*SHARED, last])
        assert torch.equal(logits, guesses(fresh, [*SHARED, last])[0])
        hits.append(num_cached)
    assert hits == [0 if kind == "head" else 48, 48]


def test_a_request_that_was_waiting_counts_as_new(tiny, tiny_heads):
    rig = Rig(tiny, block_size=8)
    rig.one([*SHARED, 5], max_tokens=1)
    rig.engine.add(request := rig.request([*SHARED, 6], max_tokens=1))
    rig.swap_drafter(tiny_heads[0])
    assert (rig.step()[0].request_id, rig.stats().cached_prompt_tokens) == (request.id, 0)
    assert rig.one([*SHARED, 7], max_tokens=1).num_cached == 48


def test_a_block_head_gets_room_for_its_whole_block(tiny, tmp_path):
    head, settings = save_dflash(tmp_path, 2, taps=[1], block_size=16), {"spec_tokens": 1}
    rig = Rig(tiny, **settings)
    rig.swap_drafter(head)
    assert rig.engine.scheduler.limits == Rig(tiny, spec_model=head, **settings).engine.scheduler.limits


@pytest.mark.parametrize("settings", [{}, {"kv_cache_dtype": "fp8"}], ids=["bf16", "fp8"])
def test_steps_go_on_while_another_thread_reads_the_weights(tiny, settings):
    rig, loaded = Rig(tiny, threads=2, spec_tokens=2, **settings), []
    expected = visible(rig.one(SHARED, **REPLY))
    thread = threading.Thread(target=lambda: loaded.extend(rig.swapper.load(DrafterSource(tiny)) for _ in range(3)))
    thread.start()
    while thread.is_alive():
        assert visible(rig.cold(SHARED, **REPLY)) == expected
    rig.swapper.swap(loaded[-1])
    assert visible(rig.cold(SHARED, **REPLY)) == expected
    assert rig.stats().accepted["draft_model", 0] > 5


def test_the_old_drafter_is_freed_without_the_collector(tiny, swaps):
    """The engine process has frozen its first drafter, so the collector would never find that one."""

    def held():
        model, target = rig.engine.speculator.model, rig.engine.runner.model_runner
        objects = [target, target.hidden_states]
        if model:
            objects += [model.runner.model.decoder, model.runner.pool is not target.pool and model.runner.pool]
        return [weakref.ref(one) for one in objects if one]

    rig, mapped = Rig(tiny, spec_model=tiny, swap_space=0.01), []
    for _ in range(2):
        gc.disable()
        try:
            for swap in swaps:
                old = held()
                rig.swap_drafter(*swap)
                rig.one(SHARED, max_tokens=4)
                assert not any(one() for one in old)
        finally:
            gc.enable()
        gc.collect()
        mapped.append(psutil.Process().memory_info().vms)
    assert mapped[1] - mapped[0] < 100 << 20, "each drafter maps at least 256 MiB"


def _truncate(folder):
    os.truncate(folder / "model.safetensors", 500)


def _other_tokenizer(folder):
    shutil.rmtree(folder)
    save_tiny_model(folder, tokenizer=sentencepiece_tokenizer())


FAULTS = {
    "head for a model of width 128": lambda folder: edit_json(folder / "config.json", target_hidden_size=128),
    "tokenizers differ": _other_tokenizer,
    "is not a folder": shutil.rmtree,
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "has no model.safetensors": lambda folder: (folder / "model.safetensors").unlink(),
    "cannot read the weights": _truncate,
    "lacks the tensor fc.weight": lambda folder: edit_tensors(folder, lambda tensors: tensors.pop("fc.weight")),
}


@pytest.fixture(scope="module")
def with_a_head(tiny, tiny_heads):
    return Rig(tiny, spec_model=tiny_heads[1], spec_method="dflash", spec_tokens=2)


def check_refusal(rig, reason, *source):
    def refuse():
        with pytest.raises((CheckpointError, ConfigError), match=reason):
            rig.swap_drafter(*source)
        drafted.append(rig.stats().drafted["dflash", 0])

    drafted, expected = [], visible(rig.one(SHARED, **REPLY))
    assert run_with(rig, [refuse]) == expected
    assert rig.stats().drafted["dflash", 0] > drafted[0]


@pytest.mark.parametrize("reason", FAULTS)
def test_a_drafter_that_does_not_load_or_fit_is_refused(with_a_head, tiny_heads, tmp_path, reason):
    FAULTS[reason](folder := Path(shutil.copytree(tiny_heads[0], tmp_path / "head")))
    check_refusal(with_a_head, reason, folder)


def test_so_is_a_wrong_method(with_a_head, tiny_heads):
    check_refusal(with_a_head, "has no MTP layer", None, "mtp")
    check_refusal(with_a_head, "is a head of the kind eagle3", tiny_heads[0], "dflash")
    check_refusal(with_a_head, "takes no folder", tiny_heads[0], "self")
    check_refusal(with_a_head, "name the drafter's folder", None)
    check_refusal(with_a_head, "must be one line", "a\nb")


def test_so_is_one_that_the_memory_has_no_room_for(tiny, tiny_heads, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 30)
    rig = Rig(tiny, spec_model=tiny_heads[1], spec_tokens=2, kv_cache_memory_bytes=1000 << 20)
    rig.swap_drafter(tiny_heads[1])  # in the room that the old one leaves
    wide = save_tiny_model(Path(tiny_heads[0]).with_name("wide"), num_key_value_heads=4, num_hidden_layers=4)
    check_refusal(rig, "needs .* of memory with its cache, but .* are left", wide)
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 10)  # another program has taken it since
    check_refusal(rig, "but 0.00 MiB are left", tiny_heads[0])


@pytest.mark.parametrize("settings", [{"spec_method": "none"}, {"spec_tokens": 0}])
def test_an_engine_without_speculation_refuses_all(tiny, tiny_heads, settings):
    with pytest.raises(ConfigError, match="speculation is off"):
        Rig(tiny, **settings).swap_drafter(tiny_heads[0])


def test_a_restart_does_not_need_the_drafter_that_was_replaced(tiny, tiny_heads, tmp_path):
    broken = Path(shutil.copytree(tiny_heads[0], tmp_path / "head"))
    FAULTS["lacks the tensor fc.weight"](broken)
    for folder in (broken, tmp_path / "gone"):
        assert (
            start_engine_with_swapper(EngineConfig(tiny, spec_model=str(folder)), will_swap=True)[1].info.kind is None
        )


def test_python_has_it_too(tiny, tiny_heads):
    def ask():
        return llm.generate([SHARED], SamplingParams(**REPLY), use_tqdm=False)[0].outputs[0]

    llm = LLM(tiny, spec_tokens=2)
    expected = ask()
    llm.load_drafter(Path(tiny_heads[0]))
    llm.reset_prefix_cache()
    assert ask() == expected
    assert llm._engine.stats().drafted["eagle3", 0]
    llm.load_drafter(method="none")
    assert llm._engine.speculator.model is None
