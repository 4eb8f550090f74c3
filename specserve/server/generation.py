"""The response that runs a call, streamed or not, and cancels it the moment that its client hangs up."""

import asyncio
import json
from collections.abc import Iterable

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from specserve.server.api_errors import ApiError
from specserve.server.calls import Call, Json
from specserve.server.gateway import Exchange
from specserve.server.served_model import ServedModel
from specserve.server.tickets import Ticket

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
_SCORES_WORTH_A_THREAD = 64


def _dump(value: Json) -> bytes:
    # ASCII only: some clients split events at every Unicode line break, such as U+2028 in a reply.
    return json.dumps(value, separators=(",", ":")).encode()


def _events(values: Iterable[Json]) -> bytes:
    return b"".join(
        (f"event: {value['type']}\n".encode() if "type" in value else b"") + b"data: " + _dump(value) + b"\n\n"
        for value in values
    )


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class GenerationResponse(Response):
    def __init__(self, call: Call, model: ServedModel) -> None:
        super().__init__()
        self._call, self._model = call, model

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange.of(scope)
        ticket, rate = Ticket(self._call.requests, exchange.arrived), exchange.caller.tokens
        # Here, with no await before the call is counted, so that a burst cannot slip past a limit.
        exchange.caller.check_tokens()
        with self._model.running(ticket):
            exchange.ticket = ticket
            rate.spend(ticket.prompt_tokens)
            ticket.watchers.append(lambda update: rate.spend(len(update.tokens)))
            reply = asyncio.create_task(self._stream(ticket, send) if self._call.stream else self._whole(ticket, send))
            hang_up = asyncio.create_task(_hang_up(receive))
            try:
                await asyncio.wait([reply, hang_up], return_when=asyncio.FIRST_COMPLETED)
            finally:
                reply.cancel()
                hang_up.cancel()
                if not ticket.started:
                    rate.spend(-ticket.prompt_tokens)
        if not reply.done():
            raise ClientDisconnect
        reply.result()

    async def _whole(self, ticket: Ticket, send: Send) -> None:
        updates = [update async for update in ticket.updates()]
        self._call.answered_by(ticket.fingerprint)
        # In a thread: a long reply's logprobs take a while to write out.
        content = await asyncio.to_thread(lambda: _dump(self._call.whole(updates)))
        headers = Response(content, media_type="application/json").raw_headers
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": content})

    async def _stream(self, ticket: Ticket, send: Send) -> None:
        await ticket.wait_for_start()  # so that a call which never leaves the queue gets a status that says so
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        call = self._call
        try:
            async for update in ticket.updates():
                call.answered_by(ticket.fingerprint)
                is_large = update.prompt_scores or len(update.scores) > _SCORES_WORTH_A_THREAD
                events = (
                    await asyncio.to_thread(_events, call.chunks(update)) if is_large else _events(call.chunks(update))
                )
                if events:
                    await send({"type": "http.response.body", "body": events, "more_body": True})
                await asyncio.sleep(0)  # with a backlog nothing above waits, and the other streams would starve
        except ApiError as error:
            await send({"type": "http.response.body", "body": _events([call.failure(error)]) + call.STREAM_END})
            raise
        await send({"type": "http.response.body", "body": _events(call.last_chunks()) + call.STREAM_END})
