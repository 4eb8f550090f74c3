"""`specserve drafter`, against a real server."""

import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest
from typer.testing import CliRunner

from specserve.cli import app
from tests.support.browsers import needs_browser, off_screen, open_page
from tests.support.servers import MODEL_NAME, running_server, wait_until

ADMIN = {"Authorization": "Bearer admin"}
HOSTILE = '<img src=x onerror="alert(1)">[b]\\'
SYSTEM = "the quick brown fox jumps over a lazy dog " * 5
# Or lookup would know every repeated reply, and leave nothing to the drafter.
NO_CORPUS = "--speculative-config", json.dumps({"suffix_decoding_corpus_tokens": 0})

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _admin_key(monkeypatch):
    monkeypatch.setenv("SPECSERVE_ADMIN_KEY", "admin")


def drafter(server, *words):
    return CliRunner().invoke(app, ["drafter", *map(str, words), "--url", server.url])


def periods(server):
    return json.loads(drafter(server, "status", "--json").stdout)["variants"][0]["drafters"]


def drafted(server, kind):
    counts = (one for one in server.samples() if one.name == "specserve:drafted_tokens_total")
    return sum(one.value for one in counts if one.labels["drafter"] == kind)


def read_stream(server, seed):
    fields = {"prompt": f"{SYSTEM}{seed}", "max_tokens": 150, "seed": seed, "temperature": 1, "logprobs": 1}
    stream = server.client.completions.create(model=MODEL_NAME, stream=True, extra_body={"ignore_eos": True}, **fields)
    chunks = [chunk.choices[0] for chunk in stream]
    logprobs = [logprob for one in chunks for logprob in one.logprobs.token_logprobs]
    return "".join(one.text for one in chunks), logprobs, chunks[-1].finish_reason


@contextmanager
def streaming(server, expected):
    """Each client repeats its request, and every reply must be the expected one."""

    def repeat(seed):
        for number in count():
            assert read_stream(server, seed) == expected[seed]
            if number and stopped.is_set():
                return

    stopped = threading.Event()
    with ThreadPoolExecutor(len(expected)) as pool:
        clients = [pool.submit(repeat, seed) for seed in range(len(expected))]
        try:
            yield
        finally:
            stopped.set()
    for client in clients:
        client.result()


def test_ten_swaps_under_streaming_load_lose_no_request_and_change_no_byte(tiny, tiny_heads, narrow_head):
    eagle3, dflash = (tiny_heads[0], "eagle3"), (tiny_heads[1], "dflash")
    narrow, model, own = (narrow_head, "eagle3"), (tiny, "draft_model"), ("--method=self", "self")
    with running_server(tiny, "--spec-tokens", 2, "--max-num-seqs", 3, *NO_CORPUS) as server:
        card = server.http.get("/v1/models").json()
        with streaming(server, [read_stream(server, seed) for seed in range(4)]):
            for argument, kind in [eagle3, narrow, model, model, dflash, own, narrow, dflash, model, eagle3]:
                wait_until(lambda: server.metric("num_requests_running") > 1)
                ended, before = drafter(server, "load", argument), drafted(server, kind)
                assert (ended.exit_code, "requests paused for" in ended.stdout) == (0, True), ended.output
                assert argument in ended.stdout or kind == "self"
                wait_until(lambda kind=kind, before=before: drafted(server, kind) > before, 20)
        assert server.metric("specserve:engine_restarts_total") == 0
        assert server.metric("generation_tokens_total") == 150 * server.metric("request_success_total")
        assert server.http.get("/v1/models").json() == card
        head, copy, *_ = periods(server)
        assert (head["kind"], copy["kind"], copy["until"]) == ("eagle3", "draft_model", head["since"])
        assert head["acceptance"] < 0.5 < copy["acceptance"]


