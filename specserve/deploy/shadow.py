"""Runs a copy of a call on another variant, for comparison alone."""

import asyncio
import contextlib
import time
from collections import defaultdict

from specserve.deploy.evidence import sample_of
from specserve.deploy.variant import Variant
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http.errors import ApiError

_running: set[asyncio.Task[None]] = set()  # the event loop holds tasks only weakly


def cast_shadow(variant: Variant, original: RequestState) -> None:
    if variant.fits(original):
        _running.add(task := asyncio.create_task(_run(variant, original, _watch(original))))
        task.add_done_callback(_running.discard)


def _watch(request_state: RequestState) -> dict[tuple[str, int], list[int]]:
    tokens = defaultdict[tuple[str, int], list[int]](list)
    request_state.watchers.append(lambda update: tokens[update.request_id, update.index].extend(update.tokens))
    return tokens


async def _run(variant: Variant, original: RequestState, answer: dict[tuple[str, int], list[int]]) -> None:
    assert variant.model
    shadow = _watch(copy := RequestState(original.requests, time.monotonic()))
    with contextlib.suppress(ApiError), variant.model.running(copy):
        async for _ in copy.updates():
            pass
    variant.evidence.add(sample_of(copy, has_failed=bool(copy.error or copy.open_choices)))
    while original.open_choices and not original.is_withdrawn:
        await asyncio.sleep(0.1)
    if not any(request_state.open_choices or request_state.error for request_state in (copy, original)):
        for choice, tokens in answer.items():
            variant.evidence.compare(shadow[choice], tokens)
