"""Flags, config files, and the limits that follow from them and from the machine."""

from dataclasses import dataclass, fields
from typing import Annotated

import pytest
import typer
from typer.testing import CliRunner

from specserve import LLM, ConfigError
from specserve.cli import app
from specserve.cli.common import read_settings
from specserve.cli.flags import flags_of, with_flags
from specserve.config.engine import EngineConfig
from specserve.config.limits import Limits, fit_limits
from specserve.config.setting import Setting, check_settings, declared, integer_in, switch
from specserve.process import host
from specserve.quantization.recipe import Recipe
from specserve.server import lifecycle
from specserve.server.settings import ServerConfig
from specserve_eval.settings import GateSettings, TaskSpec

GIB = 2**30
CLEAN = "model: m\nport: 9\nmax-model-len: 2K\nenable-prefix-caching: false\nspeculative-config:\n  method: ngram\n"


def from_file(tmp_path, content, **flags):
    (tmp_path / "config.yaml").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_settings({"config": str(tmp_path / "config.yaml"), **flags})


def test_one_declaration_gives_the_check_the_flag_and_its_help():
    @dataclass
    class Config:
        num_things: Annotated[int, Setting(integer_in(1, 4096), "N", "How many.", short="-n")] = 3
        eager: Annotated[bool, switch("Whether to hurry.")] = True

        def __post_init__(self):
            check_settings(self)

    received, command_line = [], typer.Typer()

    @command_line.command()
    @with_flags(flags_of(Config))
    def command(**flags):
        received.append(Config(**{name: value for name, value in flags.items() if value is not None}))

    for line in ("", "--num-things 2K --no-eager", "-n 5"):
        assert CliRunner().invoke(command_line, line.split()).exit_code == 0
    assert received == [Config(3, True), Config(2048, False), Config(5, True)]
    assert "How many. Default: 3." in CliRunner().invoke(command_line, ["--help"], env={"COLUMNS": "200"}).output
    for value in (0, None):
        with pytest.raises(ConfigError, match="num_things must be an integer from 1 to 4096"):
            Config(value)


@pytest.mark.parametrize("config_class", [EngineConfig, ServerConfig, Recipe, GateSettings, TaskSpec])
def test_no_field_escapes_its_declaration(config_class):
    names = [field.name for field in fields(config_class) if field.name not in ("pinned_files", "speculation")]
    assert list(declared(config_class)) == names


def test_every_flag_arrives(monkeypatch):
    received = []
    monkeypatch.setattr(lifecycle, "serve", lambda *configs: received.extend(configs))
    line = (
        "serve m --host ::1 --port 1 --served-model-name a --served-model-name b --dtype half --max-model-len 1k "
        "--max-num-seqs 3 --max-num-batched-tokens 4 --block-size 8 --kv-cache-memory-bytes 1.5G "
        "--no-enable-prefix-caching --spec-method draft_model --spec-model d --spec-tokens 5 "
        '--speculative-config {"num_speculative_tokens":6} --threads 7 '
        "--device cpu --gpu-memory-utilization 0.5 --enforce-eager --load-format dummy"
    )
    assert CliRunner().invoke(app, line.split()).exit_code == 0
    engine, server, _ = received
    assert (server.host, server.port, server.model_names("m")) == ("::1", 1, ["a", "b"])
    assert (engine.dtype, engine.max_model_len, engine.kv_cache_memory_bytes) == ("float16", 1000, 3 * GIB // 2)
    assert (engine.max_num_seqs, engine.max_num_batched_tokens, engine.block_size, engine.threads) == (3, 4, 8, 7)
    speculation = engine.speculation
    assert (speculation.lookup, speculation.model, speculation.max_tokens, speculation.pinned) == (False, "d", 5, True)
    assert not engine.enable_prefix_caching
    assert (engine.device, engine.gpu_memory_utilization, engine.enforce_eager) == ("cpu", 0.5, True)
    assert engine.has_dummy_weights


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("-", "_"),
        CLEAN.upper().replace(": M\n", ": m\n"),
        "---\nversion: '1'\nhost:\n" + CLEAN.replace("port: 9", "--port: '9'  # quoted"),
        CLEAN.replace("enable-prefix-caching: false", "no-enable-prefix-caching: true"),
    ],
    ids=range(6),
)
def test_config_files_as_people_save_them(tmp_path, content):
    (engine, server), (clean_engine, clean_server) = from_file(tmp_path, content), from_file(tmp_path, CLEAN)
    assert server == clean_server
    assert vars(engine) | {"speculative_config": 0} == vars(clean_engine) | {"speculative_config": 0}
    assert (server.port, engine.max_model_len, engine.enable_prefix_caching) == (9, 2048, False)


