"""How messages cross the connection between the API process and an engine process, local or remote.

The engine sends MessagePack frames, each after its length. Commands go the other way as a stream of pickles, because
the requests of one call share large objects, and pickle sends a shared object once.
"""

import pickle
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields
from multiprocessing.connection import Connection
from operator import attrgetter
from typing import Any

from msgspec import msgpack

from specserve.engine.messages import DrafterInfo, EngineInfo, Stats, Update
from specserve.server.engine_client.messages import (
    Adding,
    Command,
    Credentials,
    DrafterRefusal,
    Message,
    Report,
    Started,
    StartupFailure,
    Tagged,
    Warm,
)

_LENGTH_BYTES = 8
# One read takes every frame that has queued up. Each read must win the GIL back, and a reader that took one frame at
# a time would fall behind a busy thread until the engine blocked in its write.
_READ_BYTES = 1 << 18
_STATS_NUMBERS = [field.name for field in fields(Stats) if field.name not in ("drafted", "accepted")]
_get_stats_numbers = attrgetter(*_STATS_NUMBERS)

_DraftCounts = list[tuple[tuple[str, int], int]]


class _Pickled(Tagged, frozen=True):
    """A rare message that holds what MessagePack cannot, such as a path that is not valid UTF-8."""

    content: bytes


class _PackedReport(Tagged, frozen=True):
    # The updates that have only tokens and text, as columns:
    request_ids: list[str]
    indices: list[int]
    tokens: list[list[int]]
    texts: list[str]
    other_updates: bytes | None  # pickled
    stats_numbers: list[int | float]
    draft_counts: tuple[_DraftCounts, _DraftCounts] | None  # drafted and accepted; None if they have not changed
    running: set[str] | None


_Frame = Adding | Started | Warm | Credentials | _Pickled | _PackedReport


def _from_numpy(scalar: Any) -> Any:
    return scalar.item()


class MessageWriter:
    """The engine's end. All reports on a connection must go through one writer."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self._encoder = connection, msgpack.Encoder(enc_hook=_from_numpy)
        self._stream = open(connection.fileno(), "wb", closefd=False)  # noqa: SIM115  the connection owns the file
        self._last_stats = Stats()

    def send(self, message: Message) -> None:
        if isinstance(message, Report):
            content = self._encoder.encode(self._pack(message))
        elif isinstance(message, EngineInfo | StartupFailure | DrafterInfo | DrafterRefusal):
            content = self._encoder.encode(_Pickled(pickle.dumps(message)))
        else:
            content = self._encoder.encode(message)
        self._stream.write(len(content).to_bytes(_LENGTH_BYTES) + content)
        self._stream.flush()

    def _pack(self, report: Report) -> _PackedReport:
        plain, others = [], []
        for update in report.updates:
            if update.finish_reason or update.scores or update.num_cached or update.prompt_scores is not None:
                others.append(update)
            else:
                plain.append(update)
        stats, last, draft_counts = report.stats, self._last_stats, None
        # The engine replaces these counters and never changes them, so their identity tells whether they are new.
        if stats.drafted is not last.drafted or stats.accepted is not last.accepted:
            draft_counts = list(stats.drafted.items()), list(stats.accepted.items())
        self._last_stats = stats
        return _PackedReport(
            [update.request_id for update in plain],
            [update.index for update in plain],
            [update.tokens for update in plain],
            [update.text for update in plain],
            pickle.dumps(others) if others else None,
            list(_get_stats_numbers(stats)),
            draft_counts,
            report.running,
        )


def receive_messages(connection: Connection) -> Iterator[Message]:
    """Until the connection ends. A frame that is cut short is dropped."""
    decoder, stats = msgpack.Decoder(_Frame), Stats()
    with suppress(OSError), open(connection.fileno(), "rb", _READ_BYTES, closefd=False) as stream:
        while len(header := stream.read(_LENGTH_BYTES)) == _LENGTH_BYTES:
            length = int.from_bytes(header)
            content = stream.read(length)
            if len(content) < length:
                return
            frame = decoder.decode(content)
            if isinstance(frame, _PackedReport):
                stats = _unpack_stats(frame, stats)
                yield Report(_unpack_updates(frame), stats, frame.running)
            elif isinstance(frame, _Pickled):
                yield pickle.loads(frame.content)
            else:
                yield frame


def _unpack_updates(packed: _PackedReport) -> list[Update]:
    updates = list(map(Update, packed.request_ids, packed.indices, packed.tokens, packed.texts))
    if packed.other_updates:
        updates += pickle.loads(packed.other_updates)
    return updates


def _unpack_stats(packed: _PackedReport, last: Stats) -> Stats:
    drafted, accepted = last.drafted, last.accepted
    if packed.draft_counts:
        drafted, accepted = (Counter(dict(counts)) for counts in packed.draft_counts)
    numbers: dict[str, Any] = dict(zip(_STATS_NUMBERS, packed.stats_numbers, strict=True))
    return Stats(drafted=drafted, accepted=accepted, **numbers)


def send_command(connection: Connection, command: Command) -> None:
    """As a stream. `Connection.send` would hold the GIL, at both ends, for all the megabytes of a large call."""
    with open(connection.fileno(), "wb", closefd=False) as stream:
        pickle.dump(command, stream)


def receive_commands(connection: Connection) -> Iterator[Command]:
    """Until the connection ends."""
    with suppress(EOFError, OSError, pickle.UnpicklingError), open(connection.fileno(), "rb", closefd=False) as stream:
        while True:
            yield pickle.load(stream)
