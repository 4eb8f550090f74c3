"""The whole engine on the GPU's kernels."""

import os
import random
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from specserve import quantize
from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.support.engines import Rig, SecondThoughts, WrongFirstAtEveryDepth, visible
from tests.support.families import save_family
from tests.support.schedules import USUAL, Workload, check_random_schedules
from tests.support.shrunk import CONFIGS, save_shrunk
from tests.support.tiny_models import save_tiny_model

SMALL = {"max_num_batched_tokens": 32, "max_model_len": 256, "kv_cache_memory_bytes": 1 << 20}
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 3}
ALL_CONFIGS = ON_GPU or os.environ.get("SPECSERVE_ALL_COMBINATIONS")
pytestmark = pytest.mark.usefixtures("untimed_start")


def gap_from_transformers(rig, folder, length):
    tokens = random.Random(0).choices(range(290), k=length)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(torch.tensor([tokens])).logits[0]
    expected = logits.log_softmax(dim=1)[range(length - 1), tokens[1:]]
    _, *scores = rig.one(tokens, max_tokens=0, prompt_logprobs=0).prompt_scores
    return (torch.tensor([score.logprob for score in scores]) - expected).abs().mean()


@pytest.mark.parametrize(
    ("family", "shape", "settings", "limit"),
    [
        ("llama", {}, {}, 0.05),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, {"dtype": "float32"}, 1e-4),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": True, "max_window_layers": 1}, {"dtype": "half"}, 0.01),
    ],
)
def test_logprobs_agree_with_transformers(tmp_path, family, shape, settings, limit):
    rig = Rig(save_tiny_model(tmp_path, family, **shape), gpu_backend(), **SMALL, **settings)
    assert gap_from_transformers(rig, tmp_path, 200 if ON_GPU else 35) < limit


@pytest.mark.parametrize(("name", "shape"), [("deepseek", {}), ("gemma3", {"sliding_window": 5})])
def test_other_families_agree_with_transformers(tmp_path, name, shape):
    rig = Rig(
        save_family(tmp_path, name, **shape), gpu_backend(), block_size=8, **SMALL | {"max_num_batched_tokens": 16}
    )
    assert gap_from_transformers(rig, tmp_path, 200 if ON_GPU else 20) < 0.05


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v3", "gemma4-moe", "gemma4-small", "gpt-oss"])
@pytest.mark.slow
def test_shrunk_configs_agree_with_transformers(tmp_path, name):
    rig = Rig(
        save_shrunk(tmp_path, name),
        gpu_backend(),
        block_size=8,
        dtype="float32",
        **SMALL | {"max_num_batched_tokens": 16},
    )
    assert gap_from_transformers(rig, tmp_path, 200 if ON_GPU else 12) < 1e-3


