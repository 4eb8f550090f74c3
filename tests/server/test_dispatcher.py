"""Who is blamed for a lost engine, where a suspect runs, and what counts as waiting."""

import time
from types import SimpleNamespace

import pytest

from specserve import SamplingParams
from specserve.engine.messages import Request, Stats, Update
from specserve.server.engine_client import request_state
from specserve.server.engine_client.dispatcher import Dispatcher, Station
from specserve.server.engine_client.messages import Adding, Cancel, Report, Started
from specserve.server.engine_client.request_state import GUILTY_AFTER, SUSPECT_AFTER, Ticket
from specserve.server.http import gateway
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
    station = Station(SimpleNamespace(commands=commands, send=commands.append, expect_report=lambda: None))
    dispatcher.attach(station)
    return station


def submit(dispatcher, name, losses=0, **params):
    ticket = Ticket([Request(name, [1], SamplingParams(**params))], request_state.time.monotonic())
    for _ in range(losses):
        ticket.lose_engine()
    dispatcher.submit(ticket)
    return ticket


def start(station, ticket):
    station.link.on_news(Started(set(station.sent[ticket]), len(station.started) + 1))


def step(station, *running):
    ids = [station.sent[ticket][0] for ticket in running]
    station.link.on_news(Report([Update(one, 0, [7]) for one in ids], Stats(running=len(ids)), set(ids)))


def test_a_call_that_stalls_the_engine_while_it_is_added_is_blamed(dispatcher):
    stream, staller = submit(dispatcher, "stream"), submit(dispatcher, "staller")
    for _ in range(GUILTY_AFTER):
        station = attach(dispatcher)
        if stream in station.sent:
            start(station, stream)
            step(station, stream)
        station.link.on_news(Adding(station.sent[staller][0]))
        dispatcher.detach(station)
    assert (staller.error.status, staller.error.code, stream.error) == (500, "engine_failed", None)
    assert list(attach(dispatcher).sent) == [stream]


def test_a_call_that_was_added_and_only_waits_is_not_blamed(dispatcher):
    station, running, waiting = attach(dispatcher), submit(dispatcher, "running"), submit(dispatcher, "waiting")
    station.link.on_news(Adding(station.sent[waiting][0]))
    start(station, running)
    dispatcher.detach(station)
    assert (running.replays, waiting.replays) == (1, 0)


def test_a_suspect_waits_for_an_empty_replica_and_has_it_alone_until_it_gains_a_token(dispatcher):
    busy, stream = attach(dispatcher), submit(dispatcher, "stream")
    suspect, later = submit(dispatcher, "suspect", SUSPECT_AFTER), submit(dispatcher, "later")
    assert (list(busy.sent), list(dispatcher.unsent)) == ([stream, later], [suspect])
    replacement = attach(dispatcher)
    dispatcher.route = lambda ticket, stations: stations[-1]
    submit(dispatcher, "beside")
    assert list(replacement.sent) == [suspect]
    step(replacement, suspect)
    assert submit(dispatcher, "after") in replacement.sent


def test_a_replica_is_cleared_for_a_suspect_if_no_replacement_comes(dispatcher):
    first, second = attach(dispatcher), attach(dispatcher)
    dispatcher.route = lambda ticket, stations: min(stations, key=lambda station: len(station.sent))
    streams = [submit(dispatcher, name) for name in "abc"]
    suspect = submit(dispatcher, "suspect", SUSPECT_AFTER)
    suspect.lost_engine_at = time.monotonic() - 1000
    dispatcher.dispatch()
    assert (set(first.sent), list(second.sent)) == (set(streams), [suspect])
    assert isinstance(second.link.commands[-2], Cancel)


def test_metrics_are_served_while_no_engine_is_attached_after_a_draft(dispatcher, metrics):
    station, stats = attach(dispatcher), Stats(max_draft_tokens=3)
    stats.drafted["lookup", 2] = stats.accepted["lookup", 2] = 5
    station.link.on_news(Report([], stats))
    dispatcher.detach(station)
    (family,) = (one for one in metrics.collect() if one.name == "vllm:spec_decode_num_accepted_tokens_per_pos")
    assert [sample.value for sample in family.samples] == [0, 0, 5]


def test_calls_count_as_waiting_while_the_engine_is_in_a_long_step(dispatcher, metrics):
    station = attach(dispatcher)
    start(station, submit(dispatcher, "long prompt"))
    waiting = [submit(dispatcher, "short"), submit(dispatcher, "two choices", n=2)]
    assert (metrics.stats.running, metrics.stats.waiting) == (1, 3)
    dispatcher.withdraw(waiting[1])
    assert metrics.stats.waiting == 1


def test_preemptions_and_replays_count_as_time_in_the_queue(dispatcher, monkeypatch):
    def after(seconds):
        clock.now += seconds

    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    for module in (request_state, gateway):
        monkeypatch.setattr(module, "time", clock)
    station, ticket = attach(dispatcher), submit(dispatcher, "long reply")
    exchange = Exchange("id", "POST", clock.now, ticket=ticket)
    after(1), start(station, ticket)
    after(2), step(station, ticket)
    after(4), step(station, ticket)
    step(station)  # it has lost its slot
    after(8), step(station, ticket)
    after(16), step(station, ticket)
    dispatcher.detach(station)
    after(32)
    summary = exchange.summary()
    phases = [summary[f"{phase}_seconds"] for phase in ("queue", "prefill", "decode", "ttft")]
    assert (phases, summary["seconds"]) == ([1 + 8 + 32, 2, 4 + 16, 3], 63)
