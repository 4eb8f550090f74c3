"""Times engines in turns of a quarter of a second, so that a machine whose speed wanders treats them alike."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from specserve.engine.engine import Engine
from specserve.engine.messages import Request

_TURN_SECONDS = 0.25


class Finish(NamedTuple):
    seconds: float
    replies: list[list[int]]


def race(entries: Mapping[str, tuple[Engine, Sequence[Request]]], concurrency: int = 1) -> dict[str, Finish]:
    """Each engine answers its requests, so many at a time."""
    replies = {name: {request.id: list[int]() for request in requests} for name, (_, requests) in entries.items()}
    unfinished = {name: _steps(*entry, concurrency, replies[name]) for name, entry in entries.items()}
    seconds = dict.fromkeys(entries, 0.0)
    while unfinished:
        name, started = min(unfinished, key=seconds.__getitem__), time.perf_counter()
        for _ in unfinished[name]:
            if time.perf_counter() - started > _TURN_SECONDS:
                break
        else:
            del unfinished[name]
        # What a GPU still has queued is this engine's too.
        waiting = entries[name][0].runner.backend.stopwatch()
        waiting.lap()
        seconds[name] += time.perf_counter() - started
    return {name: Finish(seconds[name], [*replies[name].values()]) for name in entries}


def _steps(
    engine: Engine, requests: Sequence[Request], concurrency: int, replies: dict[str, list[int]]
) -> Iterator[None]:
    unsent, running = list(reversed(requests)), 0
    while unsent or running:
        while unsent and running < concurrency:
            engine.add(unsent.pop())
            running += 1
        for update in engine.step():
            replies[update.request_id] += update.tokens
            running -= update.finish_reason is not None
        yield