@pytest.mark.skipif(ON_GPU and torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.slow
def test_two_ranks_agree_with_one_and_draft_with_the_same_bits(tmp_path, monkeypatch):
    if not ON_GPU:
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
        monkeypatch.setattr("specserve.startup.ranks.RANK_MODULE", "tests.cuda.rank_process")
    model = save_tiny_model(tmp_path, num_hidden_layers=1, spread=0.1)
    settings = SMALL | {"kv_compression": "snapkv", "kv_budget": 32}
    alone = Rig(model, device="cpu", spec_method="none", **settings)
    shared = Rig(model, gpu_backend(), tensor_parallel_size=2, spec_model=model, spec_tokens=2, **settings)
    prompt, reply = [*range(20, 58)], {"max_tokens": 8, "logprobs": 1, "ignore_eos": True}
    drafted = shared.one(prompt, **reply)
    assert visible(drafted) == visible(shared.one(prompt, max_spec_tokens=0, **reply))
    (first,) = alone.one(prompt, **reply | {"max_tokens": 1}).scores
    assert (drafted.tokens[0], drafted.scores[0].logprob) == (first.token, pytest.approx(first.logprob, abs=0.05))
    assert shared.stats().accepted_tokens


def test_a_4_bit_checkpoint_agrees_with_the_cpu(tmp_path):
    original = save_tiny_model(tmp_path / "original", intermediate_size=128)
    folder = quantize(str(original), tmp_path / "awq", method="rtn", format="awq").path
    rigs = Rig(folder, gpu_backend(80), **SMALL), Rig(folder, device="cpu", quantize_activations=False)
    actual, expected = (
        torch.tensor(
            [
                score.logprob
                for score in rig.one([*range(9, 29)], max_tokens=0, prompt_logprobs=0).prompt_scores
                if score
            ]
        )
        for rig in rigs
    )
    assert (actual - expected).abs().mean() < 0.05


@pytest.mark.parametrize("settings", [{}, {"quantization": "fp8", "kv_cache_dtype": "fp8"}], ids=["bf16", "fp8"])
@pytest.mark.slow
def test_graphs_batching_and_speculation_change_no_bit(tmp_path, settings, monkeypatch):
    monkeypatch.setattr("specserve.startup.fp8_cache.PROBE_TOKENS", 8)
    model = save_tiny_model(tmp_path, num_hidden_layers=1, spread=0.1)
    plain = Rig(model, gpu_backend(use_graphs=False), spec_method="none", **SMALL, **settings)
    fast = Rig(model, gpu_backend(), spec_model=model, spec_tokens=3, block_size=8, **SMALL, **settings)
    reply = {"max_tokens": 7, "logprobs": 1, "ignore_eos": True}
    requests = [plain.request([*range(20, 38)], **reply), plain.request([5, 6, 7], **reply, **SAMPLED)]
    expected = [visible(plain.run([request])[0][0]) for request in requests]
    assert [visible(replies[0]) for replies in fast.run(requests)] == expected
    assert fast.stats().accepted_tokens >= 4


@pytest.mark.parametrize("head", [0, 1], ids=["eagle3", "dflash"])
@pytest.mark.slow
def test_trees_and_heads_change_no_bit(tiny, tiny_heads, head):
    plain, reply = Rig(tiny, gpu_backend(), spec_method="none", **SMALL), {"max_tokens": 6, "logprobs": 1, **SAMPLED}
    expected, second = plain.one([*range(20, 26)], **reply), SecondThoughts()
    second.script, cap = expected.tokens, {"num_speculative_tokens": 7}
    fast = Rig(
        tiny, gpu_backend(), [second], spec_model=tiny_heads[head], speculative_config=cap, block_size=8, **SMALL
    )
    moved = fast.with_free_tokens().count_moves()
    assert visible(fast.one([*range(20, 26)], **reply)) == visible(expected)
    assert moved
    assert fast.stats().drafted[("eagle3", "dflash")[head], 0]


@pytest.mark.skipif(not ON_GPU, reason="the interpreter would take an hour")
@pytest.mark.parametrize("use_graphs", [True, False])
def test_replies_are_bit_identical_under_random_schedules(tiny, tiny_heads, tmp_path, use_graphs):
    plain = {tiny: Rig(tiny, gpu_backend(use_graphs=False), spec_method="none", **SMALL)}
    other = str(save_tiny_model(tmp_path, seed=1))
    seen = check_random_schedules(plain, [other, *tiny_heads], range(16), lambda: gpu_backend(use_graphs=use_graphs))
    assert seen["accepted"] > 20


@pytest.mark.skipif(not ALL_CONFIGS, reason="the interpreter takes minutes for each")
@pytest.mark.parametrize("name", CONFIGS)
def test_each_shrunk_config_is_bit_identical_under_random_schedules(tiny, tmp_path, name):
    model, first = str(save_shrunk(tmp_path, name)), 2 * list(CONFIGS).index(name)
    plain = {model: Rig(model, gpu_backend(), spec_method="none", **SMALL | {"max_model_len": 128})}
    workload = USUAL if ON_GPU else Workload(requests=3, longest_prompt=36, longest_reply=10)
    seen = check_random_schedules(plain, [tiny], range(first, first + 2), gpu_backend, workload=workload)
    assert seen["accepted"] + seen["rejected"], seen


@pytest.mark.parametrize("name", CONFIGS if ALL_CONFIGS else ["gpt-oss"])
@pytest.mark.slow
def test_chunks_batching_and_trees_change_no_bit_of_the_shrunk_configs(tmp_path, name):
    model, reply = save_shrunk(tmp_path, name), {"max_tokens": 5, "logprobs": 1, "ignore_eos": True}
    prompt, drafter = [*range(20, 32)], WrongFirstAtEveryDepth()
    expected = Rig(model, gpu_backend(), spec_method="none", **SMALL).one(prompt, **reply)
    drafter.script = expected.tokens
    settings = SMALL | {"max_num_batched_tokens": 10, "block_size": 8, "spec_method": "none", "spec_tokens": 6}
    fast = Rig(model, gpu_backend(), [drafter], **settings)
    moved = fast.count_moves()
    replies, _ = fast.run([fast.request(prompt, **reply), fast.request([5, 6], max_tokens=1)])
    assert visible(replies[0]) == visible(expected)
    assert moved
