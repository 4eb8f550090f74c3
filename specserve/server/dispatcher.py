"""Sends tickets to engines, and takes them back from one that has gone, to be replayed on another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from typing import Generic, TypeVar

from specserve.engine.messages import Stats
from specserve.server.engine_link import EngineLink
from specserve.server.tickets import Ticket
from specserve.server.wire import Cancel, Report, ResetPrefixCache, Started


@dataclass(eq=False)
class Station:
    """A warm engine, and what it has been sent."""

    link: EngineLink
    stats: Stats = field(default_factory=Stats)
    # Each sending has request ids of its own, or late news of an earlier one could be taken for it.
    sent: dict[Ticket, list[str]] = field(default_factory=dict)
    owners: dict[str, Ticket] = field(default_factory=dict)
    started: set[Ticket] = field(default_factory=set)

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
        for ticket in station.started or station.sent:
            ticket.lose_engine()
        self.unsent = {ticket: None for ticket in (*station.sent, *self.unsent) if not ticket.error}
        self.dispatch()
        self._report_stats()

    def submit(self, ticket: Ticket) -> None:
        self.unsent[ticket] = None
        self.dispatch()
        if ticket in self.unsent:
            self._report_stats()

    def withdraw(self, ticket: Ticket) -> None:
        for station in self.stations:
            if ticket in station.sent:
                station.link.send(Cancel(station.drop(ticket)))
        if ticket in self.unsent:
            del self.unsent[ticket]
            self._report_stats()
        self.dispatch()

    def reset_prefix_cache(self) -> None:
        for station in self.stations:
            station.link.send(ResetPrefixCache())

    def dispatch(self) -> None:
        """An engine that gets a suspect gets nothing more until that gains a token, so the innocent are spared."""
        if not self.unsent:
            return
        free = [station for station in self.active if not any(ticket.is_suspect for ticket in station.sent)]
        for ticket in sorted(self.unsent, key=lambda ticket: not ticket.is_suspect) if free else ():
            del self.unsent[ticket]
            station, sending = self.route(ticket, free), next(self._sendings)
            requests = [replace(request, id=f"{request.id}/{sending}") for request in ticket.remaining()]
            station.sent[ticket] = [request.id for request in requests]
            station.owners.update(dict.fromkeys(station.sent[ticket], ticket))
            station.link.send(requests)
            if ticket.is_suspect:
                free.remove(station)
            if not free:
                return

    def _hear(self, station: S, news: Started | Report) -> None:
        if isinstance(news, Started):
            for started in filter(None, map(station.owners.get, news.request_ids)):
                station.started.add(started)
                started.on_start(started)
            return
        station.stats = news.stats
        self._report_stats()
        for update in news.updates:
            if ticket := station.owners.get(update.request_id):
                update.request_id = update.request_id.rpartition("/")[0]
                ticket.deliver(update)
                if not (ticket.open_choices or ticket.error):
                    station.drop(ticket)
        if station.sent:
            station.link.expect_report()
        self.dispatch()

    def _report_stats(self) -> None:
        stats = Stats.of_all([station.stats for station in self.stations]).after(self._earlier_stats)
        stats.waiting += len(self.unsent)
        self._on_stats(stats)
