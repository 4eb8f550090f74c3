"""`lora_request`."""

import shutil

import pytest

from specserve import LLM, CheckpointError, ConfigError, LoRARequest, RequestError, SamplingParams
from specserve.startup.lora_plan import LoraPlan
from tests.lora.conftest import TOKENS
from tests.support.engines import HI

PARAMS = SamplingParams(temperature=0, max_tokens=6, logprobs=0)


def scores(llm, loras, count=1):
    outputs = llm.generate([TOKENS] * count, PARAMS, use_tqdm=False, lora_request=loras)
    return [output.outputs[0].cumulative_logprob for output in outputs]


@pytest.fixture
def loras(adapters):
    return [LoRARequest(name, number, path) for number, (name, path) in enumerate(adapters.items(), 1)]


def test_more_adapters_than_slots_take_turns_and_keep_their_bits(tiny, loras, monkeypatch):
    asked = [*loras, None, *loras[::-1]]
    expected = scores(LLM(tiny, enable_lora=True, max_lora_rank=32), asked, 7)
    assert len(set(expected)) == 4
    assert expected[3:4] == scores(LLM(tiny), None)

    llm, loads, load = LLM(tiny, enable_lora=True, max_loras=2, max_lora_rank=32), [], LoraPlan.load
    monkeypatch.setattr(LoraPlan, "load", lambda *given: loads.append(given[-1].folder.name) or load(*given))
    assert scores(llm, asked, 7) == scores(llm, asked, 7) == expected
    assert loads == ["wide", "attention", "mixed", "wide"]
    plain, adapted = (llm.chat(HI, PARAMS, False, lora)[0].outputs[0] for lora in (None, loras[0]))
    assert plain.cumulative_logprob != adapted.cumulative_logprob


def test_a_changed_folder_is_read_again_only_if_asked(tiny, loras, tmp_path):
    llm, folder = LLM(tiny, enable_lora=True, max_lora_rank=32), tmp_path / "adapter"
    shutil.copytree(loras[0].lora_path, folder)
    first = scores(llm, LoRARequest("a", 1, folder))
    shutil.copytree(loras[1].lora_path, folder, dirs_exist_ok=True)
    assert scores(llm, LoRARequest("a", 1, folder)) == first
    assert scores(llm, LoRARequest("a", 1, folder, load_inplace=True)) == scores(llm, loras[1]) != first


def test_a_bad_request_runs_nothing_and_leaves_the_engine_whole(tiny, loras, tmp_path):
    with pytest.raises(RequestError, match="enable_lora=True"):
        scores(LLM(tiny), loras[1])
    llm = LLM(tiny, enable_lora=True, max_loras=1)
    for error, words, bad in [
        (ConfigError, "max_lora_rank is 16", [loras[1], loras[0]]),
        (CheckpointError, "not a PEFT adapter", [loras[1], LoRARequest("a", 9, tmp_path)]),
        (RequestError, "2 prompts but 1", [loras[1]]),
        (RequestError, "takes a LoRARequest", "path"),
    ]:
        with pytest.raises(error, match=words):
            scores(llm, bad, 2)
    assert next(metric.value for metric in llm.get_metrics() if metric.name == "vllm:generation_tokens") == 0
    assert scores(llm, loras[1]) != scores(llm, None)
