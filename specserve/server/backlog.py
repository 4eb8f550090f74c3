"""Holds the calls that the engine process has received, and adds their choices to the engine a few at a time.

A call may have thousands of choices. Adding all at once would pause every stream, and hold all their prompts as lists.
"""

import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from specserve.engine.messages import Request, Update

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from specserve.engine.engine import Engine

_SECONDS_A_STEP = 0.005
# A compilation cannot be stopped. With several threads, one whose client has left holds up nobody else's.
_COMPILER_THREADS = 4


@dataclass(eq=False)
class _Call:
    requests: list[Request]  # all with the same grammar
    grammar: "Future[LLMatcher] | None"
    num_unadded: int
    num_in_engine: int = 0
    adding: Iterator[None] | None = None


class Backlog:
    def __init__(self, engine: "Engine", on_adding: Callable[[str], None], on_compiled: Callable[[], None]) -> None:
        """`on_adding` is told a request's id before the engine works on its call. `on_compiled` runs in any thread."""
        self._engine, self._on_adding, self._on_compiled = engine, on_adding, on_compiled
        self._compiler = ThreadPoolExecutor(_COMPILER_THREADS)
        self._calls = deque[_Call]()  # that have choices left to add
        self._call_of: dict[str, _Call] = {}
        # Enough to fill every slot, and to fill it again at once.
        self._most_in_engine = 2 * engine.info.limits.max_num_seqs

    @property
    def is_empty(self) -> bool:
        return not self._calls

    @property
    def can_add(self) -> bool:
        return any(map(self._is_ready, self._calls))

    def put(self, requests: list[Request]) -> None:
        compiling = None
        if grammar := requests[0].grammar:
            compiling = self._compiler.submit(self._engine.compiler.matcher, grammar)
            compiling.add_done_callback(lambda _: self._on_compiled())
        call = _Call(requests, compiling, sum(request.num_choices for request in requests))
        self._calls.append(call)
        self._call_of.update((request.id, call) for request in requests)

    def cancel(self, request_ids: set[str]) -> None:
        """Of whole calls."""
        for call in {self._call_of[request_id] for request_id in request_ids if request_id in self._call_of}:
            if call.grammar:
                call.grammar.cancel()
            self._calls.remove(call)
            self._forget(call)
        self._engine.cancel(request_ids)

    def count_finished(self, updates: Iterable[Update]) -> None:
        for update in updates:
            if update.finish_reason and (call := self._call_of.get(update.request_id)):
                call.num_in_engine -= 1

    def add_some(self) -> None:
        """A call that is cut short goes to the back, so that calls take turns."""
        deadline = time.perf_counter() + _SECONDS_A_STEP
        for call in [call for call in self._calls if self._is_ready(call)]:
            self._calls.remove(call)
            self._on_adding(call.requests[0].id)
            self._add(call, deadline)
            if call.num_unadded:
                self._calls.append(call)
            else:
                self._forget(call)
            if time.perf_counter() > deadline:
                return

    def _is_ready(self, call: _Call) -> bool:
        return call.num_in_engine < self._most_in_engine and (call.grammar is None or call.grammar.done())

    def _add(self, call: _Call, deadline: float) -> None:
        if call.adding is None:
            call.adding = self._engine.add_gradually(call.requests, call.grammar.result() if call.grammar else None)
        for _ in call.adding:
            call.num_unadded -= 1
            call.num_in_engine += 1
            if not self._is_ready(call) or time.perf_counter() > deadline:
                return

    def _forget(self, call: _Call) -> None:
        for request in call.requests:
            del self._call_of[request.id]
