"""`serve --require-gate`."""

import json
import logging
import shlex

import pytest

from specserve import GateError, evaluate, train_draft
from specserve.config.engine import EngineConfig
from specserve_eval.admission import admit
from specserve_eval.record import RECORD_FILE, read_runs, record_path
from tests.gate.conftest import flip_a_bit, run
from tests.support.quizzes import choice_rows, write_rows
from tests.support.servers import running_server
from tests.support.tiny_models import edit_json


def check(folder, record=None, **settings):
    return admit(EngineConfig(str(folder), **settings), record, None)


def gauges(server):
    found = [sample for sample in server.samples() if sample.name.startswith("specserve:gate_")]
    return {sample.name.split("_")[1]: (sample.value, sample.labels.get("reason")) for sample in found}


def test_a_pass_lets_the_server_start(passed):
    with running_server(passed, "--require-gate", "--max-model-len", 64) as server:
        assert gauges(server) == {"passed": (1, None), "overridden": (0, "")}
        assert "Gate: PASS on quiz at a margin of 10 points" in server.log()


def test_a_drafter_that_is_trained_into_the_folder_keeps_the_pass_and_is_served(passed):
    before = check(passed)
    drafter = train_draft(passed, passed, time=1, use_tqdm=False, threads=1).path
    edit_json(drafter / "specserve_drafter.json", is_default=True)  # a tiny model gains nothing
    assert check(passed).plan == before.plan
    with running_server(passed, "--require-gate", "--max-model-len", 64) as server:
        assert gauges(server)["passed"] == (1, None)
        assert f"the eagle3 head {drafter}" in server.log()


def test_an_override_is_logged_and_shown(passed):
    flip_a_bit(passed)
    reason = 'ticket 7: "urgent" \\ {x="1"} 1'
    with running_server(passed, "--require-gate", "--override-gate", reason) as server:
        assert gauges(server) == {"passed": (0, None), "overridden": (1, reason)}
        assert f"overridden, for the reason {reason!r}" in server.log()


def test_a_refusal_ends_with_its_cause_and_a_command_that_mends_it(passed):
    ended = run("serve", passed, "--require-gate", "--kv-cache-dtype", "fp8")
    cause, advice = ended.stderr.splitlines()[-2:]
    assert ended.exit_code == 2
    assert cause.endswith("kv_cache_dtype was bfloat16 and is now float8_e4m3fn")
    assert run(*shlex.split(advice.split("`")[1])[1:], "--margin", 25).exit_code == 0
    assert check(passed, kv_cache_dtype="fp8").plan != check(passed).plan


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (flip_a_bit, "the weights changed"),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=1e-3), "the config changed"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", add_bos_token=True), "the tokenizer changed"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"), "the chat template changed"),
        (
            lambda folder: edit_json(folder / "generation_config.json", eos_token_id=9),
            "end_tokens was 2 and is now 2 9",
        ),
        (lambda folder: (folder / RECORD_FILE).unlink(), "there is no record"),
        (lambda folder: (folder / RECORD_FILE).write_text('{"version": 1, "ru'), "cannot read .* as a gate record"),
        (lambda folder: edit_json(folder / RECORD_FILE, runs=[{"verdict": "PASS"}]), "not laid out as one"),
        (lambda folder: edit_json(folder / RECORD_FILE, version=2), "has version 2; this release reads version 1"),
        (lambda folder: edit_json(folder / RECORD_FILE, runs=[]), "no finished gate run"),
    ],
)
def test_a_change_to_the_checkpoint_or_the_record_is_refused(passed, edit, message):
    edit(passed)
    with pytest.raises(GateError, match=message):
        check(passed)


@pytest.mark.parametrize(
    "settings", [{"dtype": "float32"}, {"kv_cache_dtype": "fp8_e5m2"}, {"quantize_activations": False}]
)
def test_a_setting_that_changes_numbers_is_refused(passed, settings):
    with pytest.raises(GateError, match=r" was .* and is now "):
        check(passed, **settings)


def test_a_pass_of_the_original_does_not_cover_quantizing_at_load(base, small_gate, tmp_path):
    evaluate(base, base, gate=small_gate, record=tmp_path)
    assert check(base, str(tmp_path), quantize_activations=False).plan
    with pytest.raises(GateError, match=r"quantization_at_load was none and is now rtn(.|\n)*--quantization rtn"):
        check(base, str(tmp_path), quantization="rtn")


def test_what_changes_no_bit_voids_no_pass(passed):
    for path in (passed / "config.json", passed / RECORD_FILE):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=8), encoding="utf-8-sig", newline="\r\n")
    (passed / "README.md").write_text("notes")
    settings = {
        "block_size": 32,
        "spec_method": "none",
        "threads": 1,
        "dtype": "bfloat16",
        "kv_cache_dtype": "bfloat16",
    }
    assert check(passed, **settings, quantization="compressed-tensors").plan


