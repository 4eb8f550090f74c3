"""How the server's tasks and threads run beside each other."""

import asyncio
import gc
import sys
from collections.abc import Coroutine
from typing import Any


async def first_failure(*work: Coroutine[Any, Any, object]) -> None:
    """Runs all to their ends. If one fails, it cancels the others and raises that one's error as it is."""
    try:
        async with asyncio.TaskGroup() as group:
            for coroutine in work:
                group.create_task(coroutine)
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


def tune_interpreter() -> None:
    """For a process that tokens pass through."""
    # A token waits for the GIL several times on its way out. Python's usual 5 ms each would add up to a pause.
    sys.setswitchinterval(0.0005)
    # A step makes a few objects for each request, which die by the next step. At Python's usual threshold of 700,
    # every step of a large batch would start a collection that frees nothing.
    gc.set_threshold(10_000)
