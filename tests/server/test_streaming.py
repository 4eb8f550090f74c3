"""The fast paths of a streamed token, each against the ordinary one."""

import asyncio
import json
import random
from itertools import count
from types import SimpleNamespace

import prometheus_client
import pytest

from specserve import SamplingParams
from specserve.bench import stream_cost
from specserve.engine.messages import Request, Stats, Update
from specserve.engine.vllm_metrics import BucketCounts
from specserve.server.api import calls, chat
from specserve.server.api.calls import Context
from specserve.server.api.chat import ChatCall
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.completions import CompletionCall
from specserve.server.api.events import event_pieces
from specserve.server.api.schemas import CompletionBody
from specserve.server.engine_client.dispatcher import Dispatcher, EngineHandle
from specserve.server.engine_client.messages import Report
from specserve.server.engine_client.request_state import RequestState
from specserve.server.monitoring.histogram import histogram_family
from specserve.server.settings import ServerConfig
from tests.support.engines import Rig
from tests.support.servers import running_server

HOSTILE = ['"', "\\", "\u2028\u2029\x85", "\U0001f600", "\x00\x1f\x7f", "\r\n\n", "", "%s {0}", "é\ufffd", "</a>"]
TEXTS = ["<think>", *HOSTILE, "</think>", *HOSTILE, "<tool_call>", '{"name": "f", "arguments": {"a"', ": 1}}", "."]
CHAT = {"messages": [{"role": "user", "content": "a"}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]
PARSERS = {"reasoning_parser": "qwen3"}


@pytest.fixture(scope="module")
def rig(tiny):
    return Rig(tiny)


def written(rig, monkeypatch, body, settings, uses_templates):
    """The bytes for each update, and how many updates the templates took."""
    numbers = count()
    for module in (calls, chat):
        monkeypatch.setattr(module, "uuid", SimpleNamespace(uuid4=lambda: SimpleNamespace(hex=str(next(numbers)))))
    monkeypatch.setattr(calls, "time", SimpleNamespace(time=lambda: 1))
    kind, make_call = (ChatBody, ChatCall) if "messages" in body else (CompletionBody, CompletionCall)
    context = Context(rig.input_processor, 'a "model" \u2028', ServerConfig(**settings))
    call = make_call(kind.parse(json.dumps(body | {"stream": True}).encode()), context)
    contents, num_templated = [], 0
    for step, text in enumerate(TEXTS):
        call.answered_by(f"variant-{step // 8}" if step > 3 else None)
        for request in call.requests:
            for index in request.choices:
                update = Update(request.id, index, [5, 6], text, finish_reason="stop" if text == "." else None)
                content = call.events_from_templates(update) if uses_templates else None
                num_templated += content is not None
                contents.append("".join(event_pieces(call.chunks(update))).encode() if content is None else content)
    return [*contents, "".join(event_pieces(call.last_chunks())).encode()], num_templated


@pytest.mark.parametrize(
    ("body", "settings", "choices_templated"),
    [
        ({"prompt": "a"}, {}, 1),
        ({"prompt": ["a", "b"], "n": 2, "echo": True, "stream_options": {"include_usage": True}}, {}, 4),
        ({"prompt": "a", "logprobs": 0}, {}, 0),
        ({"prompt": "a", "return_token_ids": True}, {}, 0),
        (CHAT | {"n": 2, "stream_options": {"include_usage": True}}, {}, 2),
        (CHAT | {"stream_options": {"include_usage": True, "continuous_usage_stats": True}}, {}, 0),
        (CHAT | {"tools": TOOLS, "stream_options": {"include_usage": True}}, PARSERS, 1),
        (CHAT | {"include_reasoning": False}, PARSERS, 1),
    ],
)
def test_templates_write_the_same_bytes_as_the_json_writer(rig, monkeypatch, body, settings, choices_templated):
    expected, _ = written(rig, monkeypatch, body, settings, uses_templates=False)
    contents, num_templated = written(rig, monkeypatch, body, settings, uses_templates=True)
    assert contents == expected
    assert num_templated == choices_templated * (len(TEXTS) - 2)
    assert all(content.isascii() for content in contents)


def test_the_histogram_gives_the_samples_of_the_client_librarys():
    bounds, generator = [0.001, 0.25, 1, 5], random.Random(0)
    ours = BucketCounts(bounds)
    theirs = prometheus_client.Histogram("vllm:seconds", "Help.", ["engine"], registry=None, buckets=bounds)
    for value in [0, *bounds, 1e9, *(generator.expovariate(1) for _ in range(500))]:
        ours.observe(value)
        theirs.labels("0").observe(value)
    family, (expected,) = histogram_family("vllm:seconds", "Help.", {"engine": "0"}, ours, 0), theirs.collect()
    assert family.samples.pop()[:2] == expected.samples.pop()[:2]  # the times of their creation differ
    assert family == expected


def new_state(name, try_send):
    return RequestState([Request(name, [1], SamplingParams())], 0, outlet=SimpleNamespace(try_send=try_send))


def test_the_outlet_never_overtakes_an_update_that_is_held():
    generator, direct, texts = random.Random(0), [], []

    def try_send(update, fingerprint):
        if update.finish_reason or generator.random() < 0.2:
            return False
        direct.append(update)
        texts.append(update.text)
        return True

    async def read(state):
        async for update in state.updates():
            for _ in range(generator.randrange(3)):  # as a slow reader would
                await asyncio.sleep(0)
            texts.append(update.text)

    async def run():
        reading = asyncio.create_task(read(state := new_state("id", try_send)))
        for token in range(1000):
            update = Update("id", 0, [token], f"{token} ", finish_reason="length" if token == 999 else None)
            state.deliver(update, 1.0, more_follow=generator.random() < 0.1)
            for _ in range(generator.randrange(3)):
                await asyncio.sleep(0)
        await reading

    asyncio.run(run())
    assert "".join(texts).split() == [*map(str, range(1000))]
    assert 100 < len(direct) < len(texts) < 1000


def test_updates_that_have_queued_up_are_written_as_one_without_waking_the_reader():
    async def run():
        sent = []
        state = new_state("id", lambda update, _: sent.append(update.text) or True)
        reading = asyncio.create_task(anext(state.updates()))
        await asyncio.sleep(0)
        waiter = state._waiter
        for text, more_follow in (("a", True), ("b", True), ("c", False)):
            state.deliver(Update("id", 0, [7], text), 1.0, more_follow)
        await asyncio.sleep(0)
        assert (sent, state.has_unsent, waiter.done()) == (["abc"], False, False)
        reading.cancel()

    asyncio.run(run())


@pytest.mark.parametrize("more_follow", [False, True])
def test_a_fault_in_writing_one_stream_fails_that_call_alone(more_follow):
    async def run():
        dispatcher = Dispatcher(lambda stats: None)
        dispatcher.attach(handle := EngineHandle(SimpleNamespace(send=lambda _: None, expect_report=lambda: None)))
        states = [new_state("faulty", lambda *_: 1 / 0), new_state("sound", lambda *_: True)]
        readers = [asyncio.create_task(state.wait_for_end()) for state in states]
        for state in states:
            dispatcher.submit(state)
        await asyncio.sleep(0)
        dispatcher.handle_message(handle, Report([Update(one, 0, [7]) for one in handle.owners], Stats()), more_follow)
        await asyncio.wait(readers, return_when=asyncio.FIRST_COMPLETED)
        assert (readers[0].exception().status, states[1].error, states[1].generated_tokens) == (500, None, 1)

    asyncio.run(run())


def test_a_reader_that_stalls_gets_the_rest_joined_and_in_order(endless):
    # The model's name is in every chunk, so a long one soon fills the socket's buffers.
    body = {"prompt": [5], "max_tokens": 2000, "ignore_eos": True, "temperature": 0, "max_spec_tokens": 0}
    body["logit_bias"] = dict.fromkeys(map(str, range(40, 90)), 100)
    with (
        running_server(endless, "--max-model-len", 4096, "--served-model-name", "m" * 20_000) as server,
        server.http.stream("POST", "/v1/completions", json=body | {"stream": True}) as reply,
    ):
        # This reply begins later, so the stream's last token has been generated when it ends.
        whole = server.http.post("/v1/completions", json=body).json()["choices"][0]["text"]
        events = [json.loads(line[6:]) for line in reply.read().splitlines() if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == whole
    assert max(len(event["choices"][0]["text"]) for event in events) > 500


def test_the_stream_cost_table_counts_both_processes(capsys):
    stream_cost.main(["--streams", "8", "--tokens", "400", "--runs", "1"])
    rows = [[cell.strip() for cell in line.split("|")[2:-1]] for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [[route, run] for run in ("1", "median") for route in ("chat", "completions")]
    for api, engine, total, *_ in (map(float, row[2:]) for row in rows):
        assert min(api, engine) > 0
        assert total == pytest.approx(api + engine, abs=0.2)
