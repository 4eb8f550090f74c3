"""Accepts connections within the limit on open files, and closes those that send no request."""

import asyncio
import json
import resource
import socket
import ssl
import time
from collections.abc import Callable
from http import HTTPStatus
from itertools import islice
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from specserve.server.http import anthropic_errors
from specserve.server.http.chunk_writer import ChunkWriter
from specserve.server.http.errors import ApiError, too_many_connections

MAX_OPEN_FILES = 65536
MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 64
LISTEN_BACKLOG = 4096
_FILES_KEPT_FREE = 128  # for the server's own use: engines, logs, /proc
_SECONDS_TO_SEND_A_REQUEST = 0.1  # before a full server may close a new connection for a newer one
_SECONDS_TO_SHAKE_HANDS = 1.0  # likewise, for the round trips of TLS
_ACCEPTS_AT_ONCE = 32


def raise_open_files_limit() -> int:
    """Returns the limit that now holds."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, MAX_OPEN_FILES)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return wanted


async def _accept_one(listener: socket.socket) -> socket.socket:
    """uvloop's `sock_accept` always waits for the loop's next pass, which is too slow for a burst on a busy server."""
    try:
        return listener.accept()[0]
    except BlockingIOError:
        return (await asyncio.get_running_loop().sock_accept(listener))[0]


class Connections:
    """A connection is idle from its opening, and from the end of each response, until a request's head is complete."""

    def __init__(self, open_files: int, client_timeout: float, tls: ssl.SSLContext | None = None) -> None:
        self.client_timeout = client_timeout
        timeouts = {"ssl_handshake_timeout": client_timeout, "ssl_shutdown_timeout": client_timeout}
        self._tls_options: dict[str, Any] = {"ssl": tls, **timeouts} if tls else {}
        self._capacity = max(16, open_files - max(_FILES_KEPT_FREE, open_files // 16))
        self.max_requests = self._capacity * 3 // 4  # the rest is room in which to refuse requests and answer probes
        self.open: set[HttpConnection] = set()
        self.num_requests = 0
        self.idle_since: dict[HttpConnection, float] = {}  # the oldest first
        self._opening: dict[asyncio.Task[None], float] = {}  # since when, the oldest first

    async def accept(self, listener: socket.socket, protocol: Callable[["Connections"], "HttpConnection"]) -> None:
        """Until it is cancelled."""
        listener.setblocking(False)
        while True:
            for _ in range(_ACCEPTS_AT_ONCE):
                await self._make_room()
                try:
                    accepted = await _accept_one(listener)
                except OSError:  # the client has left already, or the whole machine is out of files
                    await asyncio.sleep(0.05)
                    continue
                self.open.add(connection := protocol(self))
                opening = asyncio.create_task(self._open(connection, accepted))
                self._opening[opening] = time.monotonic()
                opening.add_done_callback(self._opening.pop)
            await asyncio.sleep(0)

    async def _open(self, connection: "HttpConnection", accepted: socket.socket) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(lambda: connection, accepted, **self._tls_options)
        except (OSError, asyncio.CancelledError):  # in the TLS handshake, so the protocol never hears of the connection
            self.open.discard(connection)

    async def _make_room(self) -> None:
        while len(self.open) >= self._capacity:
            long_enough = time.monotonic() - _SECONDS_TO_SEND_A_REQUEST
            for connection, since in list(islice(self.idle_since.items(), _ACCEPTS_AT_ONCE)):
                if since < long_enough:
                    connection.refuse(too_many_connections())
            for opening, since in islice(self._opening.items(), _ACCEPTS_AT_ONCE):
                if self._tls_options and since < time.monotonic() - _SECONDS_TO_SHAKE_HANDS:
                    opening.cancel()
            await asyncio.sleep(0.002)


class HttpConnection(HttpToolsProtocol):
    def __init__(self, pool: Connections, **uvicorn_state: Any) -> None:
        super().__init__(**uvicorn_state)
        self._pool = pool
        self._unanswered: list[RequestResponseCycle] = []
        self._head_bytes, self.url = 0, b""
        self._deadline: asyncio.TimerHandle | None = None

    def refuse(self, error: ApiError) -> None:
        """Answers before there is a request, so that one which is on its way hears why, and closes."""
        self._end_idling()
        if not self.transport.is_closing():
            is_anthropic = anthropic_errors.MESSAGES_PATH.encode() in self.url  # of this request, or of the last
            body = json.dumps(anthropic_errors.body(error) if is_anthropic else error.body())
            head = f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}\r\ncontent-type: application/json\r\n"
            head += f"content-length: {len(body)}\r\nretry-after: 1\r\nconnection: close\r\n\r\n"
            self.transport.write((head + body).encode())
            self.transport.close()
        if self.scheme == "https":  # TLS closes only when the client answers, and this one may never do so
            self.loop.call_later(_SECONDS_TO_SEND_A_REQUEST, self.transport.abort)

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._begin_idling()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_idling()
        self._pool.open.discard(self)
        self._pool.num_requests -= bool(self._unanswered)
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            cycle.disconnected = True
            cycle.message_event.set()
        self._unanswered = []
        super().connection_lost(exc)

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._deadline and self.scope and "method" not in self.scope:  # a head has begun, and is not complete
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES:
                self.refuse(ApiError(431, f"the request's headers are larger than {MAX_HEAD_BYTES} bytes"))

    def on_headers_complete(self) -> None:
        if len(self._unanswered) == MAX_PIPELINED:
            raise ValueError("too many pipelined requests")  # the parser stops, and uvicorn closes the connection
        super().on_headers_complete()
        self._end_idling()
        self._pool.num_requests += not self._unanswered
        self._unanswered.append(self.cycle)
        self.scope["state"]["chunk_writer"] = ChunkWriter(self.cycle)
        if self._pool.num_requests > self._pool.max_requests:
            self.scope["state"]["is_over_capacity"], self.cycle.keep_alive = True, False

    def on_response_complete(self) -> None:
        if self._unanswered:
            # The writer, the cycle and the scope refer to each other, so they would wait for the garbage collector.
            del self._unanswered.pop(0).scope["state"]["chunk_writer"]
            if not self._unanswered:
                self._pool.num_requests -= 1
                self._begin_idling()
        super().on_response_complete()

    def _begin_idling(self) -> None:
        seconds = self._pool.client_timeout
        self._pool.idle_since[self] = time.monotonic()
        too_slow = ApiError(408, f"no request arrived within {seconds:g} seconds")
        self._deadline = self.loop.call_later(seconds, self.refuse, too_slow)

    def _end_idling(self) -> None:
        self._pool.idle_since.pop(self, None)
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None
