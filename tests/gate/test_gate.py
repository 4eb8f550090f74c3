import json
import weakref
from xml.etree import ElementTree

import pytest

from specserve import GateError, evaluate
from specserve_eval import stage
from specserve_eval.lm import SpecserveLM
from specserve_eval.record import RECORD_FILE, read_runs
from specserve_eval.store import Store
from tests.gate.conftest import run
from tests.support.quizzes import choice_rows, generated_rows, phrases, write_rows
from tests.support.tiny_models import TEMPLATE, byte_level_tokenizer, edit_json, edit_tensors, linked_copy


def test_a_harmless_variant_passes_early_against_the_model_it_was_made_from(int8, base, small_gate, tmp_path):
    outputs = [tmp_path / "out" / name for name in ("a.json", "a.md", "a.XML")]
    ended = run("eval", int8, "--gate", small_gate, *(word for path in outputs for word in ("-o", path)))
    assert ended.exit_code == 0, ended.output
    assert ended.stdout.splitlines()[-1].startswith("PASS: The loss on quiz is shown to be below 10 points")
    assert "quiz, 400 items at a margin of 10 points: a harmless change will probably PASS" in ended.stderr

    result = json.loads(outputs[0].read_text())
    (task,) = result["tasks"]
    assert (result["version"], result["baseline"]["model"], result["stopped_early"]) == (1, str(base), True)
    assert (task["items"], task["baseline"]["value"], task["gained"]) == (100, 100, 0)
    assert task["candidate"]["value"] == 100 - task["lost"] == 100 * task["metrics"]["candidate"]["acc"]
    assert 0 < result["guards"][0]["estimate"]["value"] < 0.001
    assert "| quiz | 100 of 400 | 100.00 |" in outputs[1].read_text()
    assert ElementTree.parse(outputs[2]).find("testsuite").attrib.items() >= {"tests": "4", "failures": "0"}.items()
    assert [entry["verdict"] for entry in read_runs(int8 / RECORD_FILE)] == ["PASS"]


def test_a_damaged_copy_fails_on_accuracy_and_stops_early(damaged, base, small_gate):
    result = evaluate(damaged, base, gate=small_gate, max_kl=100, max_length_change=1000)
    assert (result.verdict, result.tasks[0].items, result.stopped_early) == ("FAIL", 100, True)
    assert result.reasons == ["The loss on quiz is shown to be above 10 points."]


def test_a_model_that_gives_no_numbers_fails_with_valid_json(base, small_gate, tmp_path):
    folder = linked_copy(base, tmp_path / "nan")
    edit_tensors(folder, lambda tensors: tensors["model.norm.weight"].fill_(float("nan")))
    ended = run("eval", folder, "--baseline", base, "--gate", small_gate, "--json", "-o", tmp_path / "a.xml")
    assert ended.exit_code == 1, ended.output
    assert json.loads(ended.stdout, parse_constant=pytest.fail)["perplexity"]["candidate"] is None
    assert ElementTree.parse(tmp_path / "a.xml").find(".//testcase[@name='KL']/failure") is not None


def test_a_tripped_kl_guard_fails_a_model_that_keeps_its_accuracy(int8, small_gate):
    result = evaluate(int8, gate=small_gate, max_kl=1e-8)
    assert (result.verdict, result.tasks[0].verdict) == ("FAIL", "PASS")
    assert result.reasons[0].startswith("The KL guard tripped")


def test_a_model_that_breaks_off_its_answers_trips_the_length_guard(base, small_gate, tmp_path):
    folder = linked_copy(base, tmp_path / "curt")
    edit_json(folder / "generation_config.json", eos_token_id=list(range(2, 150)))
    result = evaluate(folder, base, gate=small_gate)
    assert [(guard.name, guard.verdict) for guard in result.guards] == [("KL", "PASS"), ("answer length", "FAIL")]
    assert (result.verdict, result.guards[0].estimate.value) == ("FAIL", 0)


def test_too_few_items_are_inconclusive_and_say_how_many_would_do(base, small_gate, tmp_path):
    arguments = ["--gate", small_gate, "--margin", 2, "--max-items", 40, "--record", tmp_path / "record.json"]
    ended = run("eval", base, "--baseline", base, *arguments, "-o", tmp_path / "a.xml")
    assert ended.exit_code == 3
    assert "cannot PASS on an equal score, which takes at least 151 items" in ended.stderr
    assert "40 items of quiz do not show whether the loss is below 2 points; about 337 would" in ended.stdout
    assert ElementTree.parse(tmp_path / "a.xml").find(".//failure").get("type") == "INCONCLUSIVE"
    assert not (base / RECORD_FILE).exists()


