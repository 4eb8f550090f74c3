"""Tensor parallelism, on real processes."""

import gc
import os
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch

from specserve import LLM, ConfigError, SamplingParams, quantize
from specserve_kernels.cpu.library import Program
from tests.support.engines import Rig, visible
from tests.support.families import save_family
from tests.support.schedules import check_random_schedules
from tests.support.tiny_models import edit_tensors, save_tiny_model

PROMPT = [3 + 11 * place % 280 for place in range(90)]
REPLY = {"max_tokens": 24, "logprobs": 2, "prompt_logprobs": 1, "temperature": 0.7, "seed": 1, "ignore_eos": True}


def shuffle_groups(folder, suffix):
    """Gives these matrices a g_idx whose groups straddle the ranks."""

    def shuffle(tensors):
        for name in (name for name in tensors if name.endswith(f"{suffix}.g_idx")):
            tensors[name] = tensors[name].roll(5)

    edit_tensors(folder, shuffle)
    return folder


def gptq(source, group_size):
    out = source.with_name("gptq")
    return quantize(source, out, method="rtn", format="gptq", group_size=group_size, use_tqdm=False).path


def act_order_attention(folder):
    source = save_tiny_model(folder, intermediate_size=128, spread=0.1, attention_bias=True, mlp_bias=True)
    return shuffle_groups(gptq(source, 32), "o_proj")


def one_act_order_expert(folder):
    source = save_family(folder, "deepseek", v_head_dim=32)
    return shuffle_groups(gptq(source, 16), "experts.3.down_proj")


def uneven_vocabulary(folder):
    return save_tiny_model(folder, vocab_size=321, tie_word_embeddings=True, attention_bias=True, mlp_bias=True)


def family(name):
    return lambda folder: save_family(folder, name)


# The model, the ranks, the settings, and whether the last layer's output and down projections are row-parallel.
CASES = {
    "shared-kv-heads": (uneven_vocabulary, 4, {"kv_compression": "snapkv", "kv_budget": 40}, (True, True)),
    "gptq": (act_order_attention, 2, {}, (False, True)),
    "deepseek": (family("deepseek"), 2, {"kv_compression": "h2o", "kv_budget": 40}, (True, True)),
    "deepseek-gptq": (one_act_order_expert, 2, {}, (True, False)),
    "gemma3": (family("gemma3"), 2, {"spec_method": "self", "spec_tokens": 3}, (True, True)),
    "gemma3-rtn": (family("gemma3"), 2, {"quantization": "rtn"}, (True, False)),
}


def logprobs(reply):
    return torch.tensor([score.logprob for score in [*reply.prompt_scores, *reply.scores] if score])


def shared_mappings():
    return Path("/proc/self/maps").read_text().count("memfd:specserve-ranks")


@pytest.mark.parametrize("case", CASES)
def test_ranks_agree_with_one_and_end_with_the_engine(tmp_path, case):
    make, ranks, settings, is_row_parallel = CASES[case]
    # Nothing is rounded coarsely, so only the order of the sums differs.
    folder, settings = make(tmp_path / "model"), settings | {"dtype": "float32", "quantize_activations": False}
    gc.collect()
    mappings = shared_mappings()
    alone, shared = (Rig(folder, tensor_parallel_size=size, **settings) for size in (1, ranks))
    reply, expected = shared.one(PROMPT, **REPLY), alone.one(PROMPT, **REPLY)
    assert reply.tokens == expected.tokens
    assert (logprobs(reply) - logprobs(expected)).abs().max() < 1e-3

    runner = shared.engine.runner
    layer, hidden_size = runner.model.decoder.layers[-1], runner.model.model_config.hidden_size
    assert (layer.mixer.output.outputs == hidden_size, layer.mlp.down.outputs == hidden_size) == is_row_parallel
    assert runner.model.decoder.nbytes < 0.8 * alone.engine.runner.model.decoder.nbytes
    processes = [psutil.Process(child.process.pid) for child in runner.tp_group._children]
    assert (len(processes), shared_mappings()) == (ranks - 1, mappings + 1)
    del shared, runner
    gc.collect()
    assert not any(process.is_running() for process in processes)
    assert shared_mappings() == mappings


