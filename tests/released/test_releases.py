"""What each release wrote still opens, and every name that it made public is still there."""

import json
import shutil
from pathlib import Path

import pytest

from specserve import GateError, evaluate, quantize
from specserve.config.engine import EngineConfig
from specserve.quantization.record import RECORD_FILE as QUANTIZATION_RECORD
from specserve.server.settings import ChatSettings
from specserve_eval.admission import admit
from specserve_eval.record import RECORD_FILE as GATE_RECORD
from tests.gate.conftest import flip_a_bit
from tests.released import reading, surface
from tests.support.quizzes import choice_rows, write_rows
from tests.support.tiny_models import edit_json


@pytest.fixture(params=[path.parent for path in Path(__file__).parent.glob("*/names.txt")], ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path / "cache"))
    return shutil.copytree(request.param, tmp_path / "release")


def expected(release, part):
    return json.loads((release / "expected.json").read_text())[part]


def without_additions(now, then):
    """A later release may add keys."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: without_additions(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(without_additions, now, then))
    return now


def test_every_public_name_is_still_there(release, tmp_path):
    # Only the engine can make a Draft, from objects that were never public.
    released = {name for name in (release / "names.txt").read_text().splitlines() if not name.startswith("Draft._")}
    assert released - surface.public_names(release, tmp_path) == set()


def test_config_recipe_gate_key_and_deploy_files_mean_the_same(release):
    then = expected(release, "settings")
    assert without_additions(reading.settings(release / "settings"), then) == then


def test_quantized_checkpoints_give_the_same_logprobs(release):
    for name, then in expected(release, "logprobs").items():
        # Instruction sets round differently, and the first release rounded FP8 keys to the nearest value.
        tolerance = 0.15 if name.endswith("fp8-kv") else 0.1
        assert reading.logprobs(release / "checkpoints" / name) == pytest.approx(then, abs=tolerance), name


def test_a_pass_holds_for_the_same_bytes_and_no_others(release):
    folder = release / "checkpoints/int8"
    (run,) = json.loads((folder / GATE_RECORD).read_text())["runs"]
    assert admit(EngineConfig(str(folder)), None, None).plan == run["plan"]["id"]
    with pytest.raises(GateError, match=r"its latest verdict is (FAIL|INCONCLUSIVE)"):
        admit(EngineConfig(str(release / "checkpoints/awq")), None, None)
    flip_a_bit(folder)
    with pytest.raises(GateError, match="no verdict on these weights"):
        admit(EngineConfig(str(folder)), None, None)


def test_a_pass_meets_the_gate_that_it_was_made_with(release, monkeypatch):
    monkeypatch.chdir(release / "checkpoints")
    runs = json.loads(Path("int8", GATE_RECORD).read_text())["runs"]
    runs[0]["plan"]["tasks"] = {"arc_easy": runs[0]["plan"]["tasks"]["quiz"]}  # the file of its own task is not kept
    runs[0]["tasks"][0]["name"] = "arc_easy"
    edit_json(Path("int8", GATE_RECORD), runs=runs)
    Path("gate.yaml").write_text("tasks: [arc_easy]\nmargin: 10\nguard-prompts: 6\nlong-document-tokens: 128\n")
    assert admit(EngineConfig("int8"), None, None, ChatSettings(reasoning_parser="qwen3"), "gate.yaml").plan
    with pytest.raises(GateError, match="its margin is 10 points, not 2"):
        admit(EngineConfig("int8"), None, None, gate="quick")


def test_the_records_name_the_baseline_and_keep_their_runs_and_keys(release, monkeypatch):
    monkeypatch.chdir(release / "checkpoints")
    (record := Path("int8", QUANTIZATION_RECORD)).write_text(record.read_text().replace("FOLDER", str(Path.cwd())))
    before = json.loads(Path("int8", GATE_RECORD).read_text())["runs"]
    quiz = write_rows(Path("quiz.jsonl"), choice_rows("base", 20))
    assert Path(evaluate("int8", tasks=[quiz], guard_prompts=4, long_document_tokens=64).baseline.model).name == "base"
    assert json.loads(Path("int8", GATE_RECORD).read_text())["runs"][:-1] == before
    anew = quantize("base", "anew", method="int8", use_tqdm=False).path / QUANTIZATION_RECORD
    old_keys, new_keys = (set(surface.keys_of(json.loads(path.read_text()), "")) for path in (record, anew))
    assert old_keys <= new_keys


def test_a_rollout_resumes_where_it_stood(release):
    then = expected(release, "rollout")
    now = reading.rollout_status(release / "settings/deploy.yaml", release / "deploy.state.json")
    assert without_additions(now, then) == then
    assert [(one["name"], one["percent"]) for one in now["variants"]] == [("second", 60), ("third", 40)]
