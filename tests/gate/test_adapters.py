"""LoRA adapters as variants."""

import shlex
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest

from specserve import ConfigError, GateError, compare, evaluate, quantize
from specserve.checkpoint.digests import ChangedFileError
from specserve.config.engine import EngineConfig
from specserve.errors import CheckpointError
from specserve.startup.start import start_engine
from specserve_eval.admission import admit
from specserve_eval.record import read_runs
from tests.gate.conftest import run
from tests.support.adapters import save_adapter
from tests.support.tiny_models import edit_json


@pytest.fixture(scope="module")
def _adapters(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    for name, strength in [("mild", 0.002), ("harmful", 1.0)]:
        save_adapter(base, folder / name, strength=strength)
    return folder


@pytest.fixture
def adapters(_adapters, tmp_path):
    return {name: str(shutil.copytree(_adapters / name, tmp_path / name)) for name in ("mild", "harmful")}


def test_on_its_base_model_an_adapter_is_judged_against_that_model(base, adapters, small_gate, tmp_path):
    def judged(model, **settings):
        return evaluate(model, gate=small_gate, record=tmp_path / "record.json", use_tqdm=False, **settings)

    for name, verdict in [("mild", "PASS"), ("harmful", "FAIL")]:
        beside, merged = judged(base, lora_modules={name: adapters[name]}), judged(adapters[name])
        assert beside.verdict == merged.verdict == verdict
        assert beside.baseline.fingerprint == merged.baseline.fingerprint
        assert len({beside.baseline.fingerprint, beside.candidate.fingerprint, merged.candidate.fingerprint}) == 3
        assert not (beside.earlier or merged.earlier)
    with pytest.raises(ConfigError, match="name only one"):
        judged(base, lora_modules=adapters)


@pytest.mark.parametrize("has_vocabulary", [False, True])
def test_the_base_model_is_given_the_adapters_own_prompts(base, adapters, small_gate, has_vocabulary):
    folder = Path(adapters["mild"])
    for path in base.glob("tokenizer*") if has_vocabulary else ():
        shutil.copy(path, folder)
    (folder / "chat_template.jinja").write_text("tuned: {{ messages[0].content }}")
    result = evaluate(folder, gate=small_gate, use_tqdm=False)
    assert result.verdict == "PASS"
    assert result.baseline.parts["chat_template"] == result.candidate.parts["chat_template"]

    pinned = admit(EngineConfig(str(folder)), None, None).config
    (folder / "chat_template.jinja").write_text("other: {{ messages[0].content }}")
    with pytest.raises(GateError, match="the chat template changed") as refusal:
        admit(EngineConfig(str(folder)), None, None)
    assert "--baseline" not in str(refusal.value)
    with pytest.raises(ChangedFileError) if has_vocabulary else nullcontext():
        assert start_engine(pinned).tokenizer.templates.startswith("tuned")


def test_the_command_judges_each_adapter_and_fails_if_one_does(base, adapters, small_gate, tmp_path):
    words = ["eval", base, "--gate", small_gate, "--record", tmp_path / "record.json", "--enable-lora"]
    words += ["--lora-modules", *(f"{name}={path}" for name, path in reversed(adapters.items()))]
    assert run(*words).exit_code == 1
    assert [one["verdict"] for one in read_runs(tmp_path / "record.json")] == ["FAIL", "PASS"]
    assert "name one adapter" in run(*words, "--json").stderr


def test_each_adapter_needs_its_own_pass_for_exactly_its_bytes(passed, adapters, small_gate):
    config = EngineConfig(str(passed), lora_modules=adapters)
    with pytest.raises(GateError, match=r"\+ mild: there is no finished gate run with this adapter") as refusal:
        admit(config, None, None)
    advice = shlex.split(str(refusal.value).split("`")[1])
    assert run(*advice[1:], "--gate", small_gate).exit_code == 0
    assert admit(EngineConfig(str(passed), lora_modules={"renamed": adapters["mild"]}), None, None).plan
    with pytest.raises(GateError, match=r"\+ harmful"):
        admit(config, None, None)
    assert admit(config, None, "a reason").plan is None

    pinned = admit(EngineConfig(str(passed), lora_modules={"mild": adapters["mild"]}), None, None).config
    assert "mild" in start_engine(pinned).loras
    edit_json(passed.with_name("mild") / "adapter_config.json", lora_alpha=500)
    with pytest.raises(CheckpointError, match="has changed"):
        start_engine(pinned)
    with pytest.raises(GateError, match=r"\+ mild"):
        admit(EngineConfig(str(passed), lora_modules={"mild": adapters["mild"]}), None, None)


def test_on_quantized_weights_the_baseline_has_the_adapter_too(int8, adapters, small_gate):
    result = evaluate(int8, gate=small_gate, lora_modules={"a": adapters["mild"]}, use_tqdm=False)
    assert result.candidate.parts["adapter"] == result.baseline.parts["adapter"]
    assert result.candidate.parts["weights"] != result.baseline.parts["weights"]


def test_a_merged_adapter_is_pinned_and_is_the_baseline_of_its_quantized_copy(adapters, small_gate, tmp_path):
    mild = adapters["mild"]
    own = evaluate(mild, gate=small_gate, use_tqdm=False).candidate
    out = quantize(mild, tmp_path / "out", method="int8", use_tqdm=False).path
    assert evaluate(out, gate=small_gate, use_tqdm=False).baseline.fingerprint == own.fingerprint

    pinned = admit(EngineConfig(mild), None, None).config
    start_engine(pinned)
    edit_json(tmp_path / "mild" / "adapter_config.json", lora_alpha=500)
    with pytest.raises(CheckpointError, match="has changed"):
        start_engine(pinned)
    with pytest.raises(GateError, match="the weights changed"):
        admit(EngineConfig(mild), None, None)


@pytest.mark.slow
def test_compare_takes_adapters_as_variants(base, adapters, small_gate, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("red green\n")
    variants = [f"lora-modules={name}={path}" for name, path in adapters.items()]
    result = compare(base, variants, gate=small_gate, prompts=prompts, rounds=1, use_tqdm=False)
    assert [variant.gate.verdict for variant in result.variants] == ["PASS", "FAIL"]
