"""Holds Ctrl-C back until work that cannot be left half done has ended."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A second Ctrl-C does not wait."""
    handler, held = signal.getsignal(signal.SIGINT), list[bool]()
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return

    def hold(*_: object) -> None:
        held.append(True)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, hold)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(signal.SIGINT, None)
