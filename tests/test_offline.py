"""What vLLM's offline scripts use beside `LLM`: its arguments, prompts and metrics."""

import argparse
from dataclasses import asdict

import pytest

from specserve import (
    LLM,
    Counter,
    EngineArgs,
    FlexibleArgumentParser,
    Gauge,
    Histogram,
    RequestError,
    SamplingParams,
    TextPrompt,
    TokensPrompt,
    Vector,
)
from specserve.config.engine import EngineConfig

GREEDY = SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(**asdict(EngineArgs(model=str(tiny), max_model_len=128, trust_remote_code=True)))


@pytest.mark.parametrize("parser_class", [argparse.ArgumentParser, FlexibleArgumentParser])
def test_arguments_that_are_not_given_change_nothing(parser_class, caplog):
    parser = EngineArgs.add_cli_args(parser_class())
    parser.set_defaults(model="m")
    args = parser.parse_args([])
    assert (
        EngineConfig.from_settings(vars(args))
        == EngineConfig.from_settings(asdict(EngineArgs.from_cli_args(args)))
        == EngineConfig("m")
    )
    assert (args.tensor_parallel_size, caplog.text) == (1, "")
    assert "--max-model-len" in parser.format_help()


def test_a_scripts_command_line(caplog):
    parser = FlexibleArgumentParser()
    parser.add_argument("--threads", type=lambda text: int(text) + 1)
    EngineArgs.add_cli_args(parser)
    parser.add_argument("--device", type=str.lower)
    parser.add_argument("--task")
    parser.add_argument("--num_prompts", type=int)
    line = (
        "--model m --max_model_len 2K -sc.method ngram -O3 -dp 1 --disable-prefix-caching --enforce-eager --threads 2 "
        "--cudagraph-capture-sizes 1 2 --served-model-name a b --device CPU --task sum --num-prompts=4 --hf-token"
    )
    args = parser.parse_args(line.split())
    assert (args.max_model_len, args.task, args.num_prompts) == (2048, "sum", 4)
    assert EngineConfig.from_settings(asdict(EngineArgs.from_cli_args(args))) == EngineConfig(
        "m",
        max_model_len=2048,
        speculative_config={"method": "ngram"},
        enable_prefix_caching=False,
        enforce_eager=True,
        threads=3,
        device="cpu",
    )
    (line,) = caplog.messages
    assert all(name in line for name in ("optimization_level", "cudagraph_capture_sizes", "served_model_name"))


def test_a_bad_dotted_key_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--hf-overrides.a"])
    assert "--hf-overrides.a needs a value" in capsys.readouterr().err


def test_engine_args_show_only_what_was_set_and_no_token():
    assert repr(EngineArgs("m", seed=1, hf_token="secret")) == "EngineArgs(model='m', seed=1)"
    with pytest.raises(TypeError, match="max_model_length"):
        EngineArgs(max_model_length=1)


def test_prompts_as_dictionaries(llm):
    (plain,) = llm.generate("the fox", GREEDY)
    tokens = plain.prompt_token_ids
    prompts = [TextPrompt(prompt="the fox"), TokensPrompt(prompt_token_ids=tokens) | {"multi_modal_data": None}]
    assert [(one.prompt, one.outputs) for one in llm.generate(prompts, GREEDY)] == [
        ("the fox", plain.outputs),
        (None, plain.outputs),
    ]
    for bad in (
        {"prompt": "a", "multi_modal_data": {"image": 1}},
        {"cache_salt": "a"},
        {"prompt": "a", "cache_salt": 1},
    ):
        with pytest.raises(RequestError):
            llm.generate(bad)


def test_a_salt_keeps_cached_prompts_apart(llm):
    prompts = [TokensPrompt(prompt_token_ids=[7] * 40, cache_salt=salt) for salt in "aba"]
    assert [llm.generate(prompt, GREEDY)[0].num_cached_tokens for prompt in prompts] == [0, 0, 32]


def test_metrics_count_what_was_generated(tiny):
    llm = LLM(
        tiny, spec_model=tiny, spec_method="draft_model", spec_tokens=2, max_model_len=64, disable_log_stats=False
    )
    before = llm.get_metrics()
    params = [SamplingParams(n=2, temperature=0, max_tokens=9, ignore_eos=True), GREEDY]
    llm.generate([[5] * 4, [6] * 30], params)
    found = {(one.name.removeprefix("vllm:"), one.labels.get("finished_reason")): one for one in llm.get_metrics()}
    metrics = {name: one for (name, reason), one in found.items() if reason != "stop"}

    assert {type(one) for one in before} == {Counter, Gauge, Vector, Histogram}
    assert sum(one.count for one in before if isinstance(one, Histogram)) == 0  # a snapshot stays as it was
    assert metrics["generation_tokens"] == Counter(
        "vllm:generation_tokens", {"model_name": str(tiny), "engine": "0"}, 24
    )
    assert [metrics[name].value for name in ("prompt_tokens", "request_success", "num_requests_running")] == [34, 3, 0]
    by_position = metrics["spec_decode_num_accepted_tokens_per_pos"].values
    assert (len(by_position), sum(by_position)) == (2, metrics["spec_decode_num_accepted_tokens"].value)
    assert by_position[0] > 0
    prompts = metrics["request_prompt_tokens"]
    assert (prompts.count, prompts.sum, prompts.buckets["5.0"], prompts.buckets["+Inf"]) == (3, 38, 2, 3)
    assert (metrics["request_max_num_generation_tokens"].sum, metrics["request_params_n"].sum) == (15, 3)
    phases = [metrics[f"request_{phase}_time_seconds"].sum for phase in ("queue", "prefill", "decode")]
    assert min(phases) > 0
    assert sum(phases) == pytest.approx(metrics["e2e_request_latency_seconds"].sum)
