"""A call that has been accepted, from its arrival to its end, on however many engines that takes."""

import asyncio
import time
from array import array
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from specserve.engine.messages import Request, Update
from specserve.scheduler.score_table import ScoreTable
from specserve.server.http.errors import ApiError, internal_error

# Engines that a call may lose in a row without gaining a token: before it runs alone, and before it is given up.
ISOLATE_AFTER_CRASHES, FAIL_AFTER_CRASHES = 3, 6
MAX_REPLAYS = 100
# What the server holds for one client: a reply that is not streamed, or what a slow reader has yet to take.
MAX_UNSENT_TOKENS, MAX_UNSENT_LOGPROBS = 1 << 21, 1 << 22


@dataclass(slots=True, eq=False)
class ChoiceState:
    prompt_length: int
    tokens: "array[int]" = field(default_factory=lambda: array("i"))  # all that engines have committed
    first_update: float = 0.0
    last_update: float = 0.0
    has_finished: bool = False
    unsent: Update | None = None  # what the client has yet to take, joined


class Observer:
    """Is told what happens to a call, as it happens. This one ignores it all."""

    def note_start(self, state: "RequestState") -> None:
        pass

    def note_update(self, state: "RequestState", choice: ChoiceState, update: Update, now: float) -> None:
        """The choice has the update's tokens already, and still has the `last_update` of the one before."""


class Outlet(Protocol):
    def try_send(self, update: Update, fingerprint: str | None) -> bool:
        """Writes the update to the client without waiting, or returns False and leaves it for `updates`."""


