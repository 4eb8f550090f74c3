"""Who is blamed for a lost engine, where a suspect runs, and what counts as waiting."""

import asyncio
import time
from functools import partial
from multiprocessing import Pipe
from types import SimpleNamespace

import pytest

from specserve import SamplingParams
from specserve.engine.messages import Request, Stats, Update
from specserve.server.engine_client.dispatcher import Dispatcher, EngineHandle
from specserve.server.engine_client.link import EngineLink
from specserve.server.engine_client.messages import Adding, Cancel, Report, Started
from specserve.server.engine_client.request_state import FAIL_AFTER_CRASHES, ISOLATE_AFTER_CRASHES, RequestState
from specserve.server.engine_client.wire import MessageWriter
from specserve.server.http.gateway import Exchange
from specserve.server.monitoring.metrics import GateStatus, Metrics


@pytest.fixture
def metrics():
    return Metrics("m", GateStatus())


@pytest.fixture
def dispatcher(metrics):
    return Dispatcher(metrics.record_stats)


def attach(dispatcher):
    commands = []
    handle = EngineHandle(SimpleNamespace(commands=commands, send=commands.append, expect_report=lambda: None))
    handle.tell = partial(dispatcher.handle_message, handle)
    dispatcher.attach(handle)
    return handle


def submit(dispatcher, name, losses=0, **params):
    state = RequestState([Request(name, [1], SamplingParams(**params))], time.monotonic())
    for _ in range(losses):
        state.lose_engine()
    dispatcher.submit(state)
    return state


def start(handle, state):
    handle.tell(Started(set(handle.sent[state]), len(handle.started) + 1))


def step(handle, *running):
    ids = [handle.sent[state][0] for state in running]
    handle.tell(Report([Update(one, 0, [7]) for one in ids], Stats(running=len(ids)), set(ids)))


def test_a_call_that_stalls_the_engine_while_it_is_added_is_blamed(dispatcher):
    stream, staller = submit(dispatcher, "stream"), submit(dispatcher, "staller")
    for _ in range(FAIL_AFTER_CRASHES):
        handle = attach(dispatcher)
        if stream in handle.sent:
            start(handle, stream)
            step(handle, stream)
        handle.tell(Adding(handle.sent[staller][0]))
        dispatcher.detach(handle)
    assert (staller.error.status, staller.error.code, stream.error) == (500, "engine_failed", None)
    assert list(attach(dispatcher).sent) == [stream]


def test_a_call_that_was_added_and_only_waits_is_not_blamed(dispatcher):
    handle, running, waiting = attach(dispatcher), submit(dispatcher, "running"), submit(dispatcher, "waiting")
    handle.tell(Adding(handle.sent[waiting][0]))
    start(handle, running)
    dispatcher.detach(handle)
    assert (running.replays, waiting.replays) == (1, 0)


def test_a_suspect_waits_for_an_empty_replica_and_has_it_alone_until_it_gains_a_token(dispatcher):
    busy, stream = attach(dispatcher), submit(dispatcher, "stream")
    suspect, later = submit(dispatcher, "suspect", ISOLATE_AFTER_CRASHES), submit(dispatcher, "later")
    assert (list(busy.sent), list(dispatcher.unsent)) == ([stream, later], [suspect])
    replacement = attach(dispatcher)
    dispatcher.route = lambda state, handles: handles[-1]
    submit(dispatcher, "beside")
    assert list(replacement.sent) == [suspect]
    step(replacement, suspect)
    assert submit(dispatcher, "after") in replacement.sent


def test_a_replica_is_cleared_for_a_suspect_if_no_replacement_comes(dispatcher):
    first, second = attach(dispatcher), attach(dispatcher)
    dispatcher.route = lambda state, handles: min(handles, key=lambda handle: len(handle.sent))
    streams = [submit(dispatcher, name) for name in "abc"]
    suspect = submit(dispatcher, "suspect", ISOLATE_AFTER_CRASHES)
    suspect.lost_engine_at = time.monotonic() - 1000
    dispatcher.dispatch()
    assert (set(first.sent), list(second.sent)) == (set(streams), [suspect])
    assert isinstance(second.link.commands[-2], Cancel)


def test_metrics_are_served_while_no_engine_is_attached_after_a_draft(dispatcher, metrics):
    handle, stats = attach(dispatcher), Stats(max_draft_tokens=3)
    stats.drafted["lookup", 2] = stats.accepted["lookup", 2] = 5
    handle.tell(Report([], stats))
    dispatcher.detach(handle)
    (family,) = (one for one in metrics.collect() if one.name == "vllm:spec_decode_num_accepted_tokens_per_pos")
    assert [sample.value for sample in family.samples] == [0, 0, 5]


def test_calls_count_as_waiting_while_the_engine_is_in_a_long_step(dispatcher, metrics):
    handle = attach(dispatcher)
    start(handle, submit(dispatcher, "long prompt"))
    waiting = [submit(dispatcher, "short"), submit(dispatcher, "two choices", n=2)]
    assert (metrics.stats.running, metrics.stats.waiting) == (1, 3)
    dispatcher.withdraw(waiting[1])
    assert metrics.stats.waiting == 1


def test_reports_that_queue_up_are_joined_and_leave_an_idle_engine_unsuspected(dispatcher):
    async def run():
        ours, theirs = Pipe()
        link = EngineLink(SimpleNamespace(connection=ours, interrupt=theirs.close, ending=lambda: "it has ended"))
        dispatcher.attach(handle := EngineHandle(link))
        state, writer = submit(dispatcher, "short"), MessageWriter(theirs)
        (request_id,) = handle.sent[state]
        writer.send(Report([Update(request_id, 0, [7])], Stats(running=1)))
        writer.send(Report([Update(request_id, 0, [8], finish_reason="stop")], Stats()))
        await asyncio.sleep(0.2)
        following = asyncio.create_task(dispatcher.follow(handle, stall_timeout=0.05))
        assert [update.tokens async for update in state.updates()] == [[7, 8]]
        await asyncio.sleep(0.2)
        theirs.close()
        assert await following == "it has ended"

    asyncio.run(run())


def test_preemptions_and_replays_count_as_time_in_the_queue(dispatcher, monkeypatch):
    def after(seconds):
        clock.now += seconds

    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    for module in ("engine_client.request_state", "engine_client.dispatcher", "http.gateway"):
        monkeypatch.setattr(f"specserve.server.{module}.time", clock)
    handle, state = attach(dispatcher), submit(dispatcher, "long reply")
    exchange = Exchange("id", "POST", clock.now, request_state=state)
    after(1), start(handle, state)
    after(2), step(handle, state)
    after(4), step(handle, state)
    step(handle)  # it has lost its slot
    after(8), step(handle, state)
    after(16), step(handle, state)
    dispatcher.detach(handle)
    after(32)
    summary = exchange.summary()
    phases = [summary[f"{phase}_seconds"] for phase in ("queue", "prefill", "decode", "ttft")]
    assert (phases, summary["seconds"]) == ([1 + 8 + 32, 2, 4 + 16, 3], 63)
