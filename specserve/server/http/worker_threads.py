"""Threads for the work of checking requests. Callers take turns at them, and abandoned work is dropped."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar
from weakref import WeakValueDictionary

from specserve.process.abandonment import run_until_abandoned

T = TypeVar("T")


class WorkerThreads:
    def __init__(self, count: int) -> None:
        self._threads, self._per_caller = ThreadPoolExecutor(count), max(1, count // 2)
        self._shares = WeakValueDictionary[str, asyncio.Semaphore]()

    async def run(self, caller: str, work: Callable[[], T]) -> T:
        """Cancelling this stops the work at its next `stop_if_abandoned`."""
        abandoned = threading.Event()
        # A caller's further work waits here and not in the threads' queue, so others get ahead of it.
        share = self._shares.setdefault(caller, asyncio.Semaphore(self._per_caller))
        async with share:
            try:
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, run_until_abandoned, work, abandoned)
            finally:
                abandoned.set()