class RequestState:
    """Times are from `time.monotonic`, and 0 until they come. Only one task may wait on it."""

    def __init__(
        self, requests: list[Request], arrived: float, observer: Observer | None = None, outlet: Outlet | None = None
    ) -> None:
        self.requests, self.priority, self.caller = requests, requests[0].priority, requests[0].caller
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.arrived, self.queued = arrived, time.monotonic()
        self.started = self.first_token = self.last_token = self.lost_engine_at = 0.0
        self.generated_tokens = self.cached_tokens = self.replays = 0
        self.error: ApiError | None = None
        self.is_withdrawn = False
        self.fingerprint: str | None = None  # of the variant that answers
        self.choices = {
            (request.id, index): ChoiceState(len(request.prompt)) for request in requests for index in request.choices
        }
        self._observer, self._outlet = observer or Observer(), outlet
        self._num_unfinished = len(self.choices)
        self._unsent = deque[ChoiceState]()  # the choices that have an update for the client, the oldest first
        self._waiter: asyncio.Future[None] | None = None
        self._consecutive_crashes = self._unsent_tokens = 0
        num_top = requests[0].params.logprobs
        self._most_unsent = min(MAX_UNSENT_TOKENS, MAX_UNSENT_LOGPROBS // (1 + (num_top or 0)))
        self._paused_at = self._paused_in_prefill = self._paused_in_decode = 0.0

    @property
    def open_choices(self) -> int:
        return 0 if self.error else self._num_unfinished

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    @property
    def must_run_alone(self) -> bool:
        return self._consecutive_crashes >= ISOLATE_AFTER_CRASHES

    def remaining(self, id_suffix: str = "") -> list[Request]:
        """What an engine must be sent in order to go on from here."""
        choices: dict[str, dict[int, Sequence[int]]] = {}
        for (request_id, index), choice in self.choices.items():
            if not choice.has_finished:
                choices.setdefault(request_id, {})[index] = choice.tokens[:]
        unfinished = (request for request in self.requests if request.id in choices)
        return [replace(request, id=request.id + id_suffix, resumed=choices[request.id]) for request in unfinished]

    def start(self) -> None:
        self.started = self.started or time.monotonic()
        self._observer.note_start(self)
        self._wake()

    def pause(self) -> None:
        """It has lost its slots or its engine. It counts as waiting until its next token."""
        if self.started and not self._paused_at:
            self._paused_at = self.last_token or time.monotonic()

    def paused_seconds(self, now: float) -> tuple[float, float]:
        """Before its first token, and after it."""
        current = now - self._paused_at if self._paused_at else 0.0
        if self.first_token:
            return self._paused_in_prefill, self._paused_in_decode + current
        return self._paused_in_prefill + current, 0.0

    def deliver(self, update: Update, now: float, more_follow: bool = False) -> None:
        """If later updates have arrived already, this one is held, so that they are all written as one chunk."""
        num_tokens = len(update.tokens)
        if update.finish_reason == "error":
            status = 500 if update.error_code == "nan_logits" else 400
            self.fail(ApiError(status, f"the reply cannot go on: {update.stop_reason}", code=update.error_code))
        elif self._unsent_tokens + num_tokens > self._most_unsent:
            message = f"the reply has over {self._most_unsent} unread tokens; stream it, or split the request"
            self.fail(ApiError(400, message, code="reply_too_large"))
        if self.error:
            return
        if self._paused_at:
            self._paused_in_prefill, self._paused_in_decode = self.paused_seconds(now)
            self._paused_at = 0.0
        self._consecutive_crashes, self.last_token = 0, now
        self.generated_tokens += num_tokens

        choice = self.choices[update.request_id, update.index]
        if not choice.first_update:
            choice.first_update, self.first_token = now, self.first_token or now
            self.cached_tokens += update.num_cached if update.index == 0 else 0
        choice.tokens.fromlist(update.tokens)
        if update.finish_reason:
            choice.has_finished = True
            self._num_unfinished -= 1
        self._observer.note_update(self, choice, update, now)
        choice.last_update = now

        # While the reader waits, it has written all that it took, so the outlet cannot overtake it.
        if self._waiter is None or self._outlet is None:
            self._hold(choice, update)
            self._wake()
        elif self._unsent:  # `_send_held` is due
            self._hold(choice, update)
        elif more_follow:
            self._hold(choice, update)
            self._waiter.get_loop().call_soon(self._send_held)
        elif not self._outlet.try_send(update, self.fingerprint):
            self._hold(choice, update)
            self._wake()

    def _send_held(self) -> None:
        """Like `deliver`, it wakes the reader only for what the outlet cannot write."""
        try:
            while self._unsent and self._waiter and not self._waiter.cancelled() and self._outlet:
                assert self._unsent[0].unsent is not None
                if self._outlet.try_send(self._unsent[0].unsent, self.fingerprint):
                    self._take_update()
                else:
                    self._wake()
        except Exception as fault:
            self.fail(internal_error(fault, self.requests[0].id))
            self._wake()

    def _hold(self, choice: ChoiceState, update: Update) -> None:
        """Joins a choice's unsent updates, so that a client that reads slowly costs no more memory than its reply."""
        self._unsent_tokens += len(update.tokens)
        if choice.unsent is None:
            choice.unsent = update
            self._unsent.append(choice)
        else:
            if update.scores and isinstance(choice.unsent.scores, list):
                choice.unsent.scores = ScoreTable(choice.unsent.scores)
            choice.unsent.absorb(update)

    def _take_update(self) -> Update:
        choice = self._unsent.popleft()
        update, choice.unsent = choice.unsent, None
        assert update is not None
        self._unsent_tokens -= len(update.tokens)
        return update

    def fail(self, error: ApiError) -> None:
        if self.open_choices:
            self.error = error
            self._wake()

    def lose_engine(self) -> None:
        """It may have been the cause. A call that kills engines must not kill them all."""
        self._consecutive_crashes, self.replays = self._consecutive_crashes + 1, self.replays + 1
        self.lost_engine_at = time.monotonic()
        self.pause()
        if self._consecutive_crashes >= FAIL_AFTER_CRASHES or self.replays > MAX_REPLAYS:
            self.fail(ApiError(500, f"the engine failed {self.replays} times on this request", code="engine_failed"))

    async def wait_for_start(self) -> None:
        while not (self.started or self.error):
            await self._next_change()
        if self.error:
            raise self.error

    async def has_news_within(self, seconds: float) -> bool:
        """Whether `updates` has something to give by then, be it only its end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.open_choices and not self._unsent:
                    await self._next_change()
        self._waiter = None  # or the outlet would take the reader for waiting
        return bool(self._unsent) or not self.open_choices

    async def wait_for_end(self) -> None:
        while self.open_choices:
            await self._next_change()
        if self.error:
            raise self.error

    async def updates(self) -> AsyncIterator[Update]:
        while self._unsent or self.open_choices:
            if self._unsent:
                yield self._take_update()
            else:
                await self._next_change()
        if self.error:
            raise self.error

    def _next_change(self) -> asyncio.Future[None]:
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.cancelled():
            waiter.set_result(None)
