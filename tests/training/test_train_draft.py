"""`specserve train-draft` from end to end, on a clock that only work advances."""

import gc
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from typer.testing import CliRunner

import specserve
from specserve import LLM, CheckpointError, ConfigError, SamplingParams, TrainingError
from specserve.checkpoint.drafter_record import RECORD_FILE, sampled_digest
from specserve.checkpoint.tensors import TensorsInMemory
from specserve.cli import app
from specserve.config.engine import EngineConfig
from specserve.models.checkpoint import Checkpoint
from specserve.startup import drafter_choice
from specserve.startup.devices import Kernels
from specserve.training import machine, rounds, run, table
from specserve.training.prompts import GivenPrompts
from specserve.training.settings import duration
from specserve.training.speedup import Speeds
from specserve.training.trainer import Trainer
from tests.models.test_heads import ORACLES, ROOT
from tests.support.engines import Rig
from tests.support.guesses import guesses_in_the_engine
from tests.support.heads import save_dflash, save_eagle3
from tests.support.mtp import save_with_mtp
from tests.support.tiny_models import edit_json, edit_tensors, linked_copy, save_tiny_model


def train(model, out, time=30, **settings):
    return specserve.train_draft(model, out, time=time, use_tqdm=False, threads=1, **settings)


def record_of(folder):
    return json.loads((Path(folder) / RECORD_FILE).read_text())


@pytest.fixture
def speedup(monkeypatch):
    """What the measurement at the end says. A tiny model is too fast to gain from any drafter."""

    def claim(ratio, source=None):
        monkeypatch.setattr(run, "measure_speeds", lambda *_: Speeds("lookup alone", source, 100.0, 100.0 * ratio, 1))

    claim(1.5)
    return claim


@pytest.fixture(scope="module")
def finished():
    return {}


@pytest.fixture
def trained(finished, learnable, prompts, clock, tmp_path_factory):
    if not finished:
        finished["result"] = train(learnable, tmp_path_factory.mktemp("trained"), 70, data=prompts)
        assert 68 < clock.now < 90  # the timing at the end takes at least one whole reply
    return finished["result"]


def test_a_new_head_learns_and_changes_no_reply(trained, learnable):
    assert (trained.kind, trained.started_from, trained.baseline) == ("eagle3", None, "lookup alone")
    assert trained.acceptance[0] > max(0.5, trained.acceptance_before[0])
    assert trained.acceptance[1] > trained.acceptance_before[1] + 0.1
    assert sorted(path.name for path in trained.path.iterdir()) == ["config.json", "model.safetensors", RECORD_FILE]
    record = record_of(trained.path)
    assert (record["version"], record["target"]["model"], record["speedup"]) == (1, str(learnable), trained.speedup)
    assert record["curve"][-1]["acceptance"] == trained.acceptance and len(record["curve"]) > 4

    engine = Rig(learnable, spec_model=trained.path).engine
    assert "embed_tokens.weight" in load_file(trained.path / "model.safetensors")
    assert engine.speculator.model.runner.model.decoder.embedding is engine.runner.model.decoder.embedding

    asked = ["red fox", "the water"], SamplingParams(temperature=0.8, seed=1, max_tokens=40)
    plain, drafted = (
        [one.outputs[0].token_ids for one in LLM(str(learnable), **settings).generate(*asked, use_tqdm=False)]
        for settings in ({"spec_method": "none"}, {"spec_model": trained.path, "spec_tokens": 3})
    )
    assert plain == drafted


def test_the_engine_accepts_what_the_trainer_predicts(trained, learnable, prompts):
    asked = GivenPrompts.read(prompts, Checkpoint(str(learnable)), 64, 1, 10).all[:200]
    arguments = EngineConfig(str(learnable)), str(trained.path), asked, 60
    predicted, counted = table.trainers_acceptance(*arguments), table.engines_acceptance(*arguments)
    assert predicted[0] == pytest.approx(counted[0], abs=0.02)
    assert predicted[1:] == pytest.approx(counted[1:], abs=0.04)


