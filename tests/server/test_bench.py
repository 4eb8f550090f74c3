import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise

import pytest
from typer.testing import CliRunner

from specserve import ConfigError
from specserve.bench import speculation_table
from specserve.bench.measurements import Run, Timing, measure
from specserve.bench.prompt_file import as_chat, read_prompts
from specserve.bench.workloads import SPEC_BENCH, Workload, standard_workload
from specserve.cli import app
from tests.support.servers import drafted_at_4_bits, free_port
from tests.support.tiny_models import save_tiny_model


def bench(*arguments):
    return CliRunner().invoke(app, ["bench", *map(str, arguments)])


def test_a_server_and_the_in_process_engine_count_the_same(server, smol_135m, tmp_path):
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("Count to twenty.\nName the planets.\n")
    # One at a time, or lookup would see who ends first.
    common = ["--prompts", prompts, "--max-tokens", 12, "--ignore-eos", "--json"]
    remote, local = (
        json.loads(bench(*target, *common).stdout)["results"][0]
        for target in (["--url", f"{server.url}/v1/"], [smol_135m, *drafted_at_4_bits(smol_135m)])
    )
    for name in ("requests", "prompt_tokens", "output_tokens", "tokens_per_step", "cache_emptied", "drafters"):
        assert remote[name] == local[name]
    assert remote["output_tokens"] == 24
    assert remote["tokens_per_step"] > 1.5
    assert 0 < remote["ttft_p50"] < remote["latency_p50"] <= remote["latency_p99"] <= remote["seconds"]


def test_the_agent_workload_is_one_growing_conversation_whose_edits_apply():
    prompts = standard_workload("agent").prompts
    assert len(prompts) == 8
    assert all(later[: len(earlier)] == earlier for earlier, later in pairwise(prompts))
    assert {prompt[-1]["role"] for prompt in prompts} == {"user"}
    texts = [message["content"] for message in prompts[-1]]
    calls = [json.loads(text[11:-12])["arguments"] for text in texts if text.startswith("<tool_call>")]
    source = next(call["text"] for call in calls if "text" in call)
    for edit in (call for call in calls if "old" in call):
        assert source.count(edit["old"]) == 1
        source = source.replace(edit["old"], edit["new"])
    exec(source, module := {"__name__": __name__})
    assert module["Basket"]([module["Item"]("tea", 3.33, 3)]).total(0.15) == 8.49


def test_the_table_and_the_standard_workloads(tiny):
    result = bench(tiny, "--max-tokens", 2, "--ignore-eos", "--workload", "chat")
    assert ["chat", "20"] in [line.split()[:2] for line in result.stdout.splitlines()]
    shapes = [(len(w.prompts), w.max_tokens, w.concurrency) for w in map(standard_workload, ("chat", "edit", "load"))]
    assert shapes == [(10, 96, 1), (3, 160, 1), (20, 100, 20)]


def test_figures_from_known_timings():
    class Fixed:
        def run(self, workload):
            return Run([Timing(10, 11, 14, 5, 30), Timing(12, 15, 20, 5, 20)], accepted_tokens=30)

        def forget_prefixes(self):
            return True

    result = measure(Fixed(), Workload("fixed", [], 1, 2))
    assert (result.tokens_per_second, result.ttft_p50, result.latency_p50, result.tokens_per_step) == (5, 2, 6, 2.5)
    assert result.latency_p99 == pytest.approx(7.96)


