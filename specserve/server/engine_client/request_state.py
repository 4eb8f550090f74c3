"""A call that has been accepted, from its arrival to its end, on however many engines that takes."""

import asyncio
import time
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace

from specserve.engine.messages import Request, Update
from specserve.scheduler.score_table import ScoreTable
from specserve.server.http.errors import ApiError

# Engines that a call may lose in a row without gaining a token: before it runs alone, and before it is given up.
SUSPECT_AFTER, GUILTY_AFTER = 3, 6
MAX_REPLAYS = 100
# What the server holds for one client: a reply that is not streamed, or what a slow reader has yet to take.
MAX_UNSENT_TOKENS, MAX_UNSENT_LOGPROBS = 1 << 21, 1 << 22


class RequestState:
    """Times are from `time.monotonic`, and 0 until they come."""

    def __init__(self, requests: list[Request], arrived: float) -> None:
        self.requests, self.priority, self.caller = requests, requests[0].priority, requests[0].caller
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.arrived, self.queued = arrived, time.monotonic()
        self.started = self.first_token = self.last_token = self.lost_engine_at = 0.0
        self.generated_tokens = self.cached_tokens = self.replays = 0
        self.error: ApiError | None = None
        self.is_withdrawn = False
        self.on_start: Callable[[RequestState], None] = RequestState.start
        self.fingerprint: str | None = None  # of the variant that answers
        self.watchers: list[Callable[[Update], None]] = []  # they see each update as it comes, and keep none
        self._committed = {(request.id, index): array("i") for request in requests for index in request.choices}
        self._backlog: dict[tuple[str, int], Update] = {}
        self._news = asyncio.Event()
        self._strikes = self._unsent_tokens = 0
        num_top = requests[0].params.logprobs
        self._most_unsent = min(MAX_UNSENT_TOKENS, MAX_UNSENT_LOGPROBS // (1 + (num_top or 0)))
        self._paused_at = self._paused_in_prefill = self._paused_in_decode = 0.0

    @property
    def open_choices(self) -> int:
        return 0 if self.error else len(self._committed)

    @property
    def is_suspect(self) -> bool:
        return self._strikes >= SUSPECT_AFTER

    def remaining(self, id_suffix: str = "") -> list[Request]:
        """What an engine must be sent in order to go on from here."""
        choices: dict[str, dict[int, Sequence[int]]] = {}
        for (request_id, index), tokens in self._committed.items():
            choices.setdefault(request_id, {})[index] = tokens[:]
        unfinished = (request for request in self.requests if request.id in choices)
        return [replace(request, id=request.id + id_suffix, resumed=choices[request.id]) for request in unfinished]

    def start(self) -> None:
        self.started = self.started or time.monotonic()
        self._news.set()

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

    def deliver(self, update: Update) -> None:
        choice = update.request_id, update.index
        if update.finish_reason == "error":
            status = 500 if update.error_code == "nan_logits" else 400
            self.fail(ApiError(status, f"the reply cannot go on: {update.stop_reason}", code=update.error_code))
        elif self._unsent_tokens + len(update.tokens) > self._most_unsent:
            message = f"the reply has over {self._most_unsent} unread tokens; stream it, or split the request"
            self.fail(ApiError(400, message, code="reply_too_large"))
        if self.error:
            return
        self._strikes, self.last_token = 0, time.monotonic()
        self._paused_in_prefill, self._paused_in_decode = self.paused_seconds(self.last_token)
        self._paused_at, self.first_token = 0.0, self.first_token or self.last_token
        self.generated_tokens += len(update.tokens)
        self.cached_tokens += update.num_cached if update.index == 0 else 0
        self._committed[choice].extend(update.tokens)
        if update.finish_reason:
            del self._committed[choice]
        for watch in self.watchers:
            watch(update)
        self._hold(choice, update)

    def _hold(self, choice: tuple[str, int], update: Update) -> None:
        """Joined, so that a client that reads slowly costs no more than its reply."""
        self._unsent_tokens += len(update.tokens)
        if (first := self._backlog.setdefault(choice, update)) is not update:
            if isinstance(first.scores, list):
                first.scores = ScoreTable(first.scores)
            first.absorb(update)
        self._news.set()

    def fail(self, error: ApiError) -> None:
        if self.open_choices:
            self.error = error
            self._news.set()

    def lose_engine(self) -> None:
        """It may have been the cause. A call that kills engines must not kill them all."""
        self._strikes, self.replays = self._strikes + 1, self.replays + 1
        self.lost_engine_at = time.monotonic()
        self.pause()
        if self._strikes >= GUILTY_AFTER or self.replays > MAX_REPLAYS:
            self.fail(ApiError(500, f"the engine failed {self.replays} times on this request", code="engine_failed"))

    async def wait_for_start(self) -> None:
        while not (self.started or self.error):
            await self._wait()
        if self.error:
            raise self.error

    async def wait_for_end(self) -> None:
        while self.open_choices:
            await self._wait()
        if self.error:
            raise self.error

    async def updates(self) -> AsyncIterator[Update]:
        while self._backlog or self.open_choices:
            if self._backlog:
                update = self._backlog.pop(next(iter(self._backlog)))
                self._unsent_tokens -= len(update.tokens)
                yield update
            else:
                await self._wait()
        if self.error:
            raise self.error

    async def _wait(self) -> None:
        self._news.clear()
        await self._news.wait()
