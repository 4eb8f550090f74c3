"""Keeps Python's garbage collector away from what start-up creates."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# A step makes and drops a few objects for each request. At Python's default of 700, each step would start a collection.
_OBJECTS_BETWEEN_COLLECTIONS = 10_000


@contextmanager
def long_lived_objects() -> Iterator[None]:
    """Importing torch and transformers makes a million objects that never die. Scanning them again and again
    takes seconds of start-up, and would later stall a step at each full collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        gc.enable()
