"""Each option of `vllm serve` works, is accepted with a log line, or is refused with advice."""

import json
import os
from collections import Counter

import pytest
from typer.testing import CliRunner

from specserve import ConfigError
from specserve.cli import app
from specserve.config.command_line import flag_for
from specserve.config.engine import EngineConfig
from specserve.config.setting import declared
from specserve.config.vllm_options import FLAGS, OPTIONS, SHORT_FLAGS, listed_options
from specserve.deploy.deploy_file import read_deploy_file
from specserve.server.settings import ServerConfig
from tests.vllm_surface.reading import read_command_line


def read(line):
    return read_command_line("m", *line.split())


def example(option):
    """Words that ask for something."""
    value = '{"image":7}' if option.name in ("limit_mm_per_prompt", "attention_config") else "7"
    if "." in option.name:
        return [flag_for(option.name.partition(".")[0]) + "." + option.name.partition(".")[2], value]
    return [flag_for(option.name), *{"switches": [], "values": [value], "lists": [value, value]}[option.kind]]


def test_the_table_names_each_option_once_and_none_of_ours():
    ours = {*declared(EngineConfig), *declared(ServerConfig)}
    assert [name for name, count in Counter(one.name for one in listed_options()).items() if count > 1] == []
    assert FLAGS.keys() & ours == set()
    assert set(SHORT_FLAGS.values()) <= FLAGS.keys()
    assert {one.text.partition(".")[0] for one in OPTIONS.values() if one.outcome == "alias"} <= ours


def test_all_ignored_options_together_change_nothing_and_take_one_line():
    ignored = [option for option in OPTIONS.values() if option.outcome == "ignored"]
    reading = read_command_line("m", *(word for option in ignored for word in example(option)))
    assert reading[:2] == read("")[:2]
    (line,) = reading.said.splitlines()
    assert [option.name for option in ignored if option.name not in line or option.text not in line] == []


def test_each_refused_option_says_what_to_do_and_passes_if_it_asks_for_nothing():
    for option in (one for one in OPTIONS.values() if one.outcome == "refused" and one.name != "hf_token"):
        flag = example(option)[0]
        engine, _, said = read_command_line("m", *example(option))
        assert (engine, option.name in said, option.text in said) == (None, True, True)
        is_switch = option.kind == "switches" and "." not in option.name
        for words in [[f"--no-{flag[2:]}"]] if is_switch else [[flag, value] for value in ("None", *option.allowed)]:
            assert read_command_line("m", *words).engine == EngineConfig("m"), words


