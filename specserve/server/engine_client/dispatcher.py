"""Sends tickets to engines, and takes them back from one that has gone, to be replayed on another."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, count
from typing import Generic, TypeVar

from specserve.engine.messages import Stats
from specserve.server.engine_client.link import EngineLink
from specserve.server.engine_client.messages import Adding, Cancel, News, Report, ResetPrefixCache, Started
from specserve.server.engine_client.request_state import Ticket

_SECONDS_FOR_A_REPLACEMENT = 120


@dataclass(eq=False)
class Station:
    """A warm engine, and what it has been sent."""

    link: EngineLink
    stats: Stats = field(default_factory=Stats)
    # Each sending has request ids of its own, or late news of an earlier one could be taken for it.
    sent: dict[Ticket, list[str]] = field(default_factory=dict)
    owners: dict[str, Ticket] = field(default_factory=dict)
    started: set[Ticket] = field(default_factory=set)
    adding: Ticket | None = None

    @property
    def at_work(self) -> set[Ticket]:
        """The calls that can be the cause if the engine fails now."""
        return self.started | ({self.adding} if self.adding and self.adding in self.sent else set())

    @property
    def has_suspect(self) -> bool:
        return any(ticket.is_suspect for ticket in self.sent)

    def drop(self, ticket: Ticket) -> set[str]:
        self.started.discard(ticket)
        for request_id in (ids := set(self.sent.pop(ticket))):
            del self.owners[request_id]
        return ids


S = TypeVar("S", bound=Station)


class Dispatcher(Generic[S]):
    def __init__(self, on_stats: Callable[[Stats], None]) -> None:
        self.stations: list[S] = []
        self.unsent: dict[Ticket, None] = {}
        self._on_stats, self._earlier_stats, self._sendings = on_stats, Stats(), count()

    @property
    def active(self) -> Sequence[S]:
        """The stations that get new work."""
        return self.stations

    def route(self, ticket: Ticket, stations: Sequence[S]) -> S:
        return stations[0]

    def attach(self, station: S) -> None:
        station.link.on_news = partial(self._hear, station)
        self.stations.append(station)
        self.dispatch()

    def detach(self, station: S) -> None:
        """Its engine has ended."""
        self.stations.remove(station)
        self._earlier_stats = station.stats.after(self._earlier_stats)
        for ticket in station.at_work or station.sent:
            ticket.lose_engine()
        self.unsent = {ticket: None for ticket in (*station.sent, *self.unsent) if not ticket.error}
        self.dispatch()
        self._report_stats()

    def submit(self, ticket: Ticket) -> None:
        self.unsent[ticket] = None
        self.dispatch()
        self._report_stats()

    def withdraw(self, ticket: Ticket) -> None:
        for station in self.stations:
            if ticket in station.sent:
                station.link.send(Cancel(station.drop(ticket)))
        self.unsent.pop(ticket, None)
        self.dispatch()
        self._report_stats()

    def reset_prefix_cache(self) -> None:
        for station in self.stations:
            station.link.send(ResetPrefixCache())

    def dispatch(self) -> None:
        """A suspect has an engine to itself until it gains a token, so the innocent are spared."""
        if not self.unsent:
            return
        for suspect in [ticket for ticket in self.unsent if ticket.is_suspect]:
            if empty := self._stations_for(suspect):
                self._send(suspect, empty)
        if free := [station for station in self.active if not station.has_suspect]:
            for ticket in [ticket for ticket in self.unsent if not ticket.is_suspect]:
                self._send(ticket, free)

    def _stations_for(self, suspect: Ticket) -> list[S]:
        """It waits for the replacement of the engine that it has lost. If none comes, another engine is cleared."""
        empty = [station for station in self.stations if not station.sent]
        others = [station for station in self.stations if not station.has_suspect]
        if empty or not others or time.monotonic() < suspect.lost_engine_at + _SECONDS_FOR_A_REPLACEMENT:
            return empty
        station = min(others, key=lambda station: len(station.sent))
        for ticket in list(station.sent):
            station.link.send(Cancel(station.drop(ticket)))
            ticket.pause()
            self.unsent[ticket] = None
        return [station]

    def _send(self, ticket: Ticket, stations: Sequence[S]) -> None:
        del self.unsent[ticket]
        if requests := ticket.remaining(f"/{next(self._sendings)}"):
            station = self.route(ticket, stations)
            station.sent[ticket] = [request.id for request in requests]
            station.owners.update(dict.fromkeys(station.sent[ticket], ticket))
            station.link.send(requests)

    def _hear(self, station: S, news: News) -> None:
        station.adding = station.owners.get(news.request_id) if isinstance(news, Adding) else None
        if isinstance(news, Started):
            for started in filter(None, map(station.owners.get, news.request_ids)):
                station.started.add(started)
                started.on_start(started)
            station.stats.running = news.num_running
            self._report_stats()
        elif isinstance(news, Report):
            self._take_report(station, news)

    def _take_report(self, station: S, report: Report) -> None:
        for update in report.updates:
            if ticket := station.owners.get(update.request_id):
                update.request_id = update.request_id.rpartition("/")[0]
                ticket.deliver(update)
                if not (ticket.open_choices or ticket.error):
                    station.drop(ticket)
        if report.running is not None:
            for ticket in station.started.difference(map(station.owners.get, report.running)):
                ticket.pause()
        station.stats = report.stats
        if station.sent:
            station.link.expect_report()
        self.dispatch()
        self._report_stats()

    def _report_stats(self) -> None:
        stats = Stats.of_all([station.stats for station in self.stations]).after(self._earlier_stats)
        # Counted here, since an engine learns of new calls only between its steps.
        tickets = chain(self.unsent, *(station.sent for station in self.stations))
        stats.waiting = max(0, sum(ticket.open_choices for ticket in tickets) - stats.running)
        self._on_stats(stats)
