"""`serve --gate`, and the preset for retrained models."""

import json
import shlex
from dataclasses import replace

import pytest

from specserve import ConfigError, GateError, evaluate
from specserve.config.engine import EngineConfig
from specserve.deploy.deploy_file import read_deploy_file
from specserve.deploy.replica_process import Orders, _check
from specserve.models.checkpoint import Checkpoint
from specserve.server.settings import ChatSettings
from specserve_eval.admission import admit
from specserve_eval.policy import Policy
from specserve_eval.record import RECORD_FILE, read_runs
from specserve_eval.settings import GateSettings
from tests.gate.conftest import run
from tests.support.quizzes import choice_rows, write_rows
from tests.support.tiny_models import save_tiny_model


def check(folder, gate):
    return admit(EngineConfig(str(folder)), None, None, gate=str(gate)).plan


def gate_like(small_gate, folder, **changes):
    settings = {"tasks": [str(small_gate.with_name("quiz.jsonl"))], "margin": 10, "guard_prompts": 6}
    (path := folder / "policy.yaml").write_text(json.dumps(settings | {"long_document_tokens": 128} | changes))
    return path


def test_a_loose_pass_does_not_get_past_a_named_gate(int8, small_gate, tmp_path):
    gate = gate_like(small_gate, tmp_path, margin=0.5)
    assert run("eval", int8, "--gate", gate).exit_code == 3
    assert run("eval", int8, "--gate", gate, "--margin", 40, "--max-items", 10).exit_code == 0
    assert admit(EngineConfig(str(int8)), None, None).plan
    ended = run("serve", int8, "--gate", gate)
    assert ended.exit_code == 2 and "its latest verdict is INCONCLUSIVE" in ended.stderr

    refusal = run("serve", int8, "--gate", gate_like(small_gate, tmp_path, guard_prompts=8)).stderr
    assert "its margin is 40 points, not 10; its guard_prompts is 6, not 8; it has only 10 items of quiz" in refusal
    assert run(*shlex.split(refusal.split("`")[1])[1:]).exit_code == 0
    strict = check(int8, gate)
    assert run("eval", int8, "--gate", gate, "--margin", 30).exit_code == 0
    assert check(int8, gate) == strict


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"margin": 9}, "margin is 10 points, not 9"),
        ({"max_kl": 0.05}, "max_kl is 0.1, not 0.05"),
        ({"max_length_change": 5}, "max_length_change is 10, not 5"),
        ({"long_document_tokens": 256}, "long_document_tokens is 128, not 256"),
        ({"guard_text": "traffic"}, "has no guard_text"),
        ({"tasks": ["piqa"]}, "lacks the task piqa"),
        ({"optional_tasks": ["gsm8k"]}, "lacks the task gsm8k"),
    ],
)
def test_each_stricter_demand_is_refused(passed, small_gate, tmp_path, changes, message):
    assert check(passed, gate_like(small_gate, tmp_path, margin=11, max_kl=0.2, max_items=50, guard_prompts=4))
    with pytest.raises(GateError, match=message):
        check(passed, gate_like(small_gate, tmp_path, **changes))


def test_a_task_file_is_known_by_its_content(passed, quiz, small_gate, tmp_path):
    (renamed := tmp_path / "renamed.jsonl").write_text(quiz.read_text(), newline="\r\n")
    assert check(passed, gate_like(small_gate, tmp_path, tasks=[str(renamed)]))
    (edited := tmp_path / "quiz.jsonl").write_text("\n".join(quiz.read_text().splitlines()[1:]))
    with pytest.raises(GateError, match="its task quiz has other items or settings"):
        check(passed, gate_like(small_gate, tmp_path, tasks=[str(edited)]))


def stock_run(preset, tallies=None, **options):
    settings = GateSettings.read(preset, {})
    entry = {"items": 1000, "available": 1000, "sha256": "", "source": "name"}
    tasks = {spec.name: entry | {"options": spec.options() | options} for spec in settings.all_tasks}
    limits = ("margin", "max_kl", "max_length_change", "guard_prompts", "long_document_tokens")
    result = {"verdict": "PASS", "items": 1000, "planned_items": 1000, "gained": 20, "lost": 20}
    return {
        "plan": {"tasks": tasks} | {name: getattr(settings, name) for name in limits},
        "candidate": {"parts": {}},
        "flags": [],
        "tasks": [result | {"name": name} | (tallies or {}).get(name, {}) for name in tasks],
    }


