"""`specserve doctor` on this processor."""

import json
import os
import subprocess
import sys
from itertools import chain, repeat
from pathlib import Path

import pytest
from typer.testing import CliRunner

from specserve.cli import app
from specserve.config.engine import EngineConfig
from specserve.doctor import examination
from specserve.doctor.peaks import Peaks
from specserve.doctor.random_model import ConfigOnly, some_layers
from specserve.doctor.report import without_folders
from specserve.kernel_checks import suites
from specserve.kernel_checks.copies import copy_checks
from specserve_kernels.cpu import peaks
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.library import library_path, supported_instruction_sets
from tests.support.families import save_family
from tests.support.faults import plant, slightly_large

SHAPES = Path(__file__).parents[2] / "configs" / "shapes"
SHORT = ("--max-num-batched-tokens", "32", "--max-model-len", "128")


@pytest.fixture(autouse=True)
def _without_repeats(monkeypatch):
    """tests/kernels runs the checks that depend on no model."""
    monkeypatch.setattr(suites, "cpu_library_checks", lambda: copy_checks(16))
    monkeypatch.setattr(suites, "_ROUNDS", 1)


def doctor(*words):
    return CliRunner().invoke(app, ["doctor", *map(str, words)])


def report_of(*words, status=0):
    result = doctor(*words, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def names(report, has_fault=False):
    return [check["name"] for check in report["checks"] if bool(check["fault"]) == has_fault]


def config_only(folder, **changes):
    config = json.loads((SHAPES / "tiny" / "config.json").read_text()) | {"vocab_size": 300} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("isa", supported_instruction_sets())
def test_it_passes_from_a_config_alone_and_writes_a_report(isa, tmp_path):
    result = doctor(config_only(tmp_path), "--cpu-isa", isa, "--output", tmp_path / "report.json")
    assert result.exit_code == 0, result.output
    assert "checks passed" in result.stdout and "prefill, 1,024 tokens" in result.stdout
    text = (tmp_path / "report.json").read_text()
    report = json.loads(text)
    assert (report["version"], report["passed"], report["machine"]["instruction_set"]) == (1, True, isa)
    assert str(tmp_path.parent) not in text and "/" not in report["model"]["name"]
    assert [step["tokens"] for step in report["steps"]] == [1, 4, 16, 1024]

    # Two layers of 36,864 weights and 4 heads of 16, and one token's logits.
    rates, prefill = report["peaks"]["operations_per_second"], report["steps"][-1]
    matmuls, attention = 2 * (2 * 36864 * 1024 + 300 * 64), 2 * 2 * 4 * 32 * (1024 * 1025 // 2)
    expected = matmuls / rates.get("bfloat16", rates["float32"]) + attention / rates["float32"]
    assert prefill["arithmetic_seconds"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("family", "flags", "expected"),
    [
        (
            "deepseek",
            ["-q", "rtn", "--dtype", "half"],
            ["MLA matmul", "MoE matmul (down)", "latent", "int4 in float16"],
        ),
        ("gemma3", ["--kv-cache-dtype", "fp8", "-tp", "2"], ["window 19", "GELU", "2 heads on 1", "float8_e4m3fn"]),
    ],
)
def test_it_follows_the_family_and_the_flags(family, flags, expected, tmp_path):
    checked = "\n".join(names(report_of(save_family(tmp_path, family), *flags, *SHORT)))
    assert [part for part in expected if part not in checked] == []


FP8_WEIGHTS = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"quant_method": "awq", "group_size": 32}, "int4 in bfloat16, groups of 32, zero points"),
        (
            {"quant_method": "gptq", "bits": 8, "group_size": 16, "sym": True, "desc_act": True},
            "int8 in bfloat16, groups of 16, g_idx",
        ),
        ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "fp8 in bfloat16, groups of 32"),
        ({"quant_method": "compressed-tensors", "config_groups": {"all": FP8_WEIGHTS}}, "fp8 in bfloat16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4 in bfloat16, groups of 16"),
    ],
)
def test_it_follows_a_quantized_checkpoint(stated, expected, tmp_path):
    report = report_of(config_only(tmp_path, quantization_config=stated), *SHORT)
    assert f"matmul (down): 64 x 128, {expected}, residual" in names(report)


def test_without_a_model_it_takes_the_config_files_or_built_in_shapes(tmp_path, monkeypatch):
    monkeypatch.setitem(examination._BUILT_IN_SHAPES, "cpu", "tiny")
    assert report_of("--hf-overrides", '{"vocab_size": 300}', *SHORT)["model"]["name"] == "tiny"
    (tmp_path / "serve.yaml").write_text(f"model: {config_only(tmp_path)}\ndtype: float16\napi-key: hunter2\n")
    report = report_of("--config", tmp_path / "serve.yaml", *SHORT)
    assert (report["model"]["name"], report["model"]["weights"]) == (tmp_path.name, "float16")
    assert "hunter2" not in json.dumps(report)


