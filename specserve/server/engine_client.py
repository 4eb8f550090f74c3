"""The API process's handle on the engine process."""

import asyncio
import contextlib
import subprocess
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe

from specserve.config import EngineConfig
from specserve.engine.messages import EngineInfo, Request, Stats, Update
from specserve.server.wire import Cancel, Report, ResetPrefixCache, StartupFailure, Warm


class EngineGoneError(RuntimeError):
    """The engine could not start, or has died."""


class EngineClient:
    """All methods belong to the event loop's thread."""

    def __init__(self, config: EngineConfig, on_report: Callable[[Report], None]) -> None:
        self._connection, theirs = Pipe()
        # -P, or a folder named specserve in the working directory would be imported in place of the package.
        command = [sys.executable, "-P", "-m", "specserve.server.engine_process", str(theirs.fileno())]
        self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
        theirs.close()
        self._connection.send(config)
        # Sending blocks when the engine does not read, and the event loop must not.
        self._sender = ThreadPoolExecutor(max_workers=1)

        self._loop = asyncio.get_running_loop()
        self.described: asyncio.Future[EngineInfo] = self._loop.create_future()
        self.warm: asyncio.Future[None] = self._loop.create_future()
        self.gone: asyncio.Future[str] = self._loop.create_future()
        self.stats = Stats()
        self.open_choices = 0
        self._on_report = on_report
        self._inboxes: dict[str, asyncio.Queue[Update | None]] = {}
        self._commands_sent = 0
        self._report_due_since: float | None = None
        threading.Thread(target=self._listen, daemon=True).start()

    def seconds_stalled(self) -> float:
        """For how long the engine has had work without reporting a step."""
        return 0.0 if self._report_due_since is None else time.monotonic() - self._report_due_since

    @contextlib.contextmanager
    def generate(self, requests: list[Request]) -> Iterator[AsyncIterator[Update]]:
        """Yields the requests' updates. Leaving the block cancels whatever has not finished."""
        inbox: asyncio.Queue[Update | None] = asyncio.Queue()
        unfinished = sum(request.params.n for request in requests)

        async def updates() -> AsyncIterator[Update]:
            nonlocal unfinished
            while unfinished:
                if self.gone.done() or (update := await inbox.get()) is None:
                    raise EngineGoneError(self.gone.result())
                if update.finish_reason:
                    unfinished -= 1
                    self.open_choices -= 1
                yield update

        ids = {request.id for request in requests}
        self._inboxes.update(dict.fromkeys(ids, inbox))
        self.open_choices += unfinished
        self._send(requests)
        try:
            yield updates()
        finally:
            self.open_choices -= unfinished
            for request_id in ids:
                del self._inboxes[request_id]
            if unfinished:
                self._send(Cancel(ids))

    def reset_prefix_cache(self) -> None:
        self._send(ResetPrefixCache())

    def close(self) -> None:
        self._end("the server is shutting down")
        self._process.kill()  # it holds nothing that is worth a clean exit, and it may be stuck
        self._process.wait()

    def _send(self, command: object) -> None:
        self._commands_sent += 1
        self._report_due_since = self._report_due_since or time.monotonic()
        self._sender.submit(self._connection.send, command)  # if it fails, `_listen` reports why

    def _listen(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            with contextlib.suppress(EOFError, OSError):
                while True:
                    self._loop.call_soon_threadsafe(self._receive, self._connection.recv())
            self._loop.call_soon_threadsafe(self._end, f"the engine process ended with status {self._process.wait()}")

    def _receive(self, message: EngineInfo | Warm | StartupFailure | Report) -> None:
        if isinstance(message, EngineInfo):
            self.described.set_result(message)
        elif isinstance(message, Warm):
            self.warm.set_result(None)
        elif isinstance(message, StartupFailure):
            self._end(message.reason)
        else:
            self._on_report(message)
            self.stats = message.stats
            has_work = self.stats.running or self.stats.waiting or message.commands_seen < self._commands_sent
            self._report_due_since = time.monotonic() if has_work else None
            for update in message.updates:
                if inbox := self._inboxes.get(update.request_id):
                    inbox.put_nowait(update)

    def _end(self, reason: str) -> None:
        if not self.gone.done():
            self.gone.set_result(reason)
        for inbox in self._inboxes.values():
            inbox.put_nowait(None)
