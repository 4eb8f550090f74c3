"""A call that has been accepted, from its arrival to its end, on however many engines that takes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from specserve.engine.messages import Request, Update
from specserve.server.api_errors import ApiError

# Engines that a call may lose in a row without gaining a token: before it runs alone, and before it is given up.
SUSPECT_AFTER, GUILTY_AFTER = 3, 6
MAX_REPLAYS = 100


class Ticket:
    """Times are from `time.monotonic`, and 0 until they come."""

    def __init__(self, requests: list[Request], arrived: float) -> None:
        self.requests, self.priority = requests, requests[0].priority
        self.prompt_tokens = sum(len(request.prompt) for request in requests)
        self.arrived, self.queued = arrived, time.monotonic()
        self.started = self.first_token = self.last_token = 0.0
        self.generated_tokens = self.cached_tokens = self.replays = 0
        self.error: ApiError | None = None
        self.is_withdrawn = False
        self.on_start: Callable[[Ticket], None] = Ticket.start
        self.fingerprint: str | None = None  # of the variant that answers
        self.watchers: list[Callable[[Update], None]] = []  # they see each update as it comes, and keep none
        self._committed = {(request.id, index): list[int]() for request in requests for index in request.choices}
        self._backlog: dict[tuple[str, int], Update] = {}
        self._news = asyncio.Event()
        self._strikes = 0

    @property
    def open_choices(self) -> int:
        return 0 if self.error else len(self._committed)

    @property
    def is_suspect(self) -> bool:
        return self._strikes >= SUSPECT_AFTER

    def remaining(self) -> list[Request]:
        """What an engine must be sent in order to go on from here."""
        choices: dict[str, dict[int, list[int]]] = {}
        for (request_id, index), tokens in self._committed.items():
            choices.setdefault(request_id, {})[index] = tokens.copy()
        return [replace(request, resumed=choices[request.id]) for request in self.requests if request.id in choices]

    def start(self) -> None:
        self.started = self.started or time.monotonic()
        self._news.set()

    def deliver(self, update: Update) -> None:
        choice = update.request_id, update.index
        if update.finish_reason == "error":
            self.fail(ApiError(400, f"the reply cannot go on: {update.stop_reason}", code="constraint_failed"))
        if self.error:
            return
        self._strikes, self.last_token = 0, time.monotonic()
        self.first_token = self.first_token or self.last_token
        self.generated_tokens += len(update.tokens)
        self.cached_tokens += update.num_cached if update.index == 0 else 0
        self._committed[choice] += update.tokens
        if update.finish_reason:
            del self._committed[choice]
        for watch in self.watchers:
            watch(update)
        # Joined, so that a client that reads slowly costs no more than its reply.
        if (first := self._backlog.setdefault(choice, update)) is not update:
            first.absorb(update)
        self._news.set()

    def fail(self, error: ApiError) -> None:
        if self.open_choices:
            self.error = error
            self._news.set()

    def lose_engine(self) -> None:
        """It may have been the cause. A call that kills engines must not kill them all."""
        self._strikes, self.replays = self._strikes + 1, self.replays + 1
        if self._strikes >= GUILTY_AFTER or self.replays > MAX_REPLAYS:
            self.fail(ApiError(500, f"the engine failed {self.replays} times on this request", code="engine_failed"))

    async def wait_for_start(self) -> None:
        while not (self.started or self.error):
            await self._wait()
        if self.error:
            raise self.error

    async def updates(self) -> AsyncIterator[Update]:
        while self._backlog or self.open_choices:
            if self._backlog:
                yield self._backlog.pop(next(iter(self._backlog)))
            else:
                await self._wait()
        if self.error:
            raise self.error

    async def _wait(self) -> None:
        self._news.clear()
        await self._news.wait()
