"""Sends requests to engines, and takes them back from one that has gone, to be replayed on another."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Generic, TypeVar

from specserve.engine.messages import Stats
from specserve.server.engine_client.link import EngineLink
from specserve.server.engine_client.messages import Adding, Cancel, EngineMessage, Report, ResetPrefixCache, Started
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http.errors import internal_error

_SECONDS_FOR_A_REPLACEMENT = 120


@dataclass(eq=False)
class EngineHandle:
    """A warm engine, and what it has been sent."""

    link: EngineLink
    stats: Stats = field(default_factory=Stats)
    # Each sending has request ids of its own, or a late message about an earlier one could be taken for it.
    sent: dict[RequestState, list[str]] = field(default_factory=dict)
    owners: dict[str, RequestState] = field(default_factory=dict)
    started: set[RequestState] = field(default_factory=set)
    adding: RequestState | None = None

    @property
    def name(self) -> str:
        return "the engine"

    @property
    def at_work(self) -> set[RequestState]:
        """The calls that can be the cause if the engine fails now."""
        return self.started | ({self.adding} if self.adding and self.adding in self.sent else set())

    @property
    def is_isolated(self) -> bool:
        return any(state.must_run_alone for state in self.sent)

    def drop(self, state: RequestState) -> set[str]:
        self.started.discard(state)
        ids = set(self.sent.pop(state))
        for request_id in ids:
            del self.owners[request_id]
        return ids


S = TypeVar("S", bound=EngineHandle)


class Dispatcher(Generic[S]):
    def __init__(self, on_stats: Callable[[Stats], None]) -> None:
        self.handles: list[S] = []
        self.unsent: dict[RequestState, None] = {}
        self._on_stats, self._sendings = on_stats, count()
        self._num_open_choices = 0
        self._earlier_stats: Stats | None = None  # of the engines that have ended

    @property
    def active(self) -> Sequence[S]:
        """The engines that get new work."""
        return self.handles

    def route(self, state: RequestState, handles: Sequence[S]) -> S:
        return handles[0]

    def attach(self, handle: S) -> None:
        self.handles.append(handle)
        self.dispatch()

    async def follow(self, handle: S, stall_timeout: float) -> str:
        """Takes an attached engine's messages until it ends, and returns why it did.

        Reports that have queued up are all taken before any stream runs, so each stream writes them as one chunk.
        """
        async for message in handle.link.messages(stall_timeout):
            self.handle_message(handle, message, more_follow=handle.link.has_messages)
        return handle.link.ended.result()

    def detach(self, handle: S) -> None:
        """Takes back the calls of an engine that has ended."""
        self.handles.remove(handle)
        self._earlier_stats = handle.stats.after(self._earlier_stats or Stats())
        for state in handle.at_work or handle.sent:
            state.lose_engine()
        self.unsent = {state: None for state in (*handle.sent, *self.unsent) if not state.error}
        self.dispatch()
        self._report_stats()

    def submit(self, state: RequestState) -> None:
        self.unsent[state] = None
        self.dispatch()
        self._report_stats()

    def withdraw(self, state: RequestState) -> None:
        for handle in self.handles:
            if state in handle.sent:
                handle.link.send(Cancel(handle.drop(state)))
        self.unsent.pop(state, None)
        self.dispatch()
        self._report_stats()

    def reset_prefix_cache(self) -> None:
        for handle in self.handles:
            handle.link.send(ResetPrefixCache())

    def dispatch(self) -> None:
        """A call that may be crashing engines runs alone until it gains a token, so other calls are not harmed."""
        if not self.unsent:
            return
        for crashing in [state for state in self.unsent if state.must_run_alone]:
            if empty := self._handles_for(crashing):
                self._send(crashing, empty)
        if free := [handle for handle in self.active if not handle.is_isolated]:
            for state in [state for state in self.unsent if not state.must_run_alone]:
                self._send(state, free)

    def _handles_for(self, crashing: RequestState) -> list[S]:
        """It waits for the replacement of the engine that it has lost. If none comes, another engine is cleared."""
        empty = [handle for handle in self.handles if not handle.sent]
        others = [handle for handle in self.handles if not handle.is_isolated]
        if empty or not others or time.monotonic() < crashing.lost_engine_at + _SECONDS_FOR_A_REPLACEMENT:
            return empty
        handle = min(others, key=lambda handle: len(handle.sent))
        for state in list(handle.sent):
            handle.link.send(Cancel(handle.drop(state)))
            state.pause()
            self.unsent[state] = None
        return [handle]

    def _send(self, state: RequestState, handles: Sequence[S]) -> None:
        del self.unsent[state]
        if requests := state.remaining(f"/{next(self._sendings)}"):
            handle = self.route(state, handles)
            handle.sent[state] = [request.id for request in requests]
            handle.owners.update(dict.fromkeys(handle.sent[state], state))
            handle.link.send(requests)

    def handle_message(self, handle: S, message: EngineMessage, more_follow: bool = False) -> None:
        handle.adding = handle.owners.get(message.request_id) if isinstance(message, Adding) else None
        if isinstance(message, Started):
            for started in filter(None, map(handle.owners.get, message.request_ids)):
                handle.started.add(started)
                started.start()
            handle.stats.running = message.num_running
            self._report_stats()
        elif isinstance(message, Report):
            self._take_report(handle, message, more_follow)

    def _take_report(self, handle: S, report: Report, more_follow: bool) -> None:
        now, has_finished = time.monotonic(), False
        for update in report.updates:
            if state := handle.owners.get(update.request_id):
                update.request_id = update.request_id.rpartition("/")[0]
                try:
                    state.deliver(update, now, more_follow)
                except Exception as fault:  # it may write to the client, and one call's fault must not end the others
                    state.fail(internal_error(fault, update.request_id))
                if update.finish_reason:
                    has_finished = True
                    if not (state.open_choices or state.error):
                        handle.drop(state)
        if report.running is not None:
            for state in handle.started.difference(map(handle.owners.get, report.running)):
                state.pause()
        handle.stats = report.stats
        if handle.sent:
            handle.link.expect_report()
        self.dispatch()
        self._report_stats(recount=has_finished)

    def _report_stats(self, recount: bool = True) -> None:
        if recount:  # here, since an engine learns of new calls only between its steps
            request_states = chain(self.unsent, *(handle.sent for handle in self.handles))
            self._num_open_choices = sum(state.open_choices for state in request_states)
        engines = [handle.stats for handle in self.handles]
        stats = engines[0].copy() if len(engines) == 1 else Stats.of_all(engines)
        if self._earlier_stats:
            stats = stats.after(self._earlier_stats)
        stats.waiting = max(0, self._num_open_choices - stats.running)
        self._on_stats(stats)
