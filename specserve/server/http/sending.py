"""Sends JSON of any size without holding up the event loop, and notices when its client hangs up."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterator
from typing import Any, TypeVar

from fastapi import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from specserve.server.http.json_writer import SLICE_BYTES, json_pieces, next_slice

T = TypeVar("T")


async def until_hang_up(work: Coroutine[Any, Any, T], receive: Receive) -> T:
    """The request's body must have been read."""
    working, hang_up = asyncio.create_task(work), asyncio.create_task(_hang_up(receive))
    try:
        await asyncio.wait([working, hang_up], return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        hang_up.cancel()
    if not working.done():
        raise ClientDisconnect
    return working.result()


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def send_json(value: Any, send: Send) -> None:
    """With a length if it fits one slice, and otherwise in chunks."""
    pieces = json_pieces(value)
    content = await asyncio.to_thread(next_slice, pieces)
    is_whole = len(content) < SLICE_BYTES
    length = [(b"content-length", str(len(content)).encode())] if is_whole else []
    headers = [*length, (b"content-type", b"application/json")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send({"type": "http.response.body", "body": content, "more_body": not is_whole})
    if not is_whole:
        await send_pieces(pieces, send)
        await send({"type": "http.response.body", "body": b""})


async def send_pieces(pieces: Iterator[str], send: Send) -> None:
    while True:
        content = await asyncio.to_thread(next_slice, pieces)
        await send({"type": "http.response.body", "body": content, "more_body": True})
        if len(content) < SLICE_BYTES:
            return


async def in_slices(content: bytes) -> AsyncIterator[bytes]:
    """Sent at once, all of it would be copied for each client that is slow to read it."""
    for start in range(0, len(content), SLICE_BYTES):
        yield content[start : start + SLICE_BYTES]


class SlicedJsonResponse(Response):
    def __init__(self, value: Any) -> None:
        super().__init__()
        self._value = value

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_hang_up(send_json(self._value, send), receive)
