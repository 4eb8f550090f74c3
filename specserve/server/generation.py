"""The response that runs a call, streamed or not, and cancels it the moment that its client hangs up."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from specserve.engine.messages import Update
from specserve.server.api_errors import ApiError
from specserve.server.calls import Call, Json
from specserve.server.engine_client import EngineClient, EngineGoneError
from specserve.server.metrics import CallTimer

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _dump(value: Json) -> bytes:
    # ASCII only: some clients split events at every Unicode line break, such as U+2028 in a reply.
    return json.dumps(value, separators=(",", ":")).encode()


def _events(values: Iterable[Json]) -> bytes:
    return b"".join(b"data: " + _dump(value) + b"\n\n" for value in values)


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    def __init__(self, call: Call, engine: EngineClient, timer: CallTimer, max_open_choices: int) -> None:
        super().__init__()
        self._call, self._engine, self._timer, self._max_open_choices = call, engine, timer, max_open_choices

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Here, with no await before the choices are counted, so that a burst cannot slip past the limit.
        if self._engine.open_choices >= self._max_open_choices:
            raise ApiError(429, "the queue is full; try again shortly", code="rate_limit_exceeded")
        with self._engine.generate(self._call.requests) as updates:
            reply = self._stream(updates, send) if self._call.stream else self._whole(updates, scope, receive, send)
            tasks = [asyncio.create_task(reply), asyncio.create_task(_hang_up(receive))]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
            for task in done:
                task.result()

    async def _whole(self, updates: AsyncIterator[Update], scope: Scope, receive: Receive, send: Send) -> None:
        collected = []
        try:
            async for update in updates:
                self._timer.record(update)
                collected.append(update)
        except EngineGoneError as error:
            raise ApiError(503, str(error)) from error
        # In a thread: a long reply's logprobs take a while to write out.
        content = await asyncio.to_thread(lambda: _dump(self._call.whole(collected)))
        await Response(content, media_type="application/json")(scope, receive, send)

    async def _stream(self, updates: AsyncIterator[Update], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for update in updates:
                self._timer.record(update)
                chunks = self._call.chunks(update)
                events = await asyncio.to_thread(_events, chunks) if update.prompt_scores else _events(chunks)
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                await asyncio.sleep(0)  # with a backlog nothing above waits, and the other streams would starve
            ending = _events(self._call.last_chunks())
        except EngineGoneError as error:
            ending = _events([ApiError(503, str(error)).body()])
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})
