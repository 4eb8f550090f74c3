"""Tensor parallelism, on real processes and Gloo."""

import gc
import signal

import psutil
import pytest

from specserve import LLM, ConfigError, SamplingParams, quantize
from tests.support.engines import Rig, visible
from tests.support.families import save_family
from tests.support.schedules import check_random_schedules
from tests.support.tiny_models import edit_tensors, save_tiny_model

PROMPT = [3 + 11 * place % 280 for place in range(90)]
REPLY = {"max_tokens": 24, "logprobs": 2, "prompt_logprobs": 1, "temperature": 0.7, "seed": 1, "ignore_eos": True}


def shuffled_gptq(folder):
    """With a g_idx, whose groups would straddle the ranks if inputs were split."""
    source = save_tiny_model(folder / "in", intermediate_size=128, spread=0.1, attention_bias=True)
    out = quantize(source, folder / "out", method="rtn", format="gptq", group_size=32, use_tqdm=False).path

    def shuffle(tensors):
        for name in (name for name in tensors if name.endswith("g_idx")):
            tensors[name] = tensors[name].roll(5)

    edit_tensors(out, shuffle)
    return out


CASES = {
    "uneven-vocabulary": (lambda folder: save_tiny_model(folder, vocab_size=321, tie_word_embeddings=True), 4, {}),
    "gptq": (shuffled_gptq, 2, {"kv_cache_dtype": "fp8"}),
    "deepseek": (lambda folder: save_family(folder, "deepseek"), 2, {"kv_compression": "h2o", "kv_budget": 40}),
    "gemma3": (lambda folder: save_family(folder, "gemma3"), 2, {"spec_method": "self", "spec_tokens": 3}),
}


@pytest.mark.parametrize("case", CASES)
def test_ranks_give_the_bits_of_one_and_end_with_the_engine(tmp_path, case):
    make, ranks, settings = CASES[case]
    folder = make(tmp_path)
    alone, shared = (Rig(folder, tensor_parallel_size=size, **settings) for size in (1, ranks))
    assert visible(shared.one(PROMPT, **REPLY)) == visible(alone.one(PROMPT, **REPLY))
    runner = shared.engine.runner
    assert runner.model.decoder.nbytes < 0.8 * alone.engine.runner.model.decoder.nbytes
    processes = [psutil.Process(child.process.pid) for child in runner.tp_group._children]
    assert len(processes) == ranks - 1
    del shared, runner
    gc.collect()
    assert not any(process.is_running() for process in processes)


@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(tiny, tiny_heads):
    seen = check_random_schedules(
        {tiny: Rig(tiny, spec_method="none")}, tiny_heads, [35, 38, 39], tensor_parallel_size=2
    )
    assert min(seen[event] for event in ("accepted", "moved", "swapped", "eagle3")) > 0, seen


def test_ctrl_c_waits_for_the_step_and_any_other_fault_ends_the_ranks(tiny, monkeypatch):
    def ask():
        return llm.generate([PROMPT], SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].token_ids

    def once_in_a_gather(act):
        gather, acts = tp_group.gather, [act]
        monkeypatch.setattr(tp_group, "gather", lambda *tensors: (gather(*tensors), acts and acts.pop()()))

    llm = LLM(tiny, tensor_parallel_size=2)
    tp_group, expected = llm._engine.runner.tp_group, ask()
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    once_in_a_gather(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        ask()
    signal.signal(signal.SIGINT, handler)
    assert ask() == expected
    once_in_a_gather(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        ask()
    with pytest.raises(RuntimeError, match="rank 1 has ended"):
        ask()


def test_a_size_that_does_not_divide_the_model_is_refused_with_those_that_do(tiny):
    with pytest.raises(ConfigError, match=r"tensor_parallel_size 3 does not divide .*; these do: 1, 2, 4"):
        LLM(tiny, tensor_parallel_size=3)