@pytest.mark.parametrize(
    "line",
    [
        "-dp 1 -pp=1 --nnodes 1 -r 0 -dcp 1 --cpu-offload-gb 0.0 --distributed-executor-backend mp",
        '--limit-mm-per-prompt {"image":0,"video":{"count":0,"width":512}}',
        "--limit-mm-per-prompt.image 0 --limit_mm_per_prompt.audio=0",
        "--limit-mm-per-prompt image=0,video=0",
        '-O3 -O 2 -O=1 -O.level=3 -cc.mode=3 -cc {"a":1} -ep --disable-expert-parallel',
        "--cudagraph-capture-sizes 1 2 4 --kernel-config.enable_flashinfer_autotune=False",
        "--tokenizer-mode mistral --config-format mistral --load-format mistral",
        "--hf-token --hf-config-path m --kv-transfer-config {} --reasoning-parser= --quantization moe_wna16",
        "--chat-template /vllm-workspace/examples/tool_chat_template_gemma4.jinja",
    ],
)
def test_what_asks_for_nothing_passes(line):
    engine, server, said = read(line)
    assert (engine, server, len(said.splitlines())) == (EngineConfig("m"), ServerConfig(), 1)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "--disable-prefix-caching --disable_chunked_prefill",
            "--no-enable-prefix-caching --no-enable-chunked-prefill",
        ),
        ("--no-disable-lora", "--enable-lora"),
        ("--device-memory-utilization 0.5", "--gpu-memory-utilization 0.5"),
        ("--max-num-active-seqs 4 --max-num-seqs 8", "--max-num-seqs 4"),
        ("--tensor-parallel 2 --kv-cache-memory=1G", "-tp 2 --kv-cache-memory-bytes 1G"),
        ("--block-size 256", "--block-size 32"),
        ("-qawq", "--quantization awq"),
        ("--structured-outputs-config.reasoning_parser qwen3", "--reasoning-parser qwen3"),
        ("--logging-config.formatter json", "--log-format json"),
        (
            '--rope-scaling {"factor":4} --rope-theta 1e6',
            '--hf-overrides {"rope_scaling":{"factor":4},"rope_theta":1e6}',
        ),
        ("--speculative-model d --num-speculative-tokens 3", '-sc {"model":"d","num_speculative_tokens":3}'),
        ("-sc.method ngram --speculative_config.prompt_lookup_max=4", '-sc {"method":"ngram","prompt_lookup_max":4}'),
        ('-sc.model d --speculative-config {"method":"eagle3"}', '-sc {"method":"eagle3","model":"d"}'),
        ("-sc.suffix_decoding_max_cached_requests 0", "-sc.suffix_decoding_corpus_tokens 0"),
        (
            "--hf-overrides.a.b_c=1 --hf-overrides.a.d -0.5 --hf-overrides.e 8K --hf-overrides.f=x=y.z",
            '--hf-overrides {"a":{"b_c":1,"d":-0.5},"e":8192,"f":"x=y.z"}',
        ),
        ("--hf-overrides.a+ x --hf-overrides.a+=y,z", '--hf-overrides {"a":["x","y","z"]}'),
        (
            "--default-chat-template-kwargs.enable_thinking false",
            '--default-chat-template-kwargs {"enable_thinking":false}',
        ),
        (
            "--default-chat-template-kwargs.enable_thinking False",
            '--default-chat-template-kwargs {"enable_thinking":false}',
        ),
        ("--lora-modules a=b c=d --api-key k l", "--lora-modules a=b --lora-modules c=d --api-key k --api-key l"),
    ],
)
def test_vllms_spelling_means_the_same_as_ours(theirs, ours):
    assert read(theirs)[:2] == read(ours)[:2] != read("")[:2]
    assert read(ours).engine is not None


def test_a_value_that_looks_like_a_flag_is_left_alone():
    engine, server, _ = read("--api-key -O3 --api-key -cc.a_b --max-model-len -1 --served-model-name=--a_b.c")
    assert (server.api_key, server.served_model_name, engine.max_model_len) == (["-O3", "-cc.a_b"], ["--a_b.c"], None)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--enable-expert-paralel", "No such option: --enable-expert-paralel; did you mean --enable-expert-parallel?"),
        ("--max-modle-len=3", "did you mean --max-model-len?"),
        ("--data-parallel 1", "No such option"),
        ("--structured-outputs-config.backnd x", "did you mean backend?"),
        ("-dp 2", "data_parallel_size is supported only as 1: for several copies"),
        ('--limit-mm-per-prompt {"image":0,"video":1}', "takes no images"),
        ("--revision a --tokenizer-revision b", "pass its folder as --tokenizer"),
        ("-sc.method dspark", "leave out the method and its model"),
        ("--moe-backend --require-gate", "--moe-backend requires an argument"),
        ("--served-model-name --require-gate", "--served-model-name requires an argument"),
        ("--download-dir --api_key=k", "--download-dir requires an argument"),
        ("--fingerprint-mode none", "fingerprint_mode is supported only as full or hash"),
        ("--trust-remote-code=no", "does not take a value"),
        ("--hf-overrides.a", "needs a value"),
        ("--hf-overrides.a..b 1", "1 to 8 keys"),
        ("--hf-overrides" + ".a" * 9 + " 1", "1 to 8 keys"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "a in --hf-overrides must be a JSON object"),
        ("--chat-template examples/tool_chat_template_llama3.2_pythonic.jinja", "copy the file"),
    ],
)
def test_a_bad_command_line_names_the_cause(line, message):
    engine, _, said = read(line)
    assert engine is None
    assert message in said


