"""The API process's handle on one engine process."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, Protocol

from specserve.engine.messages import EngineInfo
from specserve.server.engine_client.messages import (
    Command,
    Credentials,
    Message,
    News,
    Report,
    StartupFailure,
    Warm,
    send_command,
)


class EngineGoneError(RuntimeError):
    """The engine could not start, or could not start again."""


class Peer(Protocol):
    """An engine process, here or on another machine."""

    @property
    def connection(self) -> Connection: ...

    def interrupt(self) -> None:
        """Ends it, without waiting."""

    def ending(self) -> str:
        """Once its connection has closed."""


class EngineLink:
    """All methods belong to the event loop's thread. Nothing is heard from the engine after `ended`."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self.on_news: Callable[[News], None] = lambda news: None
        # Sending blocks when the engine does not read, and the event loop must not.
        self._sender = ThreadPoolExecutor(max_workers=1)
        self._loop = asyncio.get_running_loop()
        self.described: asyncio.Future[EngineInfo] = self._loop.create_future()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self._warm: asyncio.Future[Warm] = self._loop.create_future()
        self.credentials: Credentials | None = None
        self.refusal: StartupFailure | None = None
        self._reason: str | None = None
        self._report_due_since: float | None = None
        threading.Thread(target=self._listen, daemon=True).start()

    async def warm_up(self) -> Warm:
        outcomes: list[asyncio.Future[Any]] = [self._warm, self.ended]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self.ended.done():
            raise EngineGoneError(self.ended.result())
        return self._warm.result()

    async def watch(self, stall_timeout: float) -> str:
        """Until the engine has died, or has stalled and been killed. Returns what happened."""
        while not self.ended.done():
            if self._report_due_since and time.monotonic() - self._report_due_since > stall_timeout:
                self._reason = f"the engine finished no step in {stall_timeout:g} seconds"
                self._peer.interrupt()
                await asyncio.wait([self.ended], timeout=stall_timeout)  # a process can be stuck in a driver
                self._end(self._reason)
            await asyncio.wait([self.ended], timeout=min(1.0, stall_timeout / 10))
        return self.ended.result()

    def send(self, command: Command) -> None:
        self.expect_report()
        self._sender.submit(send_command, self._peer.connection, command)  # if it fails, `_listen` reports why

    def expect_report(self) -> None:
        """For work that the engine's last report did not know of."""
        self._report_due_since = self._report_due_since or time.monotonic()

    def close(self) -> None:
        self._peer.interrupt()

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._loop.call_soon_threadsafe(self._receive, self._peer.connection.recv())
            self._loop.call_soon_threadsafe(self._end, self._peer.ending())

    def _receive(self, message: Message) -> None:
        if isinstance(message, EngineInfo):
            self.described.set_result(message)
        elif isinstance(message, Credentials):
            self.credentials = message
        elif isinstance(message, Warm):
            self._warm.set_result(message)
        elif isinstance(message, StartupFailure):
            self._reason, self.refusal = message.reason, message
        elif not self.ended.done():
            has_work = not isinstance(message, Report) or message.stats.running or message.stats.waiting
            self._report_due_since = time.monotonic() if has_work else None
            self.on_news(message)

    def _end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(self._reason or reason)