def test_four_ranks_give_the_same_bits_with_any_batch_drafter_and_transport(tmp_path, monkeypatch, caplog):
    """From three ranks on, the order of a sum matters."""
    folder = save_family(tmp_path, "deepseek")
    settings = {"tensor_parallel_size": 4, "quantization": "int8", "kv_cache_dtype": "fp8"}
    plain = Rig(folder, spec_method="none", **settings)
    requests = [plain.request(PROMPT[:length], **REPLY | {"max_tokens": 8}) for length in (40, 3)]
    expected = [visible(plain.run([request])[0][0]) for request in requests]
    monkeypatch.delattr(os, "memfd_create")
    drafting = Rig(folder, spec_model=folder, spec_tokens=3, max_num_batched_tokens=17, **settings)
    assert "cannot share memory (this Python was built without memfd_create), so they use Gloo" in caplog.text
    assert [visible(replies[0]) for replies in drafting.run(requests)] == expected
    assert drafting.stats().accepted_tokens


def test_a_pass_is_one_native_call_with_two_reductions_a_layer(tmp_path, monkeypatch):
    runner, calls = Rig(save_family(tmp_path, "deepseek"), tensor_parallel_size=2).engine.runner.model_runner, []
    monkeypatch.setattr(Program, "__call__", lambda program: calls.append([op.name for op in program._ops]))
    runner.forward()
    (ops,) = calls
    assert [name for name in ops if name.startswith("all_")] == ["all_reduce"] * (1 + 2 * 2)  # one is the embedding's


@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(tiny, tiny_heads):
    plain = Rig(tiny, spec_method="none", tensor_parallel_size=2)
    seen = check_random_schedules({tiny: plain}, tiny_heads, [35, 38, 39], tensor_parallel_size=2)
    assert min(seen[event] for event in ("accepted", "moved", "swapped", "eagle3")) > 0, seen


def test_ctrl_c_waits_for_the_step_and_any_other_fault_ends_the_ranks(tiny, monkeypatch):
    def ask():
        return llm.generate([PROMPT], SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].token_ids

    def once_in_a_step(act):
        forward, acts = runner.forward, [act]
        monkeypatch.setattr(runner, "forward", lambda: (forward(), acts and acts.pop()()))

    llm = LLM(tiny, tensor_parallel_size=2)
    runner, expected = llm._engine.runner.model_runner, ask()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    once_in_a_step(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ask()
    signal.signal(signal.SIGINT, handler)
    assert ask() == expected
    once_in_a_step(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ask()
    with pytest.raises(RuntimeError, match="rank 1 has ended"):
        ask()


@pytest.mark.parametrize(("rank", "fault"), [(2, "has ended"), (1, "has not answered")])
def test_a_rank_that_dies_or_stalls_in_a_step_fails_it_and_ends_the_others(tiny, rank, fault):
    rig = Rig(tiny, tensor_parallel_size=4, spec_method="none")
    tp_group = rig.engine.runner.tp_group
    processes = [psutil.Process(child.process.pid) for child in tp_group._children]
    processes[rank - 1].suspend()
    if fault == "has ended":
        threading.Timer(0.2, processes[rank - 1].kill).start()
    else:
        tp_group.collectives._group.timeout_milliseconds = 100
    with pytest.raises(RuntimeError, match=f"rank {rank} {fault}"):
        rig.one(PROMPT)
    assert not any(process.is_running() for process in processes)


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(tiny):
    with pytest.raises(ConfigError, match=r"tensor_parallel_size 3 does not divide .*; these do: 1, 2, 4"):
        LLM(tiny, tensor_parallel_size=3)
