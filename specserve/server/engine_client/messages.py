"""The messages between the API process and the engine process, beside `Request` and `EngineInfo`."""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection

from specserve.engine.messages import EngineInfo, Request, Stats, Update


@dataclass(frozen=True)
class Cancel:
    request_ids: set[str]


@dataclass(frozen=True)
class ResetPrefixCache:
    pass


@dataclass(frozen=True)
class Warm:
    device_bytes: int  # of a GPU's memory that is in use; it does not change afterwards


@dataclass(frozen=True)
class Credentials:
    """What a replica is about to serve."""

    fingerprint: str
    backend: str
    passed_plan: str | None
    pid: int


@dataclass(frozen=True)
class Adding:
    """Sent before the engine adds choices of this request's call, so that a stall in that work is blamed on it."""

    request_id: str


@dataclass(frozen=True)
class Started:
    """Sent before these requests' first step."""

    request_ids: set[str]
    num_running: int = 0  # choices, with these


@dataclass(frozen=True)
class StartupFailure:
    reason: str
    is_final: bool = False  # whether another try is pointless


@dataclass(frozen=True)
class Report:
    """Sent after every step, and after any command that leaves nothing to step."""

    updates: list[Update]
    stats: Stats
    running: set[str] | None = None  # requests of which a choice holds a slot


Command = list[Request] | Cancel | ResetPrefixCache
News = Adding | Started | Report
Message = Credentials | EngineInfo | Warm | StartupFailure | News


def send_command(connection: Connection, command: Command) -> None:
    """As a stream. `Connection.send` would hold the GIL, at both ends, for all the megabytes of a large call."""
    with open(connection.fileno(), "wb", closefd=False) as stream:
        pickle.dump(command, stream)


def receive_commands(connection: Connection) -> Iterator[Command]:
    """Until the connection ends."""
    with suppress(EOFError, OSError, pickle.UnpicklingError), open(connection.fileno(), "rb", closefd=False) as stream:
        while True:
            yield pickle.load(stream)
