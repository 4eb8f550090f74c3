"""Keeps Python's garbage collector away from what start-up creates."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def long_lived_objects() -> Iterator[None]:
    """Importing torch and transformers makes a million objects that never die. Scanning them again and again
    takes seconds of start-up, and would later stall a step at each full collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
