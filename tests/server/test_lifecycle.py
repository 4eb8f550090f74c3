"""Start-up, overload, stalls and shutdown, each on a server of its own."""

import signal
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress

import psutil
import pytest

from tests.support.engines import HI, Rig
from tests.support.servers import MODEL_NAME, running_server, wait_until
from tests.support.tiny_models import edit_json, linked_copy

SHORT = {"model": MODEL_NAME, "prompt": "the fox", "max_tokens": 3}


def start_stream(server, max_tokens=100_000):
    fields = SHORT | {"max_tokens": max_tokens, "stream": True, "extra_body": {"ignore_eos": True}}
    stream = server.client.completions.create(**fields)
    next(stream)
    return stream


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.slow
def test_a_server_from_a_config_file(tiny, tmp_path):
    model = linked_copy(tiny, tmp_path / "model")
    edit_json(model / "generation_config.json", top_k=1, max_new_tokens=7, repetition_penalty=1.5)
    config = tmp_path / "serve.yaml"
    config.write_text(f"model: {model}\nmax-model-len: 32\noverride-generation-config: {{repetition_penalty: 1}}\n")
    with running_server("--config", config, "--max-model-len", 64, wait=False, is_forked=False) as server:
        wait_until(server.health)
        early = server.http.post("/v1/completions", json=SHORT)
        assert (early.status_code, early.headers["retry-after"]) == (503, "1")
        assert "loading" in early.json()["error"]["message"]
        wait_until(lambda: server.health() == 200)

        def chat(messages=HI, **fields):
            fields = {"messages": messages, "return_token_ids": True, **fields}
            return server.http.post("/v1/chat/completions", json=fields).json()

        # The request beats the server's setting, which beats the model's file.
        rig = Rig(tiny)
        assert chat()["choices"][0]["token_ids"] == rig.one(HI, max_tokens=7).tokens
        sampled = {"top_k": 50, "seed": 1, "temperature": 1, "max_tokens": 9}
        assert chat(**sampled)["choices"][0]["token_ids"] == rig.one(HI, **sampled).tokens
        assert "top_k=1, repetition_penalty=1, max_tokens=7" in server.log()

        message = chat([{"role": "user", "content": "?" * 100}])["error"]["message"]
        assert "64 tokens" in message
        assert f"{len(rig.request([{'role': 'user', 'content': '?' * 100}]).prompt)} in the prompt" in message

        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
        turns = [*HI, {"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "42"}]
        prompt = chat(turns, chat_template_kwargs={"speaker": "me"})["choices"][0]["prompt_token_ids"]
        assert rig.engine.tokenizer.decode(prompt).endswith("assistant: [f Oslo]</s><s>tool: 42</s><s>me:")


def test_a_full_queue_answers_429_at_once_and_a_stalled_engine_is_replaced(tiny):
    limits = ["--max-num-seqs", 1, "--max-waiting-requests", 4, "--stall-timeout", 3, "--shutdown-timeout", 1]
    with running_server(tiny, *limits) as server, ThreadPoolExecutor(20) as pool:
        engine = server.engine_process()
        engine.suspend()
        try:
            assert server.health() == 200  # nothing is asked of it yet
            posts = as_completed([pool.submit(server.http.post, "/v1/completions", json=SHORT) for _ in range(20)])
            refused = [next(posts).result() for _ in range(15)]
            assert {(reply.status_code, reply.headers["retry-after"]) for reply in refused} == {(429, "1")}
            wait_until(lambda: server.health() == 503, 10)
            wait_until(lambda: has_ended(engine), 10)
        finally:
            with suppress(psutil.NoSuchProcess):
                engine.resume()
        assert [post.result().status_code for post in posts] == [200] * 5
        assert server.health() == 200

        (engine := server.engine_process()).suspend()
        stuck = pool.submit(server.http.post, "/v1/completions", json=SHORT)
        wait_until(lambda: server.http.get("/load").json()["server_load"])
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(10) == 0
        assert has_ended(engine)
        assert stuck.result().status_code == 503
        assert "Traceback" not in server.log()


def test_sigterm_to_all_processes_lets_a_stream_finish(endless):
    with running_server(endless, "--shutdown-timeout", 60) as server:
        server.http.post("/v1/completions", json=SHORT | {"guided_regex": "a"})
        engine, stream = server.engine_process(), start_stream(server, 3000)
        children = [engine, *server.processes("trial")]
        engine.suspend()
        for process in (*children, server.process):
            process.terminate()
        wait_until(lambda: server.http.get("/ready").status_code == 503)
        assert server.http.post("/v1/completions", json=SHORT).json()["error"]["code"] == "shutting_down"
        assert server.health() == 200
        engine.resume()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(30) == 0
        assert [*map(has_ended, children)] == [True, True]


def test_the_engine_does_not_outlive_a_killed_server(tiny):
    with running_server(tiny, wait=False, is_forked=False) as server:
        wait_until(server.health)
        engine = server.engine_process()
        server.process.kill()
        wait_until(lambda: has_ended(engine), 10)


def test_a_refused_model_ends_the_server_with_the_reason(tiny, tmp_path):
    edit_json(linked_copy(tiny, tmp_path) / "config.json", architectures=["MambaForCausalLM"])
    with running_server(tmp_path, wait=False) as server:
        assert server.process.wait(120) == 2
        assert "MambaForCausalLM is not supported" in server.log().splitlines()[-1]
        assert "Traceback" not in server.log()


def test_a_busy_port_is_refused(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with running_server(tiny, "--port", port, wait=False) as server:
            assert server.process.wait(60) == 2
            assert f"cannot listen on 127.0.0.1:{port}" in server.log()
