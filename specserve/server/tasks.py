"""How the server's tasks and threads run beside each other."""

import asyncio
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


def switch_threads_often() -> None:
    """A token waits for the GIL several times on its way out. Python's usual 5 ms each would add up to a pause."""
    sys.setswitchinterval(0.0005)
