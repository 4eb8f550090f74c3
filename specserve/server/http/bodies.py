"""Reads and checks bodies, within bounds on their size, their number and their time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import Request

from specserve.server.api.calls import Call
from specserve.server.http.errors import ApiError
from specserve.server.http.worker_threads import WorkerThreads

MAX_BODY_BYTES = 8 << 20
MAX_UNCHECKED_BYTES = 16 * MAX_BODY_BYTES
MAX_UNTRIED_GRAMMARS = 256
_SMALL_BODY_BYTES = 32 << 10


class Bodies:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._unchecked_bytes, self._untried = timeout, 0, 0
        # Apart, so that an ordinary chat never waits behind large bodies or slow grammars, even under the same key.
        self._for_small, self._for_large, self._for_grammars = WorkerThreads(4), WorkerThreads(4), WorkerThreads(1)

    def threads_for(self, content: bytes, may_grow: bool = False) -> WorkerThreads:
        return self._for_large if may_grow or len(content) > _SMALL_BODY_BYTES else self._for_small

    @asynccontextmanager
    async def reading(self, request: Request) -> AsyncIterator[bytes]:
        """The body counts against the bound until the block ends."""
        content = bytearray()
        try:
            await self._read(request, content)
            yield bytes(content)
        finally:
            self._unchecked_bytes -= len(content)

    async def try_grammar(self, call: Call, caller: str) -> None:
        if not call.has_untried_grammar:
            return
        busy = ApiError(429, "too many new grammars are waiting to be compiled", code="queue_full")
        if self._untried >= MAX_UNTRIED_GRAMMARS:
            raise busy
        self._untried += 1
        try:
            async with asyncio.timeout(max(self._timeout, 30)):
                await self._for_grammars.run(caller, call.try_grammar)
        except TimeoutError:
            raise busy from None
        finally:
            self._untried -= 1

    async def _read(self, request: Request, content: bytearray) -> None:
        stated = int(request.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(self._timeout):
                async for piece in request.stream():
                    content += piece
                    self._unchecked_bytes += len(piece)
                    if max(stated, len(content)) > MAX_BODY_BYTES:
                        raise ApiError(400, f"the body is larger than {MAX_BODY_BYTES} bytes", code="request_too_large")
                    if self._unchecked_bytes > MAX_UNCHECKED_BYTES and len(content) > 64 << 10:
                        raise ApiError(429, "too many large requests are arriving at once", code="queue_full")
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {self._timeout:g} seconds") from None
