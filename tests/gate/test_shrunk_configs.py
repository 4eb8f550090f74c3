"""The commands as a user runs them, on each family of `tests/support/shrunk.py`."""

import json
import shlex
from datetime import datetime

import pytest

from specserve import GateError, compare, evaluate
from specserve.config.engine import EngineConfig
from specserve_eval.admission import admit
from tests.gate.conftest import run
from tests.support.quizzes import choice_rows, write_rows
from tests.support.shrunk import CONFIGS, save_shrunk
from tests.support.tiny_models import TEMPLATE, linked_copy

pytestmark = pytest.mark.slow


def with_gate(folder, name, **changes):
    """A model, and a small gate whose task it is good at."""
    model = save_shrunk(folder / "model", name, **changes)
    write_rows(folder / "quiz.jsonl", choice_rows(model, 40))
    (folder / "gate.yaml").write_text("tasks: [quiz.jsonl]\nmargin: 35\nguard-prompts: 4\nlong-document-tokens: 128\n")
    return model, folder / "gate.yaml"


@pytest.mark.parametrize("name", CONFIGS)
def test_a_variant_passes_and_serves_until_its_text_config_changes(tmp_path, name):
    (model, gate), out = with_gate(tmp_path, name), tmp_path / "int8"
    ended = run("quantize", model, "--out", out, "--method", "int8", "--gate", gate)
    assert ended.exit_code == 0, ended.output
    assert admit(EngineConfig(str(out)), None, None).plan

    config = json.loads((out / "config.json").read_text())
    config.get("text_config", config)["rms_norm_eps"] = 0.1
    (out / "config.json").write_text(json.dumps(config))
    with pytest.raises(GateError, match="the config changed"):
        admit(EngineConfig(str(out)), None, None)


def test_a_hybrid_model_is_compared_with_a_variant_from_its_own_text(tmp_path):
    (model, gate), prompts = with_gate(tmp_path, "qwen3.5-moe"), tmp_path / "prompts.txt"
    prompts.write_text("red green blue\n")
    assert run("quantize", model, "--out", tmp_path / "w4", "--num-samples", 2, "--seq-len", 128).exit_code == 0
    found = compare(model, [tmp_path / "w4", "kv-cache-dtype=fp8"], gate=gate, prompts=prompts, rounds=1)
    (w4, fp8), baseline = found.variants, found.baseline
    assert w4.weight_bytes < baseline.weight_bytes
    assert 2 * fp8.kv_bytes_per_token == baseline.kv_bytes_per_token
    assert 0 < fp8.gate.guards[0].estimate.value < w4.gate.guards[0].estimate.value

    ended = run("eval", model, "--gate", gate, "--kv-compression", "snapkv", "--kv-budget", 64)
    assert (ended.exit_code, "does not work with the recurrent layers" in ended.stderr) == (2, True)


def test_a_pass_holds_only_for_the_rope_that_the_context_chose(tmp_path):
    model, gate = with_gate(tmp_path, "phi4-mini")
    long = EngineConfig(str(model), quantization="int8", max_model_len=1024)
    assert evaluate(model, gate=gate, quantization="int8").verdict == "PASS"
    with pytest.raises(GateError, match="rope was off and is now long factors") as refusal:
        admit(long, None, None)
    assert run(*shlex.split(str(refusal.value).split("`")[1])[1:]).exit_code == 0
    assert admit(long, None, None).plan
    with pytest.raises(GateError, match="depends on max_model_len"):
        compare(model, ["max-model-len=1024"], gate=gate)


def test_a_template_that_writes_the_date_gives_both_models_the_same_prompts(base, small_gate, tmp_path, monkeypatch):
    days = iter(range(730_000, 740_000))

    class Calendar:
        @staticmethod
        def now():
            return datetime.fromordinal(next(days))

    monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", Calendar)
    model = linked_copy(base, tmp_path / "dated")
    (model / "chat_template.jinja").unlink()
    (model / "chat_template.jinja").write_text("{{ strftime_now('%Y-%m-%d') }}" + TEMPLATE)
    assert evaluate(model, gate=small_gate, quantization="int8").verdict == "PASS"