@pytest.fixture
def policy(base):
    return lambda gate: Policy(gate, Checkpoint(str(base)), ChatSettings(), 8192)


def test_the_presets_are_ordered(policy):
    presets = ("retrained", "quick", "default", "strict")
    met = {name: [other for other in presets if not policy(other).shortfalls(stock_run(name))] for name in presets}
    assert met == {
        "retrained": ["retrained"],
        "quick": ["quick"],
        "default": ["retrained", "quick", "default"],
        "strict": list(presets),
    }


def test_further_tasks_and_other_options_do_not_loosen_a_gate(policy):
    quick = policy("quick")
    assert "could be hidden" in quick.shortfalls(stock_run("default", {"arc_easy": {"lost": 45}}))[0]
    assert quick.shortfalls(stock_run("quick", num_fewshot=5)) == ["its task arc_easy has other items or settings"]
    namesake = stock_run("quick")
    namesake["plan"]["tasks"]["arc_easy"]["source"] = "file"
    assert quick.shortfalls(namesake)


def test_an_optional_task_cannot_be_squeezed_out(policy):
    entry = stock_run("default")
    tried = entry["plan"]["tasks"].pop("gsm8k") | {"usual_max_tokens": 256}
    entry["tasks"].pop()
    entry["plan"] |= {"left_out": {"gsm8k": "too weak"}, "left_out_tasks": {"gsm8k": tried}}
    assert not policy("default").shortfalls(entry)
    tried["options"] = {"max_tokens": 8}
    assert policy("default").shortfalls(entry) == ["its max_tokens in gsm8k is 8, not 256"]


def test_the_guard_text_must_be_the_demanded_one(int8, small_gate, tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text("\n".join(f"{name} text {number}" for number in range(5)))
    evaluate(int8, gate=small_gate, guard_text=tmp_path / "a.txt")
    assert check(int8, gate_like(small_gate, tmp_path, guard_text="a.txt"))
    with pytest.raises(GateError, match=r"its guard_text is not .*b\.txt"):
        check(int8, gate_like(small_gate, tmp_path, guard_text="b.txt"))


def test_a_deployments_variants_must_pass_its_gate(passed, small_gate, tmp_path):
    def deploy_file(**variant):
        variants = {"new": {"model": str(passed), "split": 10, **variant}}
        content = {"gate": str(gate_like(small_gate, tmp_path, margin=5)), "models": {"chat": {"model": str(passed)}}}
        content["models"]["chat"]["variants"] = variants
        (tmp_path / "deploy.yaml").write_text(json.dumps(content))
        return read_deploy_file(str(tmp_path / "deploy.yaml"), {})[0][0]

    for config, server in (deploy_file().configs(), deploy_file().configs({"model": str(passed)})):
        orders = Orders.of(config, server)
        with pytest.raises(GateError, match="its margin is 10 points, not 5"):
            _check(orders)
        assert _check(replace(orders, gate=str(small_gate)))[1].passed_plan
    with pytest.raises(ConfigError, match="a variant cannot set gate"):
        deploy_file(gate="quick")
    (tmp_path / "blank.yaml").write_text("gate:\n")
    assert "gate" in run("serve", passed, "--config", tmp_path / "blank.yaml").stderr
    assert "leave one of them out" in run("serve", passed, "--gate", "quick", "--no-require-gate").stderr


def test_a_retrained_model_that_is_better_passes_its_preset(base, tmp_path):
    better = save_tiny_model(tmp_path / "better", seed=1, spread=0.1, intermediate_size=128)
    theirs, ours = (choice_rows(model, 600) for model in (base, better))
    agreed = [row for row, other in zip(ours, theirs, strict=True) if row == other][:120]
    quiz = write_rows(tmp_path / "quiz.jsonl", agreed + [row for row in ours if row not in theirs][:52])
    settings = {"tasks": [quiz], "guard_prompts": 4, "long_document_tokens": 64}
    refused = evaluate(better, base, **settings)
    assert refused.verdict == "FAIL" and "--gate retrained" in refused.reasons[-1]
    result = evaluate(better, base, gate="retrained", **settings)
    assert result.verdict == "PASS" and result.tasks[0].difference.value > 25
    assert [earlier.verdict for earlier in result.earlier] == ["FAIL"]
    assert "earlier" not in read_runs(better / RECORD_FILE)[-1]
