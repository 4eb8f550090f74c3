"""Who is refused, and when."""

import asyncio

import pytest

from specserve import SamplingParams
from specserve.engine.messages import Request, Update
from specserve.server.engine_client.admission_queue import Waitlist
from specserve.server.engine_client.request_state import MAX_UNSENT_LOGPROBS, Ticket
from specserve.server.http.errors import ApiError


def in_a_loop(test):
    return lambda: asyncio.run(test())


def enter(waitlist, priority=0, caller="", **params):
    request = Request("id", [1], SamplingParams(**params), priority=priority, caller=caller)
    waitlist.enter(ticket := Ticket([request], 0), slots=1)
    return ticket


@in_a_loop
async def test_a_full_queue_sheds_the_latest_of_the_lowest_priority():
    waitlist = Waitlist(3, 60)
    waitlist.start(running := enter(waitlist, 9))
    tickets = [running, *(enter(waitlist, priority) for priority in (5, 5, 0))]
    with pytest.raises(ApiError, match="full"):
        enter(waitlist, 5)
    enter(waitlist, -1)
    assert [ticket.error and ticket.error.status for ticket in tickets] == [None, None, 429, None]


@in_a_loop
async def test_only_a_call_that_has_not_started_expires():
    waitlist = Waitlist(9, 0.05)
    waitlist.start(running := enter(waitlist))
    with pytest.raises(ApiError, match="waited") as expiry:
        await enter(waitlist).wait_for_start()
    assert (expiry.value.response().headers["retry-after"], expiry.value.status, running.error) == ("1", 503, None)


@in_a_loop
async def test_a_call_that_would_wait_too_long_is_refused_at_the_door():
    waitlist = Waitlist(1000, 39)
    for _ in range(8):  # each took two seconds to start
        (ticket := enter(waitlist)).queued -= 2
        waitlist._pace(ticket).last_start = 0
        waitlist.start(ticket)
    for _ in range(5):
        enter(waitlist)
    with pytest.raises(ApiError, match="10 seconds long"):
        enter(waitlist)
    assert enter(waitlist, -1).error is None


@in_a_loop
async def test_what_a_slow_client_has_not_read_is_one_update():
    ticket = enter(Waitlist(1, 60))
    for token in range(1000):
        ticket.deliver(Update("id", 0, [token], "a", finish_reason="length" if token == 999 else None))
    assert [(update.tokens, update.text) async for update in ticket.updates()] == [([*range(1000)], "a" * 1000)]


@in_a_loop
async def test_a_key_that_fills_the_queue_leaves_half_of_it_to_the_others():
    waitlist = Waitlist(7, 60)
    enter(waitlist, caller="batch", n=100)
    with pytest.raises(ApiError, match="full"):
        enter(waitlist, caller="batch")
    for caller in "abcd":
        enter(waitlist, caller=caller)
    with pytest.raises(ApiError, match="full"):
        enter(waitlist, caller="e")


@in_a_loop
async def test_a_key_is_not_refused_for_the_wait_of_another_that_it_will_overtake():
    waitlist = Waitlist(1000, 40)
    for ticket in [enter(waitlist, caller="batch") for _ in range(20)]:
        ticket.queued -= 30
    with pytest.raises(ApiError, match="30 seconds long"):
        enter(waitlist, caller="batch")
    assert enter(waitlist, caller="chat").error is None


@in_a_loop
async def test_a_reply_that_nobody_reads_cannot_grow_without_bound():
    ticket, most = enter(Waitlist(1, 60), logprobs=20), MAX_UNSENT_LOGPROBS // 21
    ticket.deliver(Update("id", 0, [5] * most))
    await anext(ticket.updates())
    ticket.deliver(Update("id", 0, [5] * most))
    assert ticket.error is None
    ticket.deliver(Update("id", 0, [5]))
    assert (ticket.error.status, ticket.error.code) == (400, "reply_too_large")