def test_another_backend_holds_with_a_notice_unless_it_rounds_activations_differently(passed, caplog):
    runs = json.loads((passed / RECORD_FILE).read_text())["runs"]
    runs[0]["candidate"]["backend"] = "cuda sm_90"
    edit_json(passed / RECORD_FILE, runs=runs)
    assert check(passed).plan
    assert "made on another backend (cuda sm_90" in caplog.text
    runs[0]["candidate"]["parts"]["activation_quantization"] = "none"
    edit_json(passed / RECORD_FILE, runs=runs)
    with pytest.raises(GateError, match="activation_quantization was none and is now integers on cpu"):
        check(passed)
    assert check(passed, quantize_activations=False).plan


def test_the_number_of_ranks_counts_as_part_of_the_backend(passed, caplog):
    alone, shared = check(passed), check(passed, tensor_parallel_size=2)
    assert (shared.plan, shared.identity.fingerprint) == (alone.plan, alone.identity.fingerprint)
    assert f"another backend ({alone.identity.backend}, not {alone.identity.backend}, tp 2)" in caplog.text

    def judged(backend, verdict):
        return run | {"candidate": run["candidate"] | {"backend": backend}, "verdict": verdict}

    (run,) = read_runs(passed / RECORD_FILE)
    runs = [judged(alone.identity.backend, "FAIL"), judged("cuda sm_90", "PASS")]
    edit_json(passed / RECORD_FILE, runs=runs)
    with pytest.raises(GateError, match=r"(?s)its latest verdict is FAIL.* --tensor-parallel-size 2`"):
        check(passed, tensor_parallel_size=2)
    edit_json(passed / RECORD_FILE, runs=[*runs, judged(shared.identity.backend, "PASS")])
    assert check(passed, tensor_parallel_size=2).plan
    with pytest.raises(GateError, match="its latest verdict is FAIL"):
        check(passed)


def test_the_latest_verdict_decides_and_earlier_ones_are_told(passed, small_gate, caplog):
    caplog.set_level(logging.WARNING)
    evaluate(passed, gate=small_gate, max_kl=0)
    with pytest.raises(GateError, match=r"its latest verdict is FAIL .* The KL guard tripped"):
        check(passed)
    evaluate(passed, gate=small_gate, margin=20)
    assert check(passed).plan
    assert "An earlier plan gave FAIL" in caplog.text
    assert len(json.loads((passed / RECORD_FILE).read_text())["runs"]) == 3


def test_the_flags(base, tmp_path):
    config = tmp_path / "serve.yaml"
    config.write_text("Require-Gate: true\n")
    assert "there is no record" in run("serve", base, "--config", config).stderr
    assert "there is no record" in run("serve", base, "--gate-record", tmp_path / "none.json").stderr
    for reason in (" ", "two\nlines", "x" * 501):
        assert "needs a reason" in run("serve", base, "--require-gate", "--override-gate", reason).stderr


def test_a_hub_ids_record_lies_in_the_cache(tmp_path):
    assert record_path("org/name", None) == tmp_path / "cache/records/org%2Fname.json"


def test_a_variant_that_failed_cannot_pass_against_itself(damaged, base, small_gate):
    assert evaluate(damaged, base, gate=small_gate).verdict == "FAIL"
    edit_json(damaged / "config.json", note="any change")
    assert evaluate(damaged, damaged, gate=small_gate, tasks=[own_quiz(damaged)]).verdict == "PASS"
    with pytest.raises(GateError, match=f"the config changed\n.*--baseline {base} --gate {small_gate}`"):
        check(damaged)


def own_quiz(model):
    return write_rows(model.parent / "own.jsonl", choice_rows(model, 100))


def test_a_pass_elsewhere_neither_erases_nor_beats_a_fail_here(passed, small_gate):
    runs = json.loads((passed / RECORD_FILE).read_text())["runs"]
    edit_json(passed / RECORD_FILE, runs=[runs[0] | {"verdict": "FAIL"}])
    assert evaluate(passed, gate=small_gate, cpu_isa="portable").plan == runs[0]["plan"]
    assert [entry["verdict"] for entry in read_runs(passed / RECORD_FILE)] == ["FAIL", "PASS"]
    assert check(passed, cpu_isa="portable").plan
    if runs[0]["candidate"]["backend"] != "cpu portable":
        with pytest.raises(GateError, match="its latest verdict is FAIL"):
            check(passed)


def test_serving_past_a_context_that_cut_the_guards_short_is_told(passed, small_gate, caplog):
    check(passed)
    assert "saw no text" not in caplog.text
    evaluate(passed, gate=small_gate, max_model_len=64)
    check(passed)
    assert "The gate saw no text over 64 tokens, and this serves 512" in caplog.text
