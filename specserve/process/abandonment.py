"""Lets work in a thread stop early, once the client that asked for it has left."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_abandoned = ContextVar[threading.Event | None]("abandoned", default=None)


class Abandoned(BaseException):
    """Like a task's cancellation, it is no `Exception`, so that no handler takes it for a fault of the request."""


def run_until_abandoned(work: Callable[[], T], abandoned: threading.Event) -> T:
    previous = _abandoned.set(abandoned)
    try:
        return work()
    finally:
        _abandoned.reset(previous)


def stop_if_abandoned() -> None:
    """Every loop whose length a request decides calls this. Outside `run_until_abandoned` it does nothing."""
    abandoned = _abandoned.get()
    if abandoned is not None and abandoned.is_set():
        raise Abandoned


@contextmanager
def stopping_at_calls_of(module: str) -> Iterator[None]:
    """For a library's loop, which cannot call `stop_if_abandoned` itself."""

    def on_call(frame: FrameType, event: str, argument: object) -> None:
        if frame.f_globals.get("__name__") == module:
            stop_if_abandoned()

    previous = sys.gettrace()
    sys.settrace(on_call if _abandoned.get() else previous)
    try:
        yield
    finally:
        sys.settrace(previous)