class OtherServer(BaseHTTPRequestHandler):
    """Has the chat route alone, and wants a key."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if self.path != "/v1/chat/completions" or self.headers["Authorization"] != "Bearer key":
            return self.send_error(401)
        self.send_response(200)
        self.end_headers()
        chunks = [{"choices": [{"delta": {"content": "a"}}]}, {"usage": {"prompt_tokens": 1, "completion_tokens": 7}}]
        return self.wfile.write("".join(f": ping\r\ndata:{json.dumps(chunk)}\r\n\r\n" for chunk in chunks).encode())


def test_another_kind_of_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), OtherServer) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        arguments = ["[bold]name", "--url", f"http://127.0.0.1:{other.server_port}", "--workload", "edit"]
        accepted, refused = bench(*arguments, "--api-key", "key"), bench(*arguments)
        other.shutdown()
    assert all(text in accepted.stdout for text in ("[bold]name", " 21 ", "n/a", "restart it"))
    assert (refused.exit_code, "answered 401" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a model"),
        (["--url", f"http://127.0.0.1:{free_port()}"], "cannot talk to"),
        (["--url", "127.0.0.1:1"], "must start with http"),
        (["--url", "http://127.0.0.1:1", "--spec-tokens", 1], "--spec-tokens sets up the in-process engine"),
        (["m", "--workload", "chats"], "did you mean chat"),
        (["m", "--prompts", "absent.txt"], "cannot read absent.txt"),
    ],
    ids=range(6),
)
def test_mistakes_end_with_one_line(arguments, message):
    result = bench(*arguments)
    assert result.exit_code == 2
    assert message in result.stderr


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "Où?\n\n  Two\u2028lines \n"),
        ("p.JSONL", '{"Prompt": "Où?"}\n\n{"messages": [{"role": " User", "content": "Two\u2028lines"}]}'),
        ("p.json", '["Où?",\n {"turns": ["Two\u2028lines", "More"]}]'),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-8", "\r")])
def test_prompt_files_as_people_save_them(tmp_path, name, text, encoding, newline):
    (tmp_path / name).write_text(text, encoding=encoding, newline=newline)
    assert read_prompts(tmp_path / name) == [as_chat("Où?"), as_chat("Two\u2028lines")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b"\n \n", "no prompts"),
        ("p.txt", "Où".encode("utf-16"), "UTF-8"),
        ("p.txt", "Hi".encode("utf-16-le"), "UTF-8"),
        ("p.jsonl", b'"a"\n{"prompt": ', "line 2 is not valid JSON"),
        ("p.jsonl", b'{"question": "a"}', 'line 1 needs a non-empty "prompt"'),
        ("p.json", b"[" * 100_000, "not valid JSON"),
        ("p.jsonl", b'{"messages": [{"role": "human"}]}', "line 1 has a message whose role is 'human'"),
        ("p.csv", b"prompt\na", "is a table"),
    ],
    ids=range(8),
)
def test_a_bad_prompt_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_prompts(tmp_path / name)


def test_workloads_from_a_data_folder(tmp_path):
    for name, rows in {
        "spec_bench/question.jsonl": [{"category": "summarization", "turns": ["Summarize: " + "word " * 300]}] * 21,
        "humaneval/prompts.jsonl": [{"prompt": f"def f{size}():\n".ljust(size, "#")} for size in (449, 450, 500, 600)],
    }.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    assert [chat[0]["content"].count("word") for chat in standard_workload("load", tmp_path).prompts] == [140] * 20
    assert "`f450` to `f450_v2`" in standard_workload("edit", tmp_path).prompts[0][0]["content"]
    with pytest.raises(ConfigError, match="writing"):
        standard_workload("chat", tmp_path)


def test_the_gain_is_measured_beside_a_plain_run_and_acceptance_shown_by_drafter(tiny):
    flags = [tiny, "--spec-model", tiny, "--spec-tokens", 2, "--workload", "chat", "--requests", 2, "--max-tokens", 9]
    (result,) = json.loads(bench(*flags, "--ignore-eos", "--versus-plain", "--json").stdout)["results"]
    (drafter,) = result["drafters"]
    assert (result["requests"], drafter["name"], len(drafter["drafted"])) == (2, "draft_model", 2)
    assert result["tokens_per_step"] == 18 / (18 - sum(drafter["accepted"])) > 1
    assert result["measured_gain"] > 0
    assert "draft_model" in bench(*flags).stdout


def test_spec_bench_is_a_workload_for_each_category(tiny, tmp_path):
    (tmp_path / "spec_bench").mkdir()
    categories = ["writing", "writing", "coding", *SPEC_BENCH[1:]]
    lines = [json.dumps({"category": name, "turns": [name]}) for name in categories]
    (tmp_path / "spec_bench" / "question.jsonl").write_text("\n".join(lines))
    report = bench(tiny, "--workload", "spec_bench", "--data-dir", tmp_path, "--max-tokens", 1, "--json")
    assert [result["workload"] for result in json.loads(report.stdout)["results"]] == list(SPEC_BENCH)
    assert [turn["content"] for (turn,) in standard_workload("mt_bench", tmp_path).prompts][:2] == ["writing", "coding"]
    assert "needs the data_dir" in bench(tiny, "--workload", "rag").stderr


def test_the_speculation_table_has_every_condition(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(speculation_table, "LONG_CONTEXT", 50)
    monkeypatch.setattr(speculation_table, "REPLY", 4)
    model = str(save_tiny_model(tmp_path, max_position_embeddings=2048))
    speculation_table.main([model, model, "--pinned", "2", "--repeats", "1"])
    lines = capsys.readouterr().out.splitlines()[1:]
    assert len(lines) == 10
    assert all(float(figure) > 0 for line in lines for figure in line.split()[-3:])
