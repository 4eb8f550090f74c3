"""The response that runs a call, streamed or not, and cancels it the moment that its client hangs up."""

import asyncio
from collections.abc import Iterable

from fastapi import Response
from starlette.types import Receive, Scope, Send

from specserve.engine.messages import Update
from specserve.server.api.calls import Call, Json
from specserve.server.api.events import event_pieces
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http.chunk_writer import ChunkWriter
from specserve.server.http.errors import ApiError
from specserve.server.http.gateway import Exchange
from specserve.server.http.json_writer import SLICE_BYTES, next_slice
from specserve.server.http.sending import send_json, send_pieces, until_hang_up
from specserve.server.served_model import ServedModel

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
KEEP_ALIVE_SECONDS = 10.0


class _DirectOutlet:
    """Writes an update that only adds text as it arrives, which saves waking the stream's task."""

    def __init__(self, call: Call, writer: ChunkWriter) -> None:
        self._call, self._writer = call, writer

    def try_send(self, update: Update, fingerprint: str | None) -> bool:
        if not self._writer.is_ready():
            return False
        if fingerprint:
            self._call.answered_by(fingerprint)
        content = self._call.events_from_templates(update)
        if content is None:
            return False
        self._writer.write(content)
        return True


class GenerationResponse(Response):
    def __init__(self, call: Call, model: ServedModel) -> None:
        super().__init__()
        self._call, self._model = call, model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange.of(scope)
        rate, writer = exchange.caller.tokens, ChunkWriter.of(scope)
        outlet = _DirectOutlet(self._call, writer) if writer and self._call.stream else None
        # Here, with no await before the call is counted, so that a burst cannot slip past a limit.
        exchange.caller.check_tokens()
        with self._call.running(), self._model.running(self._call.requests, exchange.arrived, rate, outlet) as state:
            exchange.request_state = state
            rate.spend(state.prompt_tokens)
            try:
                await until_hang_up(
                    self._stream(state, send, outlet) if self._call.stream else self._whole(state, send), receive
                )
            finally:
                if not state.started:
                    rate.spend(-state.prompt_tokens)
        if self._call.recording:
            self._call.recording.finish(state.fingerprint)

    async def _whole(self, state: RequestState, send: Send) -> None:
        await state.wait_for_end()
        updates = [update async for update in state.updates()]
        self._call.answered_by(state.fingerprint)
        await send_json(lambda: self._call.whole(updates), send)

    async def _stream(self, state: RequestState, send: Send, outlet: _DirectOutlet | None) -> None:
        await state.wait_for_start()  # so that a call which never leaves the queue gets a status that says so
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            while self._call.KEEP_ALIVE and not await state.has_news_within(KEEP_ALIVE_SECONDS):
                await send({"type": "http.response.body", "body": self._call.KEEP_ALIVE, "more_body": True})
            async for update in state.updates():
                self._call.answered_by(state.fingerprint)
                if not (outlet and outlet.try_send(update, state.fingerprint)):
                    await self._send_update(update, send)
                if state.has_unsent:
                    await asyncio.sleep(0)  # nothing above has to wait, and the other streams would starve
        except ApiError as error:
            await self._end_stream(self._call.failure_chunks(error), send)
            raise
        await self._end_stream(self._call.last_chunks(), send)

    async def _send_update(self, update: Update, send: Send) -> None:
        events = self._call.events_from_templates(update)
        if events is not None:
            await send({"type": "http.response.body", "body": events, "more_body": True})
            return
        is_quick, pieces = self._call.is_quick_to_write(update), event_pieces(self._call.chunks(update))
        if is_quick:
            if content := next_slice(pieces):
                await send({"type": "http.response.body", "body": content, "more_body": True})
            if len(content) < SLICE_BYTES:
                return
        await send_pieces(pieces, send)

    async def _end_stream(self, last: Iterable[Json], send: Send) -> None:
        await send({"type": "http.response.body", "body": "".join(event_pieces(last)).encode() + self._call.STREAM_END})
