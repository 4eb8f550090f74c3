"""`LLM`, used as vLLM scripts use it."""

import subprocess
import sys

import numpy as np
import pytest

from specserve import LLM, ConfigError, RequestError, SamplingParams
from tests.support.engines import HI

GREEDY = SamplingParams(temperature=0, max_tokens=6)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(model=tiny, tensor_parallel_size=1, gpu_memory_utilization=0.9, enforce_eager=True, max_model_len=64)


def test_a_vllm_script_runs_with_only_its_import_changed():
    llm = LLM(
        model="HuggingFaceTB/SmolLM2-135M-Instruct", speculative_config={"method": "ngram", "prompt_lookup_max": 4}
    )
    outputs = llm.generate(["The capital of France is", "1, 2, 3,"], SamplingParams(temperature=0, top_p=0.95))
    assert [output.prompt for output in outputs] == ["The capital of France is", "1, 2, 3,"]
    assert outputs[0].outputs[0].text.startswith(" Paris")
    assert outputs[1].outputs[0].text.startswith(" 4, 5")
    assert llm.chat(HI, sampling_params=GREEDY, use_tqdm=False)[0].outputs[0].text.startswith("Hello")


def test_every_form_of_prompt(llm):
    (first,) = llm.generate("the fox", GREEDY)
    ids = first.prompt_token_ids
    outputs = llm.generate([{"prompt": "the fox"}, {"prompt_token_ids": ids}, ids, np.array(ids)], GREEDY)
    outputs += llm.generate(ids, GREEDY) + llm.generate({"prompt_token_ids": ids}, GREEDY)
    assert [output.outputs for output in outputs] == [first.outputs] * 6
    assert [output.prompt for output in outputs[:2]] == ["the fox", None]
    (both,) = llm.generate({"prompt": "label", "prompt_token_ids": ids}, GREEDY)
    assert (both.prompt, both.outputs) == ("label", first.outputs)
    assert llm.generate([]) == []


def test_a_reply_ends_with_the_context(llm):
    (choice,) = llm.generate("?" * 60, SamplingParams(max_tokens=500, ignore_eos=True))[0].outputs
    assert (len(choice.token_ids), choice.finish_reason) == (4, "length")


def test_params_for_each_conversation(llm):
    outputs = llm.chat([HI, HI], [SamplingParams(n=3, max_tokens=2, ignore_eos=True), GREEDY])
    assert [[len(choice.token_ids) for choice in output.outputs] for output in outputs] == [[2, 2, 2], [6]]
    assert outputs[0].prompt == "<s>user: Hi</s><s>assistant:"


def test_logprobs_have_vllms_shape(llm):
    (output,) = llm.generate("the fox", SamplingParams(seed=3, max_tokens=9, logprobs=2, prompt_logprobs=0))
    (choice,) = output.outputs
    chosen = [logprobs[token] for token, logprobs in zip(choice.token_ids, choice.logprobs, strict=True)]
    assert choice.cumulative_logprob == sum(entry.logprob for entry in chosen)
    for entry, logprobs in zip(chosen, choice.logprobs, strict=True):
        assert {other.rank for other in logprobs.values()} == {1, 2, entry.rank}
    assert [entry and [*entry] for entry in output.prompt_logprobs] == [
        None,
        *([t] for t in output.prompt_token_ids[1:]),
    ]


def test_the_engines_seed_repeats_unseeded_requests(tiny):
    runs = [[o.outputs[0].token_ids for o in LLM(tiny, seed=seed).generate(["a", "a"])] for seed in (1, 1, 2)]
    assert runs[0] == runs[1] != runs[2]
    assert runs[0][0] != runs[0][1]


def test_a_bad_call_runs_nothing_and_leaves_the_engine_usable(llm):
    expected, changed = llm.generate("a", GREEDY)[0].outputs, SamplingParams()
    changed.top_p = 7
    for prompts, params, message in [
        (["a", ""], GREEDY, "empty"),
        (["a", "?" * 64], GREEDY, "maximum context length is 64"),
        ("\ud800", GREEDY, "Unicode"),
        ([[300]], GREEDY, "token id 300"),
        ([None], GREEDY, "prompt"),
        ({"prompt": "a", "multi_modal_data": {}}, GREEDY, "multi_modal_data"),
        (["a", "b"], [GREEDY], "2 prompts but 1"),
        ("a", changed, "top_p"),
    ]:
        with pytest.raises(RequestError, match=message):
            llm.generate(prompts, params)
    assert llm.generate("a", GREEDY)[0].outputs == expected


def test_an_interrupted_call_leaves_nothing_behind(llm, monkeypatch):
    def interrupt(step):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm._engine.runner, "load", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["a", "b"])
    assert (llm._engine.is_idle, llm._engine.stats().kv_usage) == (True, 0)


@pytest.mark.parametrize("setting", [{"pipeline_parallel_size": 2}, {"quantization": "awq"}, {"cpu_offload_gb": 4}])
def test_what_is_not_supported_is_refused_by_name(tiny, setting):
    with pytest.raises(ConfigError, match=next(iter(setting))):
        LLM(tiny, **setting)


@pytest.mark.parametrize(
    ("modules", "absent"),
    [
        ("specserve.cli", "torch transformers fastapi pydantic"),
        ("specserve.offline.engine_args", "torch transformers typer"),
        ("specserve.llm, specserve.bench.engine_target", "fastapi prometheus_client"),
    ],
)
def test_imports_stay_light(modules, absent):
    code = f"import sys, {modules}; print([name for name in {absent.split()} if name in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
