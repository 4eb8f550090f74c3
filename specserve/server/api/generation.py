"""The response that runs a call, streamed or not, and cancels it the moment that its client hangs up."""

import asyncio
from collections.abc import Iterable, Iterator

from fastapi import Response
from starlette.types import Receive, Scope, Send

from specserve.engine.messages import Update
from specserve.server.api.calls import Call, Json
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http.errors import ApiError
from specserve.server.http.gateway import Exchange
from specserve.server.http.json_writer import SLICE_BYTES, json_pieces, next_slice
from specserve.server.http.sending import send_json, send_pieces, until_hang_up
from specserve.server.served_model import ServedModel

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def _events(values: Iterable[Json]) -> Iterator[str]:
    for value in values:
        yield f"event: {value['type']}\ndata: " if "type" in value else "data: "
        yield from json_pieces(value)
        yield "\n\n"


class GenerationResponse(Response):
    def __init__(self, call: Call, model: ServedModel) -> None:
        super().__init__()
        self._call, self._model = call, model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange.of(scope)
        state, rate = RequestState(self._call.requests, exchange.arrived), exchange.caller.tokens
        # Here, with no await before the call is counted, so that a burst cannot slip past a limit.
        exchange.caller.check_tokens()
        with self._model.running(state):
            exchange.request_state = state
            rate.spend(state.prompt_tokens)
            state.watchers.append(lambda update: rate.spend(len(update.tokens)))
            try:
                await until_hang_up(
                    self._stream(state, send) if self._call.stream else self._whole(state, send), receive
                )
            finally:
                if not state.started:
                    rate.spend(-state.prompt_tokens)

    async def _whole(self, state: RequestState, send: Send) -> None:
        await state.wait_for_end()
        updates = [update async for update in state.updates()]
        self._call.answered_by(state.fingerprint)
        await send_json(lambda: self._call.whole(updates), send)

    async def _stream(self, state: RequestState, send: Send) -> None:
        await state.wait_for_start()  # so that a call which never leaves the queue gets a status that says so
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for update in state.updates():
                self._call.answered_by(state.fingerprint)
                await self._send_update(update, send)
                await asyncio.sleep(0)  # with a backlog nothing above waits, and the other streams would starve
        except ApiError as error:
            await self._end_stream([self._call.failure(error)], send)
            raise
        await self._end_stream(self._call.last_chunks(), send)

    async def _send_update(self, update: Update, send: Send) -> None:
        is_quick, pieces = self._call.is_quick_to_write(update), _events(self._call.chunks(update))
        if is_quick:
            if content := next_slice(pieces):
                await send({"type": "http.response.body", "body": content, "more_body": True})
            if len(content) < SLICE_BYTES:
                return
        await send_pieces(pieces, send)

    async def _end_stream(self, last: Iterable[Json], send: Send) -> None:
        await send({"type": "http.response.body", "body": "".join(_events(last)).encode() + self._call.STREAM_END})