def test_flags_beat_the_file(tmp_path):
    engine, server = from_file(tmp_path, CLEAN, model="other", port=None, enable_prefix_caching=True)
    assert (engine.model, engine.enable_prefix_caching, server.port) == ("other", True, 9)


def test_a_bundled_preset_is_found_by_name():
    engine, _ = read_settings({"config": "smollm2"})
    assert engine.model == "HuggingFaceTB/SmolLM2-1.7B-Instruct"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no model given"),
        ("- m", "setting: value"),
        ("model: m\n\tport: 1", "line 2"),
        ("model: m\nmax_model_length: 1", "did you mean max_model_len"),
        ("model: m\nMODEL: n", "line 2 sets MODEL a second time"),
        ("model: m\nversion: 2", "version 2"),
        ("model: m\nport: eighty", "port must be an integer"),
        ("model: m\nenable-prefix-caching: maybe", "true or false"),
        ("model: m\nno-enable-prefix-caching: maybe", "true or false"),
        ("model: &a [m]\ndtype: [*a, *a]", "alias"),
        ("model: " + "[" * 5000, "nested"),
        ("#" * 70_000, "larger than"),
        ("model: café".encode("cp1252"), "position 10"),
    ],
    ids=range(13),
)
def test_a_bad_config_file_names_the_cause(tmp_path, content, message):
    with pytest.raises(ConfigError, match=message):
        from_file(tmp_path, content)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"block_size": 64}, "block_size '64'"),
        ({"dtype": "int4"}, "dtype 'int4'"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"max_model_len": "1.5"}, "max_model_len"),
        ({"spec_method": "draft_model"}, "needs a spec_model"),
        ({"speculative_config": "{"}, "not valid JSON"),
        ({"speculative_config": {"method": "eagle"}}, "'eagle'"),
        ({"speculative_config": {"rejection_sample_method": "synthetic"}}, "rejection_sample_method"),
        ({"speculative_config": {"num_speculative_tokens": 2}, "spec_tokens": 3}, "exceeds the cap"),
        ({"speculative_config": {"prompt_lookup_min": 5, "prompt_lookup_max": 4}}, "prompt_lookup_min"),
    ],
)
def test_a_bad_setting_is_named(settings, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig("m", **settings)


def limits(spare=64 * GIB, positions=8192, **settings):
    return fit_limits(EngineConfig("m", **settings), positions, 2**17, spare)


def test_unset_limits_shrink_to_fit():
    assert limits() == Limits(8192, 64, 256, 16, 2048)
    assert limits(positions=2**17).num_blocks == 2**13  # room for one whole context, where memory allows
    assert limits(spare=GIB * 5 // 8) == Limits(4096, 64, 256, 16, 256)
    assert limits(kv_cache_memory_bytes="16M") == Limits(128, 8, 256, 16, 8)
    assert limits(max_num_batched_tokens=16).max_num_seqs == 16
    assert limits(max_num_seqs=512).max_num_batched_tokens == 512
    assert limits(max_model_len=32, max_num_seqs=512).num_blocks == 2 * 512


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_model_len": 8193}, "8193, but the model has 8192"),
        ({"max_model_len": 129, "kv_cache_memory_bytes": "16M"}, "max_model_len 129 needs"),
        ({"kv_cache_memory_bytes": 1}, "one block needs"),
        ({"kv_cache_memory_bytes": "65G"}, "only 64.00 GiB are free"),
    ],
)
def test_set_limits_that_cannot_hold_are_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        limits(**settings)


def test_a_model_too_large_for_the_memory_is_refused_before_loading(tiny, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 100_000)
    with pytest.raises(ConfigError, match="weights and buffers need"):
        LLM(tiny)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/box",
            "sys/fs/cgroup/pod/box/memory.max": "max",
            "sys/fs/cgroup/pod/box/cpu.max": "max 100000",
            "sys/fs/cgroup/pod/memory.max": "5000000",
            "sys/fs/cgroup/pod/memory.stat": "anon 1000000\nfile 3000000",
            "sys/fs/cgroup/pod/cpu.max": "50000 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/box\n3:cpu,cpuacct:/docker/box",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000000",
            "sys/fs/cgroup/memory/memory.stat": "total_cache 3000000\ntotal_rss 1000000",
            "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "100000",
            "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["cgroup v2", "cgroup v1"],
)
def test_a_containers_limits_are_honoured(tmp_path, files):
    assert host.available_memory(tmp_path) > 5_000_000
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (host.available_memory(tmp_path), host.usable_cores(tmp_path)) == (4_000_000, 1)


def test_swap_space_beats_vllms_name_for_it():
    assert EngineConfig.from_settings({"model": "m", "swap_space": 1, "kv_offloading_size": 2}).swap_space == 1
    assert EngineConfig.from_settings({"model": "m", "kv_offloading_size": 2}).swap_space == 2
