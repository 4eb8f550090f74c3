"""From a BF16 model to a promoted variant, on real Ray."""

import json
import os
import signal

import psutil
import pytest
from typer.testing import CliRunner

from specserve import evaluate, quantize
from specserve.cli import app
from tests.support.deployments import rollout, status, steady_load
from tests.support.quizzes import choice_rows, write_rows
from tests.support.servers import running_server, wait_until
from tests.support.tiny_models import save_tiny_model
from tests.support.traffic import stored

RULES = {"steps": [10], "step-seconds": 0, "step-requests": 30, "max-slowdown": 1000}


@pytest.mark.slow
def test_a_gated_variant_is_promoted_under_load_and_a_killed_replica_changes_no_byte(tmp_path, monkeypatch, tiny_heads):
    monkeypatch.setenv("SPECSERVE_ADMIN_KEY", "admin")
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path / "cache"))
    base = save_tiny_model(tmp_path / "base", spread=0.1, intermediate_size=128, max_position_embeddings=8192)
    int8 = quantize(base, tmp_path / "int8", method="int8", use_tqdm=False).path
    (file := tmp_path / "deploy.yaml").write_text(
        json.dumps({"models": {"chat": {"model": str(base), "rollout": RULES}}})
    )
    with running_server(file, "--record-traffic", tmp_path / "traffic", command="deploy", is_forked=False) as server:
        assert server.http.get("/admin/rollouts").status_code == 401
        with steady_load(server, pause=0.05) as answers:
            refusal = rollout(server, "start", "chat", int8)
            assert (refusal.exit_code, "the gate refuses" in refusal.stderr) == (2, True)
            quiz = write_rows(tmp_path / "quiz.jsonl", choice_rows(base, 400))
            assert evaluate(int8, tasks=[quiz], margin=10, guard_prompts=6, long_document_tokens=128).verdict == "PASS"
            assert set(answers) == {"base"}
            assert rollout(server, "start", "chat", int8).exit_code == 0
            wait_until(lambda: answers[-10:] == ["int8"] * 10)
        during = answers[answers.index("int8") : len(answers) - answers[::-1].index("base")]
        assert set(answers) == {"base", "int8"}
        assert 0.05 < during.count("int8") / len(during) < 0.2
        variants, events = status(server)
        assert (variants["int8"]["gate"], events) == ("PASS", ["refused", "started", "promoted"])
        assert psutil.Process(variants["int8"]["replicas"][0]["pid"]).nice() == os.nice(0)

        fields = {"model": "chat", "prompt": "a", "max_tokens": 2000, "seed": 1, "extra_body": {"ignore_eos": True}}
        stream = server.client.completions.create(stream=True, **fields)
        text = next(stream).choices[0].text
        # A drafter needs no gate, and the replica that replaces the killed one gets it too.
        assert CliRunner().invoke(app, ["drafter", "load", tiny_heads[0], "--url", server.url]).exit_code == 0
        os.kill(variants["int8"]["replicas"][0]["pid"], signal.SIGKILL)
        text += "".join(chunk.choices[0].text for chunk in stream)
        assert text == server.client.completions.create(**fields).choices[0].text
        assert server.metric("specserve:engine_restarts_total") == 1
        drafters = server.http.get("/admin/drafters", headers={"Authorization": "Bearer admin"}).json()["variants"]
        assert [engine["kind"] for one in drafters if one["variant"] == "int8" for engine in one["engines"]] == [
            "eagle3"
        ]
        now = status(server)[0]["int8"]
        assert (now["gate"], now["system_fingerprint"]) == ("PASS", variants["int8"]["system_fingerprint"])
        children = psutil.Process(server.process.pid).children(recursive=True)
    wait_until(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children), 20)
    assert server.process.returncode == 0
    records = stored(tmp_path / "traffic" / "chat")
    assert {one["system_fingerprint"].rpartition("-")[0] for one in records} == {"base", "int8"}
    assert [one["reply"]["content"] for one in records if one["request"]["prompt"] == "a"] == [text, text]
