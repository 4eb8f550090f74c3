"""Calibration and the KL guard on recorded traffic, and the guard on other text of the user's."""

import json
import shutil

import pytest
import torch

from specserve import GateError, compare, evaluate, quantize
from specserve.checkpoint.workspace import Workspace
from specserve.models.checkpoint import Checkpoint
from specserve.quantization.calibration import read_calibration
from specserve_eval.own_text import OwnText
from specserve_eval.record import RECORD_FILE, read_runs
from specserve_eval.reports import tables
from tests.gate.conftest import run
from tests.server.test_tools import TOOLS
from tests.support.servers import MODEL_NAME, running_server, wait_until
from tests.support.tiny_models import edit_tensors, linked_copy
from tests.support.traffic import chat_record, stored, write_traffic

CALIBRATION = {"method": "gptq", "num_samples": 2, "seq_len": 32, "use_tqdm": False}


def chats(numbers):
    return [chat_record(f"question {number}", f"the answer is {number}") for number in numbers]


@pytest.fixture(scope="module")
def checkpoint(base):
    return Checkpoint(str(base))


def excerpts(checkpoint, source, count=32, context=512):
    found = OwnText.read(str(source), count, checkpoint, context).excerpts
    return [tuple(checkpoint.tokenizer.decode(list(part)) for part in excerpt) for excerpt in found]


@pytest.mark.slow
def test_a_servers_traffic_calibrates_and_gates_a_variant(base, small_gate, tmp_path):
    folder, out = tmp_path / "traffic", tmp_path / "variant"
    with running_server(base, "--record-traffic", folder, "--traffic-max-requests", 12) as server:
        fields = {"model": MODEL_NAME, "extra_body": {"ignore_eos": True}}
        with server.client.completions.create(
            prompt="cancelled", max_tokens=480, n=64, stream=True, **fields
        ) as stream:
            next(stream)
        wait_until(lambda: "status=499" in server.log())
        replies = {}
        for number in range(20):
            messages = [{"role": "user", "content": f"question {number}"}]
            stream = server.client.chat.completions.create(messages=messages, max_tokens=24, stream=True, **fields)
            replies[f"question {number}"] = "".join(chunk.choices[0].delta.content or "" for chunk in stream)
            if number == 5:
                wait_until(lambda: sum("messages" in one["request"] for one in stored(folder)) == 6)
                assert len(stored(folder)) == 6
        second = run("serve", base, "--port", 0, "--record-traffic", folder)
        assert (second.exit_code, "another server records its traffic" in second.stderr) == (2, True)

        flags = ["--method", "int8", "--kv-cache-dtype", "fp8", "--num-samples", 2, "--seq-len", 32]
        result = run(
            *("quantize", base, "--out", out, *flags),
            *("--calibration", folder, "--gate", small_gate, "--guard-text", folder),
        )
        assert server.log().count("Storing users' prompts and replies") == 1
    assert result.exit_code == 0, result.output
    kept = {one["request"]["messages"][0]["content"]: one["reply"]["content"] for one in stored(folder)}
    assert len(kept) == 12 and kept.items() <= replies.items()
    calibration = json.loads((out / "specserve_quantization.json").read_text())["calibration"]
    assert (calibration["source"], calibration["shape"]) == (str(folder), [2, 32])
    (entry,) = read_runs(out / RECORD_FILE)
    guard = entry["guards"][2]
    assert (guard["name"], guard["verdict"], entry["plan"]["guard_text"]["samples"]) == ("KL on traffic", "PASS", 12)
    assert guard["estimate"]["value"] > 0 and entry["flags"][-2:] == ["--guard-text", str(folder)]
    assert "question" not in (out / RECORD_FILE).read_text()


def test_calibration_takes_the_end_of_each_request_as_the_server_renders_it(checkpoint, tmp_path):
    reply = {"content": "", "tool_calls": [{"name": "weather", "arguments": '{"city": "Oslo"}'}]}
    write_traffic(tmp_path, [chat_record("Rain?", reply, tools=TOOLS, include_reasoning=False)])
    (whole,) = map(checkpoint.tokenizer.decode, read_calibration(str(tmp_path), checkpoint, 1, 2000).tolist())
    assert whole.startswith("<s>system: You can call these functions:")
    assert whole.endswith("<s>user: Rain?</s><s>assistant: [weather Oslo]</s>")
    write_traffic(tmp_path, [chat_record("x" * 999, " short")])
    ends = {*map(checkpoint.tokenizer.decode, read_calibration(str(tmp_path), checkpoint, 9, 6).tolist())}
    assert ends == {"Oslo]</s>", " short"}


def test_a_request_that_the_template_refuses_is_left_out(checkpoint, tmp_path, caplog):
    write_traffic(tmp_path, [*chats(range(4)), chat_record("a", "b", chat_template_kwargs={"tokenize": True})])
    assert len(excerpts(checkpoint, tmp_path)) == 4
    assert "requests that this model cannot take" in caplog.text


