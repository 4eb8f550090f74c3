"""Writes a chunk of a streamed response straight to its connection, past the layers of ASGI."""

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import RequestResponseCycle


class ChunkWriter:
    """Those layers look only at a response's start, but each would cost every token a coroutine call."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle

    @staticmethod
    def of(scope: Scope) -> "ChunkWriter | None":
        """None under any HTTP server but ours."""
        writer: ChunkWriter | None = scope.get("state", {}).get("chunk_writer")
        return writer

    def is_ready(self) -> bool:
        """If it is not, use ASGI's `send`, which waits for a slow reader."""
        cycle = self._cycle
        return cycle.chunked_encoding is True and not (cycle.flow.write_paused or cycle.disconnected)

    def write(self, content: bytes) -> None:
        if content:  # an empty chunk would end the response
            self._cycle.transport.write(b"%x\r\n%b\r\n" % (len(content), content))