def test_lists_go_on_where_a_config_file_names_the_model(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("model: m")
    engine, server, _ = read_command_line("--config", path, "--api-key", "k", "l", "--lora-modules", "a=x", "b=org/y")
    assert (engine.model, server.api_key, engine.lora_modules) == ("m", ["k", "l"], {"a": "x", "b": "org/y"})
    for model in ("org/other", "./other", str(tmp_path)):
        engine, server, _ = read_command_line("--config", path, "--api-key", "k", model)
        assert (engine.model, server.api_key) == (model, ["k"])


def test_a_config_file_keeps_the_names_of_adapters(tmp_path):
    (path := tmp_path / "serve.yaml").write_text("lora-modules: {SQL-Expert: x}")
    assert read(f"--config {path}").engine.lora_modules == {"SQL-Expert": "x"}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("require-gate: true\nno-require-gate: true", "no_require_gate contradicts require_gate"),
        ("tp: 2", "'tp'; --help lists the settings"),
    ],
)
def test_a_bad_config_file_names_the_cause(tmp_path, lines, message):
    (path := tmp_path / "serve.yaml").write_text(lines)
    assert message in read(f"--config {path}").said


def test_an_example_template_that_exists_is_used(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (template := tmp_path / "examples/tool_chat_template_hermes.jinja").parent.mkdir()
    template.write_text("{{ messages }}")
    assert read(f"--chat-template {template.relative_to(tmp_path)}").engine.chat_template.endswith(template.name)


def test_sampling_defaults_from_a_folder(tmp_path):
    (tmp_path / "generation_config.json").write_text(
        '{"top_k": 5, "top_p": 0.5, "max_new_tokens": 9, "do_sample": true}'
    )
    engine = read(f"--generation-config {tmp_path} --override-generation-config.top_k 7").engine
    assert engine.generation_config == "vllm"
    assert engine.override_generation_config == {"top_k": 7, "top_p": 0.5, "max_new_tokens": 9}


def test_only_a_server_takes_the_hubs_token_and_nobody_shows_it(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "earlier")
    ended = CliRunner().invoke(app, ["compare", "m", "n", "--hf-token", "secret"])
    assert ("HF_TOKEN" in ended.stderr, "secret" in ended.output, os.environ["HF_TOKEN"]) == (True, False, "earlier")
    monkeypatch.setattr("specserve.server.lifecycle.serve", lambda *configs: None)
    ended = CliRunner().invoke(app, ["serve", "m", "--hf-token", "secret"])
    assert (ended.exit_code, ended.output, os.environ["HF_TOKEN"]) == (0, "", "secret")


def test_files_and_keywords_take_the_same_names(tmp_path):
    settings = {
        "data-parallel-size": 1,
        "no-enable-expert-parallel": True,
        "disable-prefix-caching": True,
        "cudagraph-capture-sizes": [1, 2],
        "compilation-config": {"pass_config": {"fuse": True}},
        "speculative-config.method": "ngram",
        "num-speculative-tokens": 3,
    }
    expected = read("--no-enable-prefix-caching -sc.method ngram -sc.num_speculative_tokens 3").engine
    keywords = {name.replace("-", "_"): value for name, value in settings.items()}
    assert EngineConfig.from_settings({"model": "m", **keywords}) == expected
    (path := tmp_path / "serve.yaml").write_text(json.dumps(settings))
    assert read(f"--config {path}").engine == expected
    path.write_text(json.dumps({"models": {"chat": {"model": "m", **settings}}}))
    assert read_deploy_file(str(path), {})[0][0].configs()[0] == expected
    with pytest.raises(ConfigError, match="specserve deploy"):
        EngineConfig.from_settings({"model": "m", "data_parallel_size": 2})


@pytest.mark.parametrize("command", ["eval m", "compare m n", "bench m", "doctor m"])
def test_the_other_commands_follow(command):
    ended = CliRunner().invoke(app, [*command.split(), "-O3", "--hf_overrides.a", "1", "-pp", "2"])
    assert (ended.exit_code, "pipeline_parallel_size is supported only as 1" in ended.stderr) == (2, True)


@pytest.mark.parametrize("flag", ["--help=all", "-h"])
def test_help_lists_only_our_own_flags(flag):
    said = CliRunner().invoke(app, ["serve", flag], env={"COLUMNS": "200"}).output
    assert "--speculative-config" in said
    assert [name for name in FLAGS if f" {flag_for(name)} " in said] == []
