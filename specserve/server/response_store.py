"""Keeps responses in memory, for `previous_response_id` and for fetching, within bounds on bytes, count and age."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from specserve.server.http.keys import digest
from specserve.server.settings import ServerConfig

_OVERHEAD_BYTES = 512  # of the objects around a turn, or around an entry


@dataclass(eq=False)
class Turn:
    """What one response added to its conversation. Later turns refer to it, so a chain holds each text once."""

    items: bytes = field(repr=False)  # JSON values with commas between them
    previous: "Turn | None" = field(repr=False)
    chain_bytes: int = field(init=False)
    holders: int = 0  # its entry, and the turns that follow it

    def __post_init__(self) -> None:
        self.chain_bytes = self.num_bytes + (self.previous.chain_bytes if self.previous else 0)

    @property
    def num_bytes(self) -> int:
        return len(self.items) + _OVERHEAD_BYTES

    def conversation(self) -> list[bytes]:
        """The items of each turn, from the first."""
        turns = [self]
        while previous := turns[-1].previous:
            turns.append(previous)
        return [turn.items for turn in reversed(turns)]


@dataclass(frozen=True)
class Entry:
    response: bytes  # JSON
    turn: Turn
    expires: float

    @property
    def num_bytes(self) -> int:
        """Without its turn."""
        return len(self.response) + _OVERHEAD_BYTES


class _Share:
    """One key's entries, the oldest first. A turn counts for as long as an entry leads to it."""

    def __init__(self) -> None:
        self.entries = OrderedDict[tuple[str, str], Entry]()
        self.num_bytes = 0
        self.reserved_bytes = 0  # of the conversations of requests that are still running

    def add(self, name: tuple[str, str], entry: Entry) -> None:
        self.entries[name] = entry
        self.num_bytes += entry.num_bytes
        turn: Turn | None = entry.turn
        while turn:
            turn.holders += 1
            if turn.holders > 1:
                break
            self.num_bytes += turn.num_bytes
            turn = turn.previous

    def remove(self, name: tuple[str, str]) -> None:
        entry = self.entries.pop(name)
        self.num_bytes -= entry.num_bytes
        turn: Turn | None = entry.turn
        while turn:
            turn.holders -= 1
            if turn.holders:
                break
            self.num_bytes -= turn.num_bytes
            turn = turn.previous

    def remove_oldest_while(self, condition: Callable[[Entry], bool]) -> None:
        while self.entries and condition(next(iter(self.entries.values()))):
            self.remove(next(iter(self.entries)))


class ResponseStore:
    """Each key has an equal share, so that none can push out another's entries. Any thread may call it."""

    def __init__(self, config: ServerConfig, num_keys: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.max_bytes = config.response_store_bytes // max(1, num_keys)  # of a share
        self._max_entries, self._ttl = config.response_store_entries, config.response_store_ttl
        self._has_keys, self._clock = num_keys > 0, clock
        self._shares: dict[str, _Share] = {}
        self._lock = threading.Lock()

    @property
    def num_bytes(self) -> int:
        with self._lock:
            return sum(share.num_bytes for share in self._shares.values())

    @contextmanager
    def reserving(self, scope: str, num_bytes: int) -> Iterator[bool]:
        """Whether a running request may hold that much. Those of one key may hold as much again as its share."""
        with self._lock:
            share = self._share(scope)
            fits = share.reserved_bytes + num_bytes <= self.max_bytes
            reserved = num_bytes if fits else 0
            share.reserved_bytes += reserved
        try:
            yield fits
        finally:
            with self._lock:
                share.reserved_bytes -= reserved

    def put(self, scope: str, response_id: str, response: bytes, turn: Turn) -> bool:
        """False if it would not fit even an empty share."""
        entry = Entry(response, turn, self._clock() + self._ttl)
        if entry.num_bytes + turn.chain_bytes > self.max_bytes:
            return False
        with self._lock:
            share = self._share(scope)
            share.add((digest(scope), response_id), entry)
            share.remove_oldest_while(
                lambda _: share.num_bytes > self.max_bytes or len(share.entries) > self._max_entries
            )
        return True

    def get(self, scope: str, response_id: str) -> Entry | None:
        with self._lock:
            entry = self._share(scope).entries.get((digest(scope), response_id))
        return entry if entry and entry.expires > self._clock() else None

    def delete(self, scope: str, response_id: str) -> None:
        with self._lock:
            share, name = self._share(scope), (digest(scope), response_id)
            if name in share.entries:
                share.remove(name)

    def drop_expired(self) -> None:
        now = self._clock()
        with self._lock:
            for share in self._shares.values():
                share.remove_oldest_while(lambda entry: entry.expires <= now)

    def _share(self, scope: str) -> _Share:
        """Without keys a client can make up any number of scopes, so they have one share together."""
        return self._shares.setdefault(scope if self._has_keys else "", _Share())
