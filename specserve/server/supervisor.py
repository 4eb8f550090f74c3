"""Keeps an engine running, and replays on a new one the calls that a dead one leaves."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from specserve.config import EngineConfig
from specserve.engine.messages import EngineInfo, Stats
from specserve.server.engine_link import EngineGoneError, EngineLink
from specserve.server.settings import ServerConfig
from specserve.server.tickets import Ticket
from specserve.server.wire import Cancel, Report, ResetPrefixCache, Started

logger = logging.getLogger(__name__)

_PATIENCE = 10  # times the first load, for a new engine to come up


def pinned(config: EngineConfig, info: EngineInfo) -> EngineConfig:
    """For an engine that must give the same bits. A hub id, `auto` and free memory could come to mean otherwise."""
    return replace(
        config,
        model=str(info.folder),
        revision=None,
        tokenizer=str(info.tokenizer.folder),
        chat_template=info.tokenizer.chat_template,
        device=info.device,
        max_model_len=info.limits.max_model_len,
    )


def _stamps(folder: Path) -> list[tuple[str, int, int]]:
    paths = (path for pattern in ("*.safetensors", "*.bin", "*config.json") for path in folder.glob(pattern))
    return sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists())


class Supervisor:
    def __init__(self, config: EngineConfig, server: ServerConfig) -> None:
        self._config, self._server = config, server
        self.link = EngineLink(config, server.log_format, self._hear)
        self.on_start: Callable[[Ticket], None] = Ticket.start
        self.on_stats: Callable[[Stats], None] = lambda stats: None
        self.on_restart: Callable[[], None] = lambda: None
        self.warm = asyncio.Event()
        self.trouble: str | None = None  # from an engine's end until the next has finished a step
        self.device_bytes = 0
        self._stats = self._earlier_stats = Stats()
        self._is_up = False
        self._unsent: dict[Ticket, None] = {}
        self._sent: dict[Ticket, bool] = {}  # with whether this engine has started it
        self._owners: dict[str, Ticket] = {}

    async def run(self) -> None:
        """Until it is cancelled. Raises EngineGoneError if an engine cannot start."""
        try:
            began = time.monotonic()
            self.device_bytes = (await self.link.warm_up()).device_bytes
            info = self.link.described.result()
            config, stamps = pinned(self._config, info), _stamps(info.folder)
            patience = max(self._server.stall_timeout, _PATIENCE * (time.monotonic() - began))
            self.warm.set()
            while True:
                self._is_up = True
                self._dispatch()
                self._take_back(await self.link.watch(self._server.stall_timeout))
                await self._start_again(config, patience)
                if _stamps(info.folder) != stamps:
                    raise EngineGoneError(f"{self.trouble}, and the files in {info.folder} have changed since it began")
                self.on_restart()
                self.trouble = self.trouble if self._unsent else None
        finally:
            self.link.close()

    def submit(self, ticket: Ticket) -> None:
        self._owners.update({request.id: ticket for request in ticket.requests})
        self._unsent[ticket] = None
        self._dispatch()

    def withdraw(self, ticket: Ticket) -> None:
        for request in ticket.requests:
            del self._owners[request.id]
        self._unsent.pop(ticket, None)
        if self._sent.pop(ticket, None) is not None:
            self.link.send(Cancel({request.id for request in ticket.requests}))
        self._dispatch()

    def reset_prefix_cache(self) -> None:
        if self._is_up:
            self.link.send(ResetPrefixCache())

    def _dispatch(self) -> None:
        """A suspect runs alone until it gains a token, so that only the guilty are blamed further."""
        if not (self._is_up and self._unsent) or any(ticket.is_suspect for ticket in self._sent):
            return
        for ticket in [ticket for ticket in self._unsent if ticket.is_suspect][:1] or list(self._unsent):
            del self._unsent[ticket]
            self._sent[ticket] = False
            self.link.send(ticket.remaining())

    def _hear(self, news: Started | Report) -> None:
        if isinstance(news, Started):
            for ticket in map(self._owners.get, news.request_ids):
                if ticket in self._sent:
                    self._sent[ticket] = True
                    self.on_start(ticket)
            return
        self.trouble, self._stats = None, news.stats
        self.on_stats(news.stats.after(self._earlier_stats))
        for update in news.updates:
            if (ticket := self._owners.get(update.request_id)) in self._sent:
                ticket.deliver(update)
                if not (ticket.open_choices or ticket.error):
                    del self._sent[ticket]
        if self._sent:
            self.link.expect_report()
        self._dispatch()

    def _take_back(self, reason: str) -> None:
        logger.error("Restarting the engine, with %d requests to replay: %s", len(self._sent), reason)
        self._is_up, self.trouble = False, reason
        self._stats, self._earlier_stats = Stats(), self._stats.after(self._earlier_stats)
        self.on_stats(replace(self._earlier_stats, running=0, waiting=len(self._sent), kv_usage=0.0))
        for ticket in [ticket for ticket, has_started in self._sent.items() if has_started] or self._sent:
            ticket.lose_engine()
        self._unsent = {ticket: None for ticket in (*self._sent, *self._unsent) if not ticket.error}
        self._sent = {}

    async def _start_again(self, config: EngineConfig, patience: float) -> None:
        last = "it did not come up"
        try:
            async with asyncio.timeout(patience):
                while True:
                    self.link = EngineLink(config, self._server.log_format, self._hear)
                    try:
                        await self.link.warm_up()
                        return
                    except EngineGoneError as error:
                        logger.error("The new engine did not start: %s", last := str(error))
                        await asyncio.sleep(1)
        except TimeoutError:
            raise EngineGoneError(f"{self.trouble}, and no other started in {patience:.0f} seconds: {last}") from None