def test_refusals_two_loads_at_once_and_crashes(tiny, tiny_heads, tmp_path, monkeypatch):
    def refusal(*words):
        ended = drafter(server, *words)
        assert (ended.exit_code, ended.stderr.count("\n")) == (2, 1), ended.output
        return ended.stderr

    def crash():
        restarts = server.metric("specserve:engine_restarts_total")
        server.engine_process().kill()
        wait_until(lambda: server.metric("specserve:engine_restarts_total") > restarts and server.health() == 200)

    def post(folder):
        return server.http.post("/admin/drafters", json={"drafter": folder}, headers=ADMIN)

    first, second = (shutil.copytree(head, tmp_path / name) for head, name in zip(tiny_heads, "ab", strict=True))
    flags = "--spec-tokens", 2, "--spec-model", first, *NO_CORPUS
    with running_server(tiny, *flags) as server, ThreadPoolExecutor(2) as pool:
        expected = [read_stream(server, 0)]
        assert server.http.post("/admin/drafters", json={"drafter": tiny}).status_code == 401
        assert post(5).status_code == 400
        assert "the old one stays: /nowhere is not a folder" in refusal("load", "/nowhere")
        assert "at most 4096 characters" in refusal("load", "~" + "x" * 5000)
        assert "has no variants" in refusal("load", tiny, "--variant", "b")
        assert "there is no model 'other'" in refusal("load", tiny, "--model", "other")
        assert [one["kind"] for one in periods(server)] == ["eagle3"]

        server.engine_process().send_signal(signal.SIGSTOP)
        loads = [pool.submit(post, tiny) for _ in range(2)]
        wait_until(lambda: any(load.done() for load in loads))
        crash()
        assert sorted(load.result().json()["error"]["message"][:30] for load in loads) == [
            "another drafter is being loade",
            "the drafter is refused, and th",
        ]

        monkeypatch.chdir(tmp_path)
        assert f"the dflash head {second}" in drafter(server, "load", "b").stdout
        shutil.rmtree(first)
        with streaming(server, expected):
            crash()
            before = drafted(server, "dflash")
            wait_until(lambda: drafted(server, "dflash") > before, 20)
        assert [one["kind"] for one in periods(server)] == ["dflash", "eagle3"]

        shutil.rmtree(second)
        crash()
        assert (read_stream(server, 0), periods(server)[0]["kind"]) == (expected[0], None)
        assert "The drafter that was loaded last is refused" in server.log()


def test_it_is_off_without_a_key(tiny, monkeypatch):
    monkeypatch.delenv("SPECSERVE_ADMIN_KEY")
    with running_server(tiny, wait=False) as server:
        wait_until(server.health)
        assert "set SPECSERVE_ADMIN_KEY" in drafter(server, "load", tiny).stderr
        assert server.http.get("/admin/drafters", headers={"Authorization": "Bearer"}).status_code == 403
        monkeypatch.setenv("SPECSERVE_ADMIN_KEY", "admin")
        assert "was started without SPECSERVE_ADMIN_KEY" in drafter(server, "load", tiny).stderr


@needs_browser
def test_the_dashboard_shows_acceptance_before_and_after_and_names_stay_text(tiny, tmp_path):
    def rows():
        return [row.split("\t") for row in page.locator("#drafters tbody tr").all_inner_texts()]

    folder = shutil.copytree(tiny, tmp_path / HOSTILE)
    with running_server(tiny, "--spec-tokens", 2) as server, open_page(f"{server.url}/dashboard") as (page, _):
        read_stream(server, 0)
        assert drafter(server, "load", folder).exit_code == 0
        read_stream(server, 1)
        wait_until(lambda: [row[3] for row in rows()] == ["150", "150"] and page.locator("path.swap").count() == 1, 10)
        after, before = rows()
        assert (after[0], after[2], before[0], before[2]) == (str(folder), "now", "no drafter with weights", after[1])
        assert float(after[4].rstrip("%")) > 50 > float(before[4].rstrip("%"))
        assert page.locator("img").count() == 0
        page.set_viewport_size({"width": 390, "height": 800})
        assert off_screen(page, "#drafters td") == []

        (gauge,) = (one for one in server.samples() if one.name == "specserve:drafter_start_time_seconds")
        assert (gauge.labels["drafter"], gauge.labels["name"]) == ("draft_model", str(folder))
        assert "[b]" in "".join(
            line.split()[0] for line in drafter(server, "status").stdout.splitlines() if line.strip()
        )
        assert "now has no drafter with weights" in drafter(server, "unload").stdout
