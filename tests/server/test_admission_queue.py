"""Who is refused, and when."""

import asyncio

import pytest

from specserve import SamplingParams
from specserve.engine.messages import Request, Update
from specserve.server.engine_client.admission_queue import AdmissionQueue
from specserve.server.engine_client.request_state import MAX_UNSENT_LOGPROBS, RequestState
from specserve.server.http.errors import ApiError


def in_a_loop(test):
    return lambda: asyncio.run(test())


def enter(admission_queue, priority=0, caller="", **params):
    request = Request("id", [1], SamplingParams(**params), priority=priority, caller=caller)
    admission_queue.enter(state := RequestState([request], 0), slots=1)
    return state


def start(admission_queue, state):
    state.start()
    admission_queue.note_start(state)


@in_a_loop
async def test_a_full_queue_sheds_the_latest_of_the_lowest_priority():
    admission_queue = AdmissionQueue(3, 60)
    start(admission_queue, running := enter(admission_queue, 9))
    request_states = [running, *(enter(admission_queue, priority) for priority in (5, 5, 0))]
    with pytest.raises(ApiError, match="full"):
        enter(admission_queue, 5)
    enter(admission_queue, -1)
    assert [state.error and state.error.status for state in request_states] == [None, None, 429, None]


@in_a_loop
async def test_only_a_call_that_has_not_started_expires():
    admission_queue = AdmissionQueue(9, 0.05)
    start(admission_queue, running := enter(admission_queue))
    with pytest.raises(ApiError, match="waited") as expiry:
        await enter(admission_queue).wait_for_start()
    assert (expiry.value.response().headers["retry-after"], expiry.value.status, running.error) == ("1", 503, None)


@in_a_loop
async def test_a_call_that_would_wait_too_long_is_refused_at_the_door():
    admission_queue = AdmissionQueue(1000, 39)
    for _ in range(8):  # each took two seconds to start
        (state := enter(admission_queue)).queued -= 2
        admission_queue._pace(state).last_start = 0
        start(admission_queue, state)
    for _ in range(5):
        enter(admission_queue)
    with pytest.raises(ApiError, match="10 seconds long"):
        enter(admission_queue)
    assert enter(admission_queue, -1).error is None


@in_a_loop
async def test_what_a_slow_client_has_not_read_is_one_update():
    state = enter(AdmissionQueue(1, 60))
    for token in range(1000):
        state.deliver(Update("id", 0, [token], "a", finish_reason="length" if token == 999 else None), now=1.0)
    assert [(update.tokens, update.text) async for update in state.updates()] == [([*range(1000)], "a" * 1000)]


@in_a_loop
async def test_a_key_that_fills_the_queue_leaves_half_of_it_to_the_others():
    admission_queue = AdmissionQueue(7, 60)
    enter(admission_queue, caller="batch", n=100)
    with pytest.raises(ApiError, match="full"):
        enter(admission_queue, caller="batch")
    for caller in "abcd":
        enter(admission_queue, caller=caller)
    with pytest.raises(ApiError, match="full"):
        enter(admission_queue, caller="e")


@in_a_loop
async def test_a_key_is_not_refused_for_the_wait_of_another_that_it_will_overtake():
    admission_queue = AdmissionQueue(1000, 40)
    for state in [enter(admission_queue, caller="batch") for _ in range(20)]:
        state.queued -= 30
    with pytest.raises(ApiError, match="30 seconds long"):
        enter(admission_queue, caller="batch")
    assert enter(admission_queue, caller="chat").error is None


@in_a_loop
async def test_a_reply_that_nobody_reads_cannot_grow_without_bound():
    state, most = enter(AdmissionQueue(1, 60), logprobs=20), MAX_UNSENT_LOGPROBS // 21
    state.deliver(Update("id", 0, [5] * most), now=1.0)
    await anext(state.updates())
    state.deliver(Update("id", 0, [5] * most), now=1.0)
    assert state.error is None
    state.deliver(Update("id", 0, [5]), now=1.0)
    assert (state.error.status, state.error.code) == (400, "reply_too_large")
