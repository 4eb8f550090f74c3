"""The API process's handle on one engine process."""

import asyncio
import contextlib
import threading
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, Protocol

from specserve.config.speculation import DrafterSource
from specserve.engine.messages import DrafterInfo, EngineInfo
from specserve.server.engine_client.messages import (
    Command,
    Credentials,
    DrafterRefusal,
    EngineMessage,
    Message,
    Report,
    StartupFailure,
    Warm,
)
from specserve.server.engine_client.wire import receive_messages, send_command

# Times the stall timeout. A GPU may have to compile and tune kernels for a new drafter, between two steps.
_PATIENCE_WITH_A_DRAFTER = 10


class EngineGoneError(RuntimeError):
    """The engine could not start, or could not start again."""


class Peer(Protocol):
    """An engine process, here or on another machine."""

    @property
    def connection(self) -> Connection: ...

    def interrupt(self) -> None:
        """Ends the process, without waiting for it."""

    def ending(self) -> str:
        """Says how the process ended. Call it once its connection has closed."""


class EngineLink:
    """All methods belong to the event loop's thread. Nothing is heard from the engine after `ended`."""

    def __init__(self, peer: Peer) -> None:
        self._peer = peer
        self._inbox = asyncio.Queue[EngineMessage | None]()  # None after the last
        # Sending blocks when the engine does not read, and the event loop must not.
        self._sender = ThreadPoolExecutor(max_workers=1)
        self._loop = asyncio.get_running_loop()
        self.described: asyncio.Future[EngineInfo] = self._loop.create_future()
        self.ended: asyncio.Future[str] = self._loop.create_future()
        self._warm: asyncio.Future[Warm] = self._loop.create_future()
        self.credentials: Credentials | None = None
        self.refusal: StartupFailure | None = None
        self.drafter = DrafterInfo("")  # it is told before the engine is warm
        self._drafter_answer: asyncio.Future[DrafterInfo | DrafterRefusal] | None = None
        self._reason: str | None = None
        self._report_due_since: float | None = None
        threading.Thread(target=self._listen, daemon=True).start()

    @property
    def has_messages(self) -> bool:
        return not self._inbox.empty()

    async def warm_up(self) -> Warm:
        outcomes: list[asyncio.Future[Any]] = [self._warm, self.ended]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        if self.ended.done():
            raise EngineGoneError(self.ended.result())
        return self._warm.result()

    async def messages(self, stall_timeout: float) -> AsyncIterator[EngineMessage]:
        """Until the engine has died, or has stalled and been killed. `ended` then says what happened."""
        watchdog = asyncio.create_task(self._kill_at_a_stall(stall_timeout))
        try:
            while (message := await self._inbox.get()) is not None:
                # Not on arrival: an `expect_report` for an earlier message would then outlive a report of no more work.
                has_work = not isinstance(message, Report) or message.stats.running or message.stats.waiting
                self._report_due_since = time.monotonic() if has_work else None
                yield message
        finally:
            watchdog.cancel()

    def send(self, command: Command) -> None:
        self.expect_report()
        self._sender.submit(send_command, self._peer.connection, command)  # if it fails, `_listen` reports why

    async def load_drafter(self, source: DrafterSource) -> DrafterInfo | DrafterRefusal:
        """One at a time, on a warm engine."""
        self._drafter_answer = answer = self._loop.create_future()
        self._sender.submit(send_command, self._peer.connection, source)
        outcomes: list[asyncio.Future[Any]] = [answer, self.ended]
        await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        return answer.result() if answer.done() else DrafterRefusal(f"the engine has ended: {self.ended.result()}")

    def expect_report(self) -> None:
        """For work that the engine's last report did not know of."""
        self._report_due_since = self._report_due_since or time.monotonic()

    def close(self) -> None:
        self._peer.interrupt()

    async def _kill_at_a_stall(self, stall_timeout: float) -> None:
        while not self.ended.done():
            limit = stall_timeout * (_PATIENCE_WITH_A_DRAFTER if self._drafter_answer else 1)
            if self._report_due_since and time.monotonic() - self._report_due_since > limit:
                self._reason = f"the engine finished no step in {limit:g} seconds"
                self._peer.interrupt()
                await asyncio.wait([self.ended], timeout=stall_timeout)  # a process can be stuck in a driver
                self._end(self._reason)
            await asyncio.wait([self.ended], timeout=min(1.0, stall_timeout / 10))

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            for message in receive_messages(self._peer.connection):
                self._loop.call_soon_threadsafe(self._receive, message)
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
        elif isinstance(message, DrafterInfo | DrafterRefusal):
            self._receive_drafter(message)
        elif not self.ended.done():
            self._inbox.put_nowait(message)

    def _receive_drafter(self, answer: DrafterInfo | DrafterRefusal) -> None:
        if isinstance(answer, DrafterInfo):
            self.drafter = answer
        if self._drafter_answer:
            self._drafter_answer.set_result(answer)
            self._drafter_answer = None
            self._report_due_since = self._report_due_since and time.monotonic()  # the pause was no stall

    def _end(self, reason: str) -> None:
        if not self.ended.done():
            self.ended.set_result(self._reason or reason)
            self._inbox.put_nowait(None)
