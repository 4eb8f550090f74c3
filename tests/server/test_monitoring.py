"""The dashboard, the log, slow clients, and the files in deploy/."""

import json
import re
import shutil
import signal
import socket
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.browsers import needs_browser, off_screen, open_page
from tests.support.servers import running_server, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
HOSTILE = '<img src=x onerror="document.title=1">'
ENDLESS = {"prompt": "the fox", "max_tokens": 100_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def watched(endless):
    flags = ["--api-key", "unused", "--log-format", "json", "--client-timeout", 2, "--served-model-name", HOSTILE]
    with running_server(endless, *flags, "--spec-tokens", 2, "--trust_remote_code") as server:
        server.http.post("/v1/completions", json={"prompt": "a", "logit_bias": {"9": 100}})
        server.http.get("/absent")
        yield server


def test_the_log_is_json_with_request_ids_and_no_text_or_key(watched):
    body = {"prompt": "my secret", "max_tokens": 2, "ignore_eos": True}
    assert (
        watched.http.post("/v1/completions", json=body, headers={"X-Request-Id": "mine-1"}).headers["x-request-id"]
        == "mine-1"
    )
    watched.http.post("/v1/completions", json=body | {"guided_regex": "secret("}, headers={"X-Request-Id": "a secret"})
    watched.http.get("/v1/models/secret", headers={"Authorization": "Bearer secret"})
    wait_until(lambda: '"status": 401' in watched.log())
    lines = [json.loads(line) for line in watched.log().splitlines()]
    (line,) = [line for line in lines if line.get("request_id") == "mine-1"]
    assert {
        "message": "POST /v1/completions",
        "status": 200,
        "generated_tokens": 2,
        "key": "key-1",
    }.items() < line.items()
    assert sum("without effect here: trust_remote_code" in line["message"] for line in lines) == 1
    assert not re.search("secret|unused", watched.log())


def test_a_client_that_stops_reading_or_sending_is_dropped(watched):
    body = json.dumps(ENDLESS | {"stream": True, "logprobs": 5})
    head = "POST /v1/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer unused\r\n"
    head += f"Content-Length: {len(body)}\r\n\r\n"
    with socket.socket() as deaf, socket.socket() as mute:
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        for connection, sent in ((deaf, body), (mute, body[:5])):
            connection.connect(("127.0.0.1", watched.port))
            connection.sendall((head + sent).encode())
        wait_until(lambda: watched.metric("num_requests_running") == 1)
        wait_until(watched.is_idle, 20)
        assert mute.recv(100).startswith(b"HTTP/1.1 408")


@needs_browser
def test_the_dashboard_under_load(watched):
    def figure(name):
        return float(re.match(r"[\d.]*", page.locator(f"#{name}").inner_text().replace(",", ""))[0] or 0)

    def load():
        while not page.is_closed():
            watched.http.post("/v1/completions", json=ENDLESS | {"max_tokens": 200, "temperature": 0})

    with ThreadPoolExecutor(3) as pool, open_page(f"{watched.url}/dashboard") as (page, fetched):
        try:
            for _ in range(3):
                pool.submit(load)
            for key in ("wrong", "unused"):
                page.get_by_label("API key").fill(key)
                page.get_by_role("button").click()
                page.get_by_text("not valid" if key == "wrong" else "serving").wait_for()
            for name in (
                "tokens_per_second",
                "running",
                "ttft_p99",
                "latency_p99",
                "busy",
                "memory_bytes",
                "acceptance",
            ):
                wait_until(lambda name=name: figure(name) > 0, 30)
            drawn = page.locator("path").first.get_attribute("d")
            wait_until(lambda: page.locator("path").first.get_attribute("d") != drawn, 10)
            wait_until(lambda: page.locator("#slowest tbody tr").count() == 10, 30)
            assert (figure("error_rate"), page.locator("img").count()) == (0, 0)
            assert HOSTILE in page.locator("h1").inner_text()
            assert set(fetched) == {f"{watched.url}/dashboard", f"{watched.url}/dashboard/data"}
        finally:
            page.close()


@needs_browser
def test_open_and_preempted_requests_bad_ones_and_a_stopped_server_on_a_phone(endless):
    def listed():
        return {one["request_id"]: one for one in server.http.get("/dashboard/data").json()["slowest"]}

    def send(name, **fields):
        return pool.submit(server.http.post, "/v1/completions", json=ENDLESS | fields, headers={"X-Request-Id": name})

    flags, long_id = ["--max-num-seqs", 1, "--max-num-batched-tokens", 64, "--spec-method", "none"], "long-" + "x" * 90
    with (
        ThreadPoolExecutor(4) as pool,
        running_server(endless, *flags, "--shutdown-timeout", 0) as server,
        open_page(f"{server.url}/dashboard", width=390) as (page, _),
    ):
        server.http.post("/v1/completions", json={})
        wait_until(lambda: page.locator("#client_error_rate").inner_text() == "100%", 10)

        with server.http.stream("POST", "/v1/completions", json={"prompt": [5] * 120_000, "stream": True}):
            wait_until(lambda: 0 < server.metric("prompt_tokens_total") < 120_000, 10)
            ((status, prompt_tokens),) = [(one["status"], one["prompt_tokens"]) for one in listed().values()]
            assert (status, prompt_tokens) == (None, 120_000)
            server.engine_process().send_signal(signal.SIGSTOP)  # as in a long step
            waiting = [send("short", max_tokens=1) for _ in range(3)]
            wait_until(lambda: server.metric("num_requests_waiting") == 3, 5)
            server.engine_process().send_signal(signal.SIGCONT)
        assert [one.result().status_code for one in waiting] == [200] * 3

        send(long_id)
        wait_until(lambda: listed().get(long_id, {}).get("generated_tokens", 0) > 300, 10)
        before = listed()[long_id]["queue_seconds"]
        send("between", max_tokens=100).result()
        assert server.metric("num_preemptions_total") > 0
        wait_until(lambda: "between" in listed(), 5)
        assert listed()[long_id]["queue_seconds"] - before >= listed()["between"]["decode_seconds"] / 2 > 0

        page.get_by_text(long_id).click()
        assert off_screen(page, "td, b") == []
        drawn = page.locator("path").first.get_attribute("d")
        wait_until(lambda: page.locator("path").first.get_attribute("d") != drawn, 10)
        assert page.evaluate("getSelection().toString()").strip() == long_id
        server.process.terminate()
        page.get_by_text("these figures are from").wait_for()
        assert float(page.locator("main").evaluate("main => getComputedStyle(main).opacity")) < 0.5


def test_the_series_of_vllms_dashboards_have_real_values(watched):
    def totals():
        ours = [one for one in watched.samples() if one.labels.get("model_name") == HOSTILE]
        total = Counter()
        for name, labels, value, *_ in ours:
            total[name.removeprefix("vllm:"), labels.get("le") or labels.get("finished_reason")] += value
        return total

    wait_until(watched.is_idle)
    before = totals()
    body = {"prompt": [[5] * 7, [6] * 30], "n": 2, "max_tokens": 12, "ignore_eos": True, "max_spec_tokens": 0}
    assert watched.http.post("/v1/completions", json=body).status_code == 200
    wait_until(lambda: (totals() - before)["generation_tokens_total", None] == 48)
    gained = totals() - before
    expected = {
        ("request_success_total", "length"): 4,
        ("prompt_tokens_total", None): 37,
        ("request_prompt_tokens_bucket", "10.0"): 2,
        ("request_prompt_tokens_bucket", "50.0"): 4,
        ("request_generation_tokens_bucket", "10.0"): 0,
        ("request_generation_tokens_bucket", "20.0"): 4,
        ("request_max_num_generation_tokens_sum", None): 24,
        ("request_params_n_sum", None): 4,
        ("request_params_max_tokens_sum", None): 24,
    }
    assert {key: gained[key] for key in expected} == expected
    assert gained["iteration_tokens_total_count", None] >= 12
    phases = [f"request_{phase}_time" for phase in ("queue", "prefill", "decode")]
    latencies = ["e2e_request_latency", "time_to_first_token", "inter_token_latency", "request_time_per_output_token"]
    for name in (*phases, *latencies):
        assert gained[f"{name}_seconds_sum", None] > 0, name
        assert gained[f"{name}_seconds_bucket", "+Inf"] == gained[f"{name}_seconds_count", None] >= 4, name
    assert {(name, None) for name in ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")} <= {
        *before
    }


def test_alerts_and_panels_use_only_metrics_that_exist(watched):
    exported = {sample.name for sample in watched.samples()}
    for path in ("prometheus/alerts.yaml", "grafana/specserve.json"):
        used = set(re.findall(r"(?:vllm:|specserve:|http_)\w+", (DEPLOY / path).read_text()))
        assert len(used) > 5
        assert used <= exported


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool on PATH")
def test_alerts_fire_when_they_should_and_panels_are_valid_promql(tmp_path):
    panels = json.loads((DEPLOY / "grafana/specserve.json").read_text())["panels"]
    queries = [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]
    rules = [{"record": f"panel{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "panels.yaml").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    for words in (
        ["test", "rules", DEPLOY / "prometheus/alerts.test.yaml"],
        ["check", "rules", tmp_path / "panels.yaml"],
    ):
        ended = subprocess.run(["promtool", *words], capture_output=True, text=True)
        assert ended.returncode == 0, ended.stdout + ended.stderr
