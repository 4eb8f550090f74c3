"""Keys take turns at checking requests, and the work for a client that has left is dropped."""

import asyncio
import json
import socket
import threading
import time

import pytest

from specserve.grammar import trial
from specserve.process.abandonment import Abandoned, run_until_abandoned, stop_if_abandoned
from specserve.server.api.calls import Context
from specserve.server.api.chat import ChatCall
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.completions import CompletionCall
from specserve.server.api.schemas import CompletionBody
from specserve.server.http.json_body import parse_body
from specserve.server.http.worker_threads import WorkerThreads
from tests.support.engines import HI, Rig
from tests.support.servers import running_server, wait_until


@pytest.fixture(scope="module")
def context(tiny):
    template = "{% for message in messages if message.role == 'user' %}{{ message.content }}{% endfor %}"
    return Context(Rig(tiny, chat_template=template).input_processor, "m")


class LeavesLater(threading.Event):
    """A client that is still there for the first checks."""

    def __init__(self, checks):
        super().__init__()
        self.checks = checks

    def is_set(self):
        self.checks -= 1
        return self.checks < 0


def test_keys_take_turns_at_the_threads():
    async def run():
        threads = WorkerThreads(1)
        await asyncio.gather(*(threads.run(key, lambda key=key: order.append(key)) for key in "aaaabb"))

    order = []
    asyncio.run(run())
    assert "".join(order) == "ababaa"


def test_cancelled_work_stops_and_cancelled_work_that_waits_never_starts():
    def endless():
        began.append(True)
        while True:
            stop_if_abandoned()
            time.sleep(0.001)

    async def run():
        threads = WorkerThreads(1)
        tasks = [asyncio.create_task(threads.run("a", endless)) for _ in range(6)]
        while not began:
            await asyncio.sleep(0.001)
        for task in tasks:
            task.cancel()
        return await asyncio.wait_for(threads.run("b", lambda: "served"), 20)

    began = []
    assert (asyncio.run(run()), len(began)) == ("served", 1)


@pytest.mark.parametrize(
    "work",
    [
        lambda context: parse_body(json.dumps({"prompt": [5] * 100}).encode()),
        lambda context: CompletionCall(CompletionBody.of({"prompt": ["the fox"] * 100}), context),
        lambda context: CompletionCall(CompletionBody.of({"prompt": [[5]] * 100}), context),
        lambda context: CompletionCall(CompletionBody.of({"prompt": [5], "bad_words": ["fox"] * 100}), context),
        lambda context: ChatCall(ChatBody.of({"messages": HI * 30}), context),
    ],
    ids=["parsing", "tokenizing", "checking token ids", "bad words", "chat template"],
)
def test_work_that_grows_with_a_request_stops_midway(context, work):
    run_until_abandoned(lambda: work(context), threading.Event())
    with pytest.raises(Abandoned):
        run_until_abandoned(lambda: work(context), LeavesLater(10))


def test_an_abandoned_trial_of_a_grammar_is_ended_and_the_next_one_works(context, monkeypatch):

    monkeypatch.setattr(trial, "_SECONDS_BETWEEN_CHECKS", 0)
    started, child = [], trial.Child
    monkeypatch.setattr(trial, "Child", lambda *arguments: started.append(child(*arguments)) or started[-1])
    call = CompletionCall(CompletionBody.of({"prompt": [5], "guided_regex": "a+"}), context)
    with pytest.raises(Abandoned):
        run_until_abandoned(call.try_grammar, LeavesLater(0))
    assert started[0].process.poll() is not None
    call.try_grammar()
    assert not call.has_untried_grammar


def test_batches_whose_client_hangs_up_while_they_are_checked_never_reach_the_engine(endless):
    body = json.dumps({"prompt": [[5] * 2000] * 2000, "max_tokens": 1}, separators=(",", ":"))
    request = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    with running_server(endless, "--max-model-len", 4096) as server:
        for _ in range(6):
            with socket.create_connection(("127.0.0.1", server.port)) as connection:
                connection.sendall(request)
        wait_until(lambda: server.log().count("status=499") == 6, 30)
        assert "prompt_tokens" not in server.log()
        assert server.http.post("/v1/completions", json={"prompt": [5] * 3}).status_code == 200
        assert server.metric("prompt_tokens_total") == 3