def test_a_wrong_kernel_fails_its_own_checks_and_the_command(tmp_path, monkeypatch):
    plant(monkeypatch, "linear", slightly_large)
    report = report_of(config_only(tmp_path), *SHORT, status=1)
    assert not report["passed"]
    assert [name.split()[0] for name in names(report, has_fault=True)] == ["matmul"] * 5


def test_a_recording_that_differs_from_eager_launches_is_caught(tmp_path, monkeypatch):
    def without_the_last_op(self, step, rows=None):
        return self._recorder.capture(lambda: (step(), self._recorder._recording.pop()))

    monkeypatch.setattr(CpuBackend, "capture", without_the_last_op)
    failed = names(report_of(config_only(tmp_path), *SHORT, status=1), has_fault=True)
    assert "whole pass: recorded against eager launches" in failed


def test_a_crash_is_reported_without_its_folders(tmp_path, monkeypatch):
    def crash(*arguments):
        raise OSError(f"cannot open {Path.home()}/my files/kernel.so")

    monkeypatch.setattr(CpuBackend, "weigh_keys", crash)
    report = report_of(config_only(tmp_path), *SHORT, status=1)
    assert [check["fault"] for check in report["checks"] if check["fault"]] == ["OSError: cannot open kernel.so"]
    assert without_folders('File "/home/ada/a.py", 3/4 of org/model') == 'File "a.py", 3/4 of org/model'


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cpu-isa", "sve"], "cannot run the instruction set"),
        (["-q", "awq"], "is not quantized"),
        (["-tp", "3"], "does not divide"),
        (["--output", "/"], "must be a file"),
        (["--hf-overrides", '{"intermediate_size": 16777216, "hidden_size": 65536}'], "of memory"),
    ],
)
def test_bad_input_is_an_error_and_no_failed_check(words, message, tmp_path):
    result = doctor(config_only(tmp_path), *words)
    assert result.exit_code == 2 and message in result.stderr


def test_a_large_model_runs_one_layer_of_each_kind():
    def kinds(name, **overrides):
        config = ConfigOnly(EngineConfig(str(SHAPES / name), hf_overrides=overrides)).model_config
        return [bool(layer.experts) for layer in some_layers(config, 300_000_000).layers]

    assert kinds("llama-3.1-70b") == [False]
    assert kinds("qwen3-30b-a3b", mlp_only_layers=[7, 8]) == [True, False]
    assert kinds("llama-3.2-1b") == [False] * 4


@pytest.mark.parametrize("isa", supported_instruction_sets())
def test_the_peak_counts_the_operations_of_its_instruction(isa):
    library, lanes = CpuBackend(1, library_path(isa)).library, {"portable": 4, "avx2": 8}.get(isa, 16)
    assert (peaks.arithmetic_peak(library, "bfloat16", 0) is None) == (isa != "avx512_bf16")
    # No core has more than four ports at 7 GHz, so a higher figure means that the compiler has dropped the work.
    assert 0 < peaks.arithmetic_peak(library, "float32", 0.02) < 2 * lanes * 4 * 7e9
    assert 0 < peaks.arithmetic_peak(library, "int8", 0.02) < 8 * lanes * 4 * 7e9


@pytest.mark.parametrize("slow_measurements", [1, 3])
def test_a_peak_that_a_step_beats_is_measured_again_or_marked(slow_measurements, monkeypatch, tmp_path):
    true_rate = 1e15
    rates = chain([1.0] * slow_measurements, repeat(true_rate))
    monkeypatch.setattr(
        examination, "measure_peaks", lambda *_: Peaks(1e12, dict.fromkeys(peaks.OPERAND_TYPES, next(rates)))
    )
    measured = report_of(config_only(tmp_path), *SHORT)["peaks"]
    is_corrected = measured["operations_per_second"]["float32"] == true_rate
    assert (is_corrected, measured["is_disturbed"]) == ((True, False) if slow_measurements == 1 else (False, True))


def test_it_says_when_its_threads_had_too_few_cores(tmp_path):
    result = doctor(config_only(tmp_path), *SHORT, "--threads", 2 * len(os.sched_getaffinity(0)))
    assert "Other work shared the cores" in result.stdout


@pytest.mark.slow
def test_it_imports_no_web_stack_and_no_evaluation_library():
    absent = ["fastapi", "starlette", "pydantic", "lm_eval", "datasets", "scipy", "triton"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); import specserve.cli, specserve.doctor.examination"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
