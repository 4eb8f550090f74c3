"""An engine that dies is replaced, and no client can tell."""

import asyncio
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import openai
import pytest

from specserve.config.engine import EngineConfig
from specserve.engine.messages import DrafterInfo, Stats, Update
from specserve.server.engine_client import supervisor
from specserve.server.engine_client.dispatcher import Dispatcher
from specserve.server.engine_client.drafter_loads import DrafterLoads
from specserve.server.engine_client.messages import Report, Started, Warm
from specserve.server.engine_client.request_state import FAIL_AFTER_CRASHES, RequestState
from specserve.server.monitoring.metrics import GateStatus, Metrics
from specserve.server.settings import ServerConfig
from tests.support.engines import Rig
from tests.support.servers import MODEL_NAME, running_server, wait_until

LONG = {"prompt": "the fox", "max_tokens": 1500, "temperature": 1, "seed": 1, "logprobs": 1}
CALLS = [
    LONG | {"extra_body": {"ignore_eos": True}},
    LONG | {"n": 2, "echo": True, "stop": ["the water!"], "extra_body": {"ignore_eos": True}},
    LONG | {"extra_body": {"guided_regex": "([a-z]{1,4}é ){900}"}},
]


def test_streams_go_on_with_the_same_bytes_until_the_weights_change(endless, tmp_path):
    def read(fields):
        chunks = [chunk.choices[0] for chunk in create(stream=True, **fields)]
        return [
            ("".join(one.text for one in own), [logprob for one in own for logprob in one.logprobs.token_logprobs])
            for own in ([one for one in chunks if one.index == index] for index in range(fields.get("n", 1)))
        ]

    def create(**fields):
        return server.client.completions.create(model=MODEL_NAME, **fields)

    def generated():
        return server.metric("generation_tokens_total")

    model = shutil.copytree(endless, tmp_path / "model")
    with running_server(model, "--max-model-len", 8192) as server, ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(read, CALLS))
        total = generated()
        streams, whole = pool.map(read, CALLS), pool.submit(create, **CALLS[0])
        for kills in (1, 2):
            wait_until(lambda kills=kills: generated() > total + 400 * kills)
            server.engine_process().kill()
            wait_until(lambda: server.health() == 503)
            wait_until(lambda: server.health() == 200)
        assert list(streams) == expected
        assert whole.result().choices[0].text == expected[0][0][0]
        assert server.metric("specserve:engine_restarts_total") == 2
        assert "replays=2" in server.log()
        wait_until(server.is_idle)

        stream = create(stream=True, **CALLS[0] | {"max_tokens": 8000})
        os.utime(model / "model.safetensors")
        server.engine_process().kill()
        with pytest.raises(openai.APIError, match="have changed"):
            list(stream)
        assert server.process.wait(30) == 2


def test_a_dead_rank_is_a_crash_like_any_other(endless):
    with running_server(endless, "-tp", 2, "--max-model-len", 8192) as server:
        fields = CALLS[0] | {"model": MODEL_NAME, "max_tokens": 400}
        stream = server.client.completions.create(stream=True, **fields)
        text = next(stream).choices[0].text
        server.processes("rank_process")[0].kill()
        text += "".join(chunk.choices[0].text for chunk in stream)
        assert text == server.client.completions.create(**fields).choices[0].text
        assert server.metric("specserve:engine_restarts_total") == 1
        (rank,) = server.processes("rank_process")
    wait_until(lambda: not rank.is_running() or rank.status() == "zombie", 20)


def test_a_request_that_kills_engines_is_found_out_and_fails_alone(tiny, monkeypatch):
    rig, links = Rig(tiny), []
    request_states = [RequestState([rig.request([token])], 0) for token in (5, 13, 6)]

    class Link:
        """Dies in any step that holds the token 13."""

        has_messages, drafter = False, DrafterInfo("none")

        def __init__(self, child):
            self.requests, self.described = [], SimpleNamespace(result=lambda: rig.engine.info)
            self.expect_report, self.ended = lambda: None, SimpleNamespace(result=lambda: "it died")
            links.append(self)

        async def warm_up(self):
            return Warm(0)

        def send(self, requests):
            self.requests += requests

        async def messages(self, timeout):
            while not any(list(request.prompt) == [13] for request in self.requests):
                step, self.requests = self.requests, []
                yield Started({request.id for request in step})
                yield Report([Update(request.id, 0, [7], "x", finish_reason="stop") for request in step], Stats())
                await asyncio.sleep(0)
            yield Started({request.id for request in self.requests})

    async def run():
        dispatcher = Dispatcher(lambda stats: None)
        drafters = DrafterLoads(dispatcher, Metrics(MODEL_NAME, GateStatus()))
        boss = supervisor.Supervisor(EngineConfig(tiny), ServerConfig(), dispatcher, drafters, on_restart=lambda: None)
        for state in request_states:
            dispatcher.submit(state)
        running = asyncio.create_task(boss.run())
        async with asyncio.timeout(10):
            while any(state.open_choices for state in request_states):
                await asyncio.sleep(0)
        running.cancel()

    monkeypatch.setattr(supervisor, "EngineLink", Link)
    monkeypatch.setattr(supervisor, "Child", lambda *_: SimpleNamespace(kill=lambda: None))
    asyncio.run(run())
    assert [(state.generated_tokens, state.error and state.error.status) for state in request_states] == [
        (1, None),
        (0, 500),
        (1, None),
    ]
    assert len(links) == FAIL_AFTER_CRASHES + 1