def test_without_a_baseline_there_are_only_scores(base, small_gate):
    ended = run("eval", base, "--gate", small_gate, "--json")
    result = json.loads(ended.stdout)
    assert (ended.exit_code, result["baseline"], result["tasks"][0]["candidate"]["value"]) == (3, None, 100)
    assert run("eval", base, "--gate", small_gate).exit_code == 3
    assert not (base / RECORD_FILE).exists()


def test_serving_settings_reach_the_candidate_alone(base, small_gate, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text(f"model: {base}\nport: 9\nkv-cache-dtype: fp8\ngate-record: {tmp_path / 'record.json'}\n")
    result = json.loads(run("eval", "--config", config, "--gate", small_gate, "--json").stdout)
    assert [result[role]["parts"]["kv_cache_dtype"] for role in ("baseline", "candidate")] == [
        "bfloat16",
        "float8_e4m3fn",
    ]
    assert result["guards"][0]["estimate"]["value"] > 0
    assert len(read_runs(tmp_path / "record.json")) == 1


def test_several_tasks_of_every_kind(int8, base, small_gate, quiz, tmp_path):
    chat = {
        "name": write_rows(tmp_path / "chat.jsonl", generated_rows(base, 120, 4)),
        "max_tokens": 4,
        "match": "exact",
    }
    write_rows(tmp_path / "data/wikitext2/test.jsonl", [{"page": text} for text in phrases(3, 0, length=200)])
    result = evaluate(int8, gate=small_gate, tasks=[quiz, chat, "WikiText"], data_dir=tmp_path / "data", margin=15)
    by_name = {task.name: task for task in result.tasks}
    assert {name: task.margin for name, task in by_name.items()} == {
        "quiz": 30,
        "chat": 30,
        "wikitext": None,
        "all tasks": 15,
    }
    assert by_name["all tasks"].items == by_name["quiz"].items + by_name["chat"].items
    assert by_name["chat"].baseline.value == 100
    before, after = (own["bits_per_byte"] for own in by_name["wikitext"].metrics.values())
    assert before != after == pytest.approx(before, rel=0.01)
    assert (result.verdict, result.guards[-1].name) == ("PASS", "answer length in chat")

    alone = evaluate(int8, gate=small_gate, tasks="wikitext", data_dir=tmp_path / "data")
    assert (alone.verdict, alone.reasons) == ("INCONCLUSIVE", ["No task is right or wrong, and a PASS needs one."])


def test_a_task_that_the_baseline_cannot_do_is_refused_or_left_out(int8, base, small_gate, quiz, tmp_path):
    hard = write_rows(tmp_path / "hard.jsonl", choice_rows(base, 120, seed=3, pick=min))
    with pytest.raises(GateError, match=r"hard cannot judge this model: the baseline got 0 of 100 .* chance \(25%\)"):
        evaluate(int8, gate=small_gate, tasks=[quiz, hard])
    result = evaluate(int8, gate=small_gate, optional_tasks=[hard])
    assert (result.verdict, list(result.plan["tasks"]), list(result.plan["left_out"])) == ("PASS", ["quiz"], ["hard"])


def test_results_are_cached_by_fingerprint(int8, damaged, base, small_gate, loads):
    first = evaluate(int8, gate=small_gate)
    loads.clear()
    assert evaluate(int8, gate=small_gate) == first
    assert loads == []
    assert evaluate(damaged, base, gate=small_gate).verdict == "FAIL"
    assert loads == [str(damaged)]
    assert evaluate(int8, gate=small_gate, use_cache=False, threads=1, spec_method="none") == first
    assert str(base) in loads


def test_an_interrupted_run_resumes_and_is_on_the_record(int8, small_gate, monkeypatch):
    asked, put, score = [], Store.put, SpecserveLM._loglikelihood_tokens

    def put_until_interrupted(store, key, value):
        if len(asked) == 2 and next(allowance, None) is None:
            raise KeyboardInterrupt
        put(store, key, value)

    allowance = iter(range(150))
    monkeypatch.setattr(stage, "_STAY", 0)
    monkeypatch.setattr(SpecserveLM, "_loglikelihood_tokens", lambda m, r, **_: asked.append(len(r)) or score(m, r))
    with monkeypatch.context() as patch:
        patch.setattr(Store, "put", put_until_interrupted)
        assert run("eval", int8, "--gate", small_gate).exit_code == 130
    assert [entry["verdict"] for entry in read_runs(int8 / RECORD_FILE)] == [None]
    resumed = evaluate(int8, gate=small_gate)
    assert asked == [400, 400, 250]
    assert resumed == evaluate(int8, gate=small_gate, use_cache=False)
    assert [entry["verdict"] for entry in read_runs(int8 / RECORD_FILE)] == ["PASS"]


def test_only_one_model_is_in_memory_at_a_time(int8, small_gate, monkeypatch):
    runners, start = [], stage.start_engine

    def start_alone(config):
        assert not any(runner() for runner in runners)
        engine = start(config)
        runners.append(weakref.ref(engine.runner))
        return engine

    monkeypatch.setattr(stage, "start_engine", start_alone)
    monkeypatch.setattr(stage, "_STAY", 0)
    evaluate(int8, gate=small_gate, margin=1)
    assert len(runners) >= 6
    assert not any(runner() for runner in runners)


@pytest.mark.parametrize("change", ["vocabulary", "template", "bos"])
def test_models_that_get_different_prompts_are_an_error(base, small_gate, tmp_path, change):
    folder = linked_copy(base, tmp_path / "other")
    tokenizer = (
        byte_level_tokenizer("some other words altogether") if change == "vocabulary" else byte_level_tokenizer()
    )
    tokenizer.chat_template = TEMPLATE + " " * (change == "template")
    for path in [*folder.glob("tokenizer*"), *folder.glob("chat_template*")]:
        path.unlink()
    tokenizer.save_pretrained(folder)
    edit_json(folder / "tokenizer_config.json", add_bos_token=change == "bos")
    with pytest.raises(GateError, match="get different prompts"):
        evaluate(folder, base, gate=small_gate)


def test_an_original_that_changed_or_is_gone_is_not_taken_for_the_baseline(int8, damaged, small_gate, tmp_path):
    record = int8 / "specserve_quantization.json"
    for model, message in [(damaged, "has changed since"), (tmp_path / "gone", "cannot open the model")]:
        edit_json(record, source=json.loads(record.read_text())["source"] | {"model": str(model)})
        with pytest.raises(GateError, match=f"{message}.*give --baseline"):
            evaluate(int8, gate=small_gate)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--margin", "0"], "margin (in points) must be a number from 0.01 to 49"),
        (["--margin", "nan"], "margin (in points) must be a number"),
        (["--tasks", "missing.csv"], "cannot read missing.csv"),
        (["--tasks", "arc_easy", "--data-dir", "."], "has no folder arc_easy"),
        (["--baseline", "./nowhere"], "is not a folder"),
        (["--baseline", "int8"], "cannot be its own baseline"),
        (["-o", "result.pdf"], "cannot tell the format"),
        (["--record", "int8/config.json"], "cannot read int8/config.json as a gate record"),
        (["--record", "int8/config.json/record.json"], "cannot write the gate record"),
    ],
)
def test_errors_exit_with_2_before_a_model_loads(int8, small_gate, loads, monkeypatch, arguments, message):
    monkeypatch.chdir(int8.parent)
    config = (int8 / "config.json").read_bytes()
    ended = run("eval", int8, "--gate", small_gate, *arguments)
    assert (ended.exit_code, loads) == (2, [])
    assert message in ended.stderr
    assert (int8 / "config.json").read_bytes() == config


def test_a_crash_is_not_taken_for_a_fail(int8, small_gate, monkeypatch):
    monkeypatch.setattr(stage, "start_engine", lambda config: 1 / 0)
    assert run("eval", int8, "--gate", small_gate).exit_code == 2


def test_a_damaged_cache_is_named(int8, small_gate, tmp_path):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/responses-v1.sqlite").write_text("not a database, but long enough to be read as one" * 9)
    with pytest.raises(GateError, match=r"cannot use the cache .*responses-v1\.sqlite"):
        evaluate(int8, gate=small_gate)


def test_quantize_and_gate_in_one_command(base, small_gate, tmp_path):
    command = ["quantize", base, "--method", "int8", "--out", tmp_path / "out"]
    assert run(*command, "--gate", small_gate, "--tasks", "missing.csv").exit_code == 2
    assert "--margin needs --gate" in run(*command, "--margin", 3).stderr
    assert not (tmp_path / "out").exists()
    assert run(*command, "--gate", small_gate).exit_code == 0
    assert read_runs(tmp_path / "out" / RECORD_FILE)[0]["verdict"] == "PASS"
    assert run(*command, "--overwrite", "--gate", small_gate, "--max-items", 20).exit_code == 3
