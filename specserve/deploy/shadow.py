"""Runs a copy of a call on another variant, for comparison alone."""

import asyncio
import contextlib
import time

from specserve.deploy.evidence import sample_of
from specserve.deploy.variant import Variant
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http.errors import ApiError

_running: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


def cast_shadow(variant: Variant, original: RequestState) -> None:
    if variant.fits(original):
        task = asyncio.create_task(_run(variant, original))
        _running.add(task)
        task.add_done_callback(_running.discard)


async def _run(variant: Variant, original: RequestState) -> None:
    assert variant.model
    copy = RequestState(original.requests, time.monotonic())  # stands for the call if the queue refuses it
    with contextlib.suppress(ApiError), variant.model.running(original.requests, copy.arrived) as copy:
        async for _ in copy.updates():
            pass
    variant.evidence.add(sample_of(copy, has_failed=bool(copy.error or copy.open_choices)))
    while original.open_choices and not original.is_withdrawn:
        await asyncio.sleep(0.1)
    if not any(request_state.open_choices or request_state.error for request_state in (copy, original)):
        for key, choice in original.choices.items():
            variant.evidence.compare(copy.choices[key].tokens.tolist(), choice.tokens.tolist())