def test_the_table_compares_a_drafter_with_lookup_alone(trained, learnable, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("red fox\nthe water\n")
    table.main([str(learnable), str(trained.path), "--prompts", str(tmp_path / "prompts.txt"), "--max-tokens", "20"])
    lines = [line.replace(str(trained.path), "head") for line in capsys.readouterr().out.splitlines()]
    assert [line.split()[:2] for line in lines[:2]] == [["head:", "trainer"], ["head:", "engine"]]
    assert [line.partition(":")[0] for line in lines[2:]] == ["lookup alone", "no speculation", "head"]
    assert lines[2].endswith("tokens/s, 1.000x")


@pytest.mark.slow
def test_speculators_loads_a_new_head_and_gives_the_engines_logits(trained, learnable, tmp_path):
    if not ORACLES.exists():
        pytest.skip("needs the packages that `make oracles` installs")
    questions, ours = zip(*guesses_in_the_engine(learnable, spec_method="eagle3", spec_model=trained.path), strict=True)
    (tmp_path / "jobs.json").write_text(
        json.dumps([[learnable, trained.path, tmp_path / "out", questions]], default=str)
    )
    command = [sys.executable, ROOT / "tests/oracles/head_oracle.py", tmp_path / "jobs.json"]
    environment = os.environ | {"PYTHONPATH": str(ORACLES), "HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    torch.testing.assert_close(torch.cat(ours), torch.cat(torch.load(tmp_path / "out")), atol=2e-3, rtol=0)


@pytest.mark.parametrize("kind", ["draft_model", "eagle3", "dflash"])
def test_each_kind_of_drafter_is_adapted(learnable, prompts, tmp_path, clock, monkeypatch, kind):
    monkeypatch.setattr("specserve.training.trainer._ADAPTING_RATE", 0.05)  # these start from random weights
    start = {
        "draft_model": lambda: save_tiny_model(tmp_path / "start", seed=5, spread=0.06),
        "eagle3": lambda: save_eagle3(tmp_path / "start", taps=[1, 4], draft_vocab=320),
        "dflash": lambda: save_dflash(tmp_path / "start", 4, taps=[1, 3]),
    }[kind]()
    result = train(learnable, tmp_path / "out", 40, data=prompts, start_from=start)
    assert (result.kind, result.started_from) == (kind, str(start))
    assert result.acceptance[0] > result.acceptance_before[0] + 0.1
    before, after = (load_file(Path(folder) / "model.safetensors") for folder in (start, result.path))
    assert {name: one.dtype for name, one in before.items()} == {name: one.dtype for name, one in after.items()}
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert {name for name in before if "lm_head" in name or "embed" in name} <= unchanged
    assert {name.split(".")[2] for name in unchanged if "proj" in name} == ({"0"} if kind == "draft_model" else set())
    if kind == "dflash":
        asked = GivenPrompts.read(prompts, Checkpoint(str(learnable)), 64, 1, 10).all[:4]
        arguments = EngineConfig(str(learnable)), str(result.path), asked, 30
        at_once = table.trainers_acceptance(*arguments)
        monkeypatch.setattr("specserve.training.acceptance._MOST_BLOCKS", 7)
        assert table.trainers_acceptance(*arguments) == at_once and at_once[0] > 0


@pytest.mark.parametrize(("name", "method"), [("qwen3.5-moe", None), ("deepseek-v3", None), ("qwen3.5", "fp8")])
def test_an_mtp_layer_is_the_default_start_and_its_copy_drafts(prompts, tmp_path, clock, speedup, name, method):
    model = save_with_mtp(tmp_path, name)
    if method:
        edit_json(model / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})

        def quantize(tensors):
            scale = tensors["mtp.fc.weight"].float().abs().max() / 448
            tensors["mtp.fc.weight"] = (tensors["mtp.fc.weight"] / scale).to(torch.float8_e4m3fn)
            tensors["mtp.fc.weight_scale"] = scale

        edit_tensors(model, quantize)
    result = train(model, model, 8, data=prompts)
    assert (result.path, result.kind, result.started_from) == (model / "drafter", "mtp", "mtp")
    own, adapted = (guesses_in_the_engine(str(model), **settings) for settings in ({"spec_method": "mtp"}, {}))
    assert own[0][0] == adapted[0][0]
    assert 0 < (own[0][1] - adapted[0][1]).abs().max() < 0.5 * own[0][1].abs().max()


def test_a_known_drafter_is_the_default_start(learnable, tmp_path, clock, speedup, monkeypatch):
    sibling = str(save_tiny_model(tmp_path / "sibling", seed=5))
    monkeypatch.setattr(drafter_choice, "known_drafters", lambda target: [str(tmp_path / "missing"), sibling])
    assert train(learnable, tmp_path / "adapted", 5).started_from == sibling
    assert train(learnable, tmp_path / "new", 5, start_from="None").started_from is None


def test_a_killed_run_resumes_in_each_phase_and_keeps_to_its_time(
    learnable, prompts, tmp_path, clock, speedup, monkeypatch
):
    monkeypatch.setattr(rounds, "_SAVE_SECONDS", 2)
    data, kills, restore, restored = shutil.copy(prompts, tmp_path), [12, 32], Trainer.restore, []
    monkeypatch.setattr(Trainer, "restore", lambda self, saved: (restore(self, saved), restored.append(self.state())))

    def kill():
        if kills and clock.now > kills[0]:
            del kills[0]
            raise KeyboardInterrupt

    clock.after_step = kill
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            train(learnable, tmp_path / "out", 45, data=data)
        Path(data).write_text("")  # as traffic changes
    with pytest.raises(CheckpointError, match="unfinished"):
        LLM(str(learnable), spec_model=tmp_path / "out")
    with pytest.raises(TrainingError, match="unfinished run that differs in seed"):
        train(learnable, tmp_path / "out", 45, data=data, seed=1)
    with pytest.raises(TrainingError, match="unfinished run that differs in quantization"):
        train(learnable, tmp_path / "out", 45, data=data, quantization="int8")
    assert (tmp_path / "out/.unfinished").stat().st_mode & 0o777 == 0o700
    result = train(learnable, tmp_path / "out", 45, data=data)
    assert 43 < clock.now < 51 and len(restored) == 1
    curve = [point["acceptance"][0] for point in record_of(result.path)["curve"]]
    assert min(curve[2:]) > curve[0]


def test_model_and_trainer_take_turns_in_memory_and_on_disk(learnable, prompts, tmp_path, clock, speedup, monkeypatch):
    sizes, names, start = [], set(), run.Generator

    def start_generator(*arguments):
        assert not any(type(one) is Trainer for one in gc.get_objects())
        assert f"{tmp_path}/.unfinished/replies-" not in Path("/proc/self/maps").read_text()
        return start(*arguments)

    gc.collect()
    monkeypatch.setattr(run, "Generator", start_generator)

    def look():
        shards = list((tmp_path / ".unfinished").glob("replies-*"))
        sizes.append(sum(path.stat().st_size for path in shards))
        names.update(path.name for path in shards)

    clock.after_step = look
    result = train(learnable, tmp_path, 30, data=prompts, max_disk="1M")
    assert 0.5 < max(sizes) / 2**20 <= 1.01 and len(names) > 2
    assert result.acceptance[0] > result.acceptance_before[0]


def test_slow_evaluations_leave_the_time_to_training(learnable, prompts, tmp_path, clock, speedup, monkeypatch):
    acceptance = Trainer.acceptance

    def slow_acceptance(self, replies):
        clock.now += 3
        return acceptance(self, replies)

    monkeypatch.setattr(Trainer, "acceptance", slow_acceptance)
    curve = record_of(train(learnable, tmp_path, 30, data=prompts).path)["curve"]
    assert len(curve) == 2 and curve[1]["seconds"] - curve[0]["seconds"] > 10


def test_it_learns_in_bf16_beside_a_callers_own_accelerator(learnable, prompts, tmp_path, clock, speedup, monkeypatch):
    monkeypatch.setattr(machine, "choose_kernels", lambda config: Kernels("cpu", "avx512_bf16"))
    callers = Accelerator(cpu=True, mixed_precision="no")
    try:
        result = train(learnable, tmp_path, 12, data=prompts)
        assert callers.mixed_precision == "no"
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert result.acceptance[0] > result.acceptance_before[0]


def test_serve_finds_a_drafter_in_the_models_folder_unless_it_was_no_faster(
    learnable, tmp_path, clock, speedup, caplog
):
    model = linked_copy(learnable, tmp_path / "model")

    def found():
        return Rig(model).swapper.plan and Rig(model).swapper.plan.source

    speedup(1.01)
    said = CliRunner().invoke(app, ["train-draft", str(model), "--out", str(model), "--time", "4s"])
    assert said.exit_code == 0 and "No speed-up over lookup alone: 1.01x" in said.stdout
    assert "Held-out acceptance" in said.stderr
    assert found() is None
    speedup(1.5)
    with pytest.raises(TrainingError, match="--overwrite"):
        train(model, model / "drafter", 4)
    train(model, model / "drafter", 4, overwrite=True)
    assert found() == str(model / "drafter")

    # Training it further is the default, and the server then has no better one than the result.
    speedup(1.0, str(model / "drafter"))
    assert train(model, model, 4, overwrite=True).started_from == found() == str(model / "drafter")
    good = (model / "drafter/model.safetensors").read_bytes()
    speedup(0.7, str(model / "drafter"))
    with pytest.raises(TrainingError, match=r"slower than the one in .* \(0.70x\), which is therefore kept"):
        train(model, model, 4, overwrite=True, start_from="none")
    assert (model / "drafter/model.safetensors").read_bytes() == good and found() == str(model / "drafter")
    speedup(1.1, str(model / "drafter"))
    train(model, model, 10, overwrite=True, start_from="none")
    assert (model / "drafter/model.safetensors").read_bytes() != good


def test_an_adapted_head_holds_the_embedding_of_its_new_model(trained, prompts, tmp_path, clock, speedup):
    other = save_tiny_model(tmp_path / "other", seed=9, num_hidden_layers=4)
    result = train(other, tmp_path / "out", 4, data=prompts, start_from=trained.path)
    copy = load_file(result.path / "model.safetensors")["embed_tokens.weight"]
    assert torch.equal(copy, load_file(Path(other) / "model.safetensors")["model.embed_tokens.weight"])


@pytest.mark.parametrize("changed", ["q_proj", "v_proj", "down_proj", "experts.3.up_proj"])
def test_the_digest_sees_a_change_to_any_one_kind_of_matrix(tmp_path, changed):
    roles = [*(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")), "experts.3.up_proj"]
    names = [f"model.layers.{layer}.{role}.weight" for layer in range(32) for role in roles]
    base, tuned = (
        TensorsInMemory(tmp_path, {name: torch.full((2, 2), step * (changed in name)) for name in names})
        for step in (0.0, 1.0)
    )
    assert sampled_digest(base) != sampled_digest(tuned)


def test_a_model_that_ends_every_reply_at_once_is_named_as_the_cause(learnable, prompts, tmp_path):
    model = linked_copy(learnable, tmp_path / "model")
    (model / "generation_config.json").unlink(missing_ok=True)
    vocab_size = json.loads((model / "config.json").read_text())["vocab_size"]
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": list(range(vocab_size))}))
    with pytest.raises(TrainingError, match="ends every reply at once"):
        train(model, tmp_path / "out", data=prompts)


def test_the_record_is_checked_when_a_drafter_is_loaded(trained, learnable, tmp_path, caplog):
    other = save_tiny_model(tmp_path / "other", seed=9, num_hidden_layers=4)
    with caplog.at_level(logging.WARNING):
        Rig(learnable, spec_model=trained.path)
        assert not caplog.text
        Rig(other, spec_model=trained.path)
    assert f"was trained for other weights ({learnable})" in caplog.text

    copy = shutil.copytree(trained.path, other / "drafter")
    edit_json(copy / RECORD_FILE, version=2)
    with pytest.raises(CheckpointError, match="has version 2"):
        Rig(other, spec_model=copy)
    (copy / RECORD_FILE).write_text("{")
    assert Rig(other).swapper.plan is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--time", "2"], "such as 20m, 2h or 1h30m"),
        (["--data", "missing.jsonl"], "cannot read missing.jsonl"),
        (["--from", "mtp"], "has no MTP layer"),
        (["--from", "./missing"], "is not a folder"),
        (["--max-disk", "1k"], "max_disk must be"),
    ],
)
def test_bad_input_is_refused_before_any_work(learnable, tmp_path, clock, flags, message):
    said = CliRunner().invoke(app, ["train-draft", str(learnable), "--out", str(tmp_path / "out"), *flags])
    assert (said.exit_code, clock.now) == (2, 0) and message in said.stderr


@pytest.mark.parametrize("has_config", [True, False], ids=["model", "adapter"])
def test_not_even_overwrite_deletes_a_model(learnable, tmp_path, has_config):
    other = save_tiny_model(tmp_path)
    if not has_config:
        (other / "config.json").unlink()
    with pytest.raises(ConfigError, match="holds a model"):
        train(learnable, other, overwrite=True)
    assert (other / "model.safetensors").exists()


@pytest.mark.parametrize(
    ("text", "seconds"), [("2h", 7200), ("1H 30m", 5400), ("1.5 hours", 5400), (" 90s", 90), (60, 60)]
)
def test_durations(text, seconds):
    assert duration("time", text) == seconds