def test_a_quantization_resumes_on_its_own_tokens_after_the_folder_has_changed(base, checkpoint, tmp_path, monkeypatch):
    folder = write_traffic(tmp_path / "traffic", chats(range(4)))
    before = read_calibration(str(folder), checkpoint, 2, 32)
    whole = quantize(base, tmp_path / "whole", calibration=folder, **CALIBRATION).path
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Workspace, "clear_staging", lambda self: 1 / 0)
        quantize(base, tmp_path / "out", calibration=folder, **CALIBRATION)
    assert (tmp_path / "out/.unfinished/text.safetensors").stat().st_mode & 0o077 == 0
    write_traffic(folder, chats(range(100, 140)))
    assert not torch.equal(read_calibration(str(folder), checkpoint, 2, 32), before)
    resumed = quantize(base, tmp_path / "out", calibration=folder, **CALIBRATION).path
    assert (resumed / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    records = [json.loads((path / "specserve_quantization.json").read_text()) for path in (whole, resumed)]
    assert records[0]["calibration"] == records[1]["calibration"]


def test_the_guard_scores_replies_and_texts_and_leaves_open_chats_to_the_baseline(checkpoint, tmp_path):
    question = {"role": "user", "content": "Why?"}
    rows = [
        *["plain", "plain", {"prompt": "one ", "completion": "two"}],
        {"messages": [question, {"role": "assistant", "content": "So."}]},
        {"messages": [question], "chat_template_kwargs": {"speaker": "owl"}},
    ]
    (path := tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    found = excerpts(checkpoint, path)
    assert set(found) == {
        *[("p", "lain"), ("one ", "two")],
        *[("<s>user: Why?</s><s>assistant:", " So.</s>"), ("<s>user: Why?</s><s>owl:", "")],
    }
    path.write_text("\r\n\r\n".join(map(json.dumps, rows[::-1])), encoding="utf-8-sig")
    assert excerpts(checkpoint, path) == found
    assert ("tant:", " So.") in excerpts(checkpoint, path, context=9)


def test_the_guard_does_not_take_the_requests_that_calibration_takes(checkpoint, tmp_path):
    write_traffic(tmp_path, chats(range(10, 30)))
    calibrated = checkpoint.tokenizer.decode(read_calibration(str(tmp_path), checkpoint, 4, 100).flatten().tolist())
    replies = [reply for _, reply in excerpts(checkpoint, tmp_path, count=10)]
    assert len(replies) == 10 and calibrated.count("the answer is") >= 7
    assert not any(reply in calibrated for reply in replies)


def test_harm_that_shows_only_on_the_users_text_fails_the_gate(base, checkpoint, small_gate, tmp_path):
    rare = checkpoint.tokenizer.encode("~^", False)
    damaged = linked_copy(base, tmp_path / "damaged")
    edit_tensors(damaged, lambda tensors: [tensors["model.embed_tokens.weight"][token].neg_() for token in rare])
    assert evaluate(damaged, base, gate=small_gate).verdict == "PASS"
    folder = write_traffic(tmp_path / "logs", [chat_record(f"draw {number}", "~^~~^" * 4) for number in range(6)])
    result = evaluate(damaged, base, gate=small_gate, guard_text=folder)
    assert [guard.verdict for guard in result.guards] == ["PASS", "PASS", "FAIL"]
    assert result.verdict == "FAIL" and "The KL on logs guard tripped" in result.reasons[0]


def test_the_plan_is_bound_to_the_text_and_not_to_its_place(int8, small_gate, tmp_path, loads):
    folder = write_traffic(tmp_path / "traffic", chats(range(6)))
    first = evaluate(int8, gate=small_gate, guard_text=folder)
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "cache").glob("responses*"))
    loads.clear()
    copied = evaluate(int8, gate=small_gate, guard_text=shutil.copytree(folder, tmp_path / "copy" / "traffic"))
    assert (copied.plan, copied.guards, loads) == (first.plan, first.guards, [])

    write_traffic(folder, chats(range(6, 9)))
    changed = evaluate(int8, gate=small_gate, guard_text=folder)
    assert changed.guards[:2] == first.guards[:2] and changed.guards[2] != first.guards[2]
    assert [entry["plan"]["id"] for entry in read_runs(int8 / RECORD_FILE)] == [first.plan["id"], changed.plan["id"]]
    assert changed.guards == evaluate(int8, gate=small_gate, guard_text=folder, use_cache=False).guards


def test_a_comparison_times_recorded_prompts_and_shows_the_kl_on_open_chats(base, _int8, small_gate, tmp_path):
    folder = write_traffic(tmp_path / "traffic", chats(range(1)))
    rows = (json.dumps([{"role": "user", "content": f"question {number}"}]) for number in range(4))
    (tmp_path / "open.jsonl").write_text("\n".join(rows))
    (gate := tmp_path / "gate.yaml").write_text(f"{small_gate.read_text()}guard-text: open.jsonl\n")
    settings = {"tasks": [small_gate.with_name("quiz.jsonl")], "max_items": 100, "rounds": 1}
    comparison = compare(base, [_int8], gate=gate, prompts=folder, **settings)
    overview, guard = tables.of_comparison(comparison)[0], comparison.variants[0].gate.guards[2]
    assert (overview.headings[3], overview.rows[1][3]) == ("KL on open.jsonl", tables.guard_figure(guard))
    assert guard.estimate.value > 0 and comparison.baseline.speeds[0].workload == "traffic"


def test_unfit_text_is_refused_before_the_slow_part(base, int8, small_gate, tmp_path, loads):
    folder = write_traffic(tmp_path / "traffic", chats([1, 1, 1, 2, 3]))
    with pytest.raises(GateError, match=r"at least 4 different texts, and .*traffic has 3"):
        evaluate(int8, gate=small_gate, guard_text=folder)
    result = run("quantize", base, "--out", tmp_path / "out", "--gate", small_gate, "--guard-text", folder)
    assert (result.exit_code, (tmp_path / "out").exists(), loads) == (2, False, [])
