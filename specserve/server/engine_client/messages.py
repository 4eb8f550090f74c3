"""The messages between the API process and the engine process, beside `Request` and `EngineInfo`."""

from msgspec import Struct

from specserve.config.speculation import DrafterSource
from specserve.engine.messages import DrafterInfo, EngineInfo, Request, Stats, Update


class Tagged(Struct, tag=True, array_like=True, frozen=True):
    """Encoded as a list that starts with the name of its class."""


class Cancel(Tagged, frozen=True):
    request_ids: set[str]


class ResetPrefixCache(Tagged, frozen=True):
    pass


class Warm(Tagged, frozen=True):
    device_bytes: int  # of a GPU's memory that is in use; only another drafter changes it


class Credentials(Tagged, frozen=True):
    """What a replica is about to serve."""

    fingerprint: str
    backend: str
    passed_plan: str | None
    pid: int


class Adding(Tagged, frozen=True):
    """Sent before the engine adds choices of this request's call, so that a stall in that work is blamed on it."""

    request_id: str


class Started(Tagged, frozen=True):
    """Sent before these requests' first step."""

    request_ids: set[str]
    num_running: int = 0  # choices, including those of these requests


class StartupFailure(Struct, frozen=True):
    reason: str
    is_final: bool = False  # whether another try is pointless


class DrafterRefusal(Struct, frozen=True):
    """Answers a `DrafterSource` that cannot be used. Otherwise the answer is a `DrafterInfo`."""

    reason: str


class Report(Struct, frozen=True):
    """Sent after every step, and after any command that leaves nothing to step."""

    updates: list[Update]  # at most one for each choice
    stats: Stats
    running: set[str] | None = None  # requests of which a choice holds a slot; None if they have not changed


Command = list[Request] | Cancel | ResetPrefixCache | DrafterSource
EngineMessage = Adding | Started | Report
Message = Credentials | EngineInfo | Warm | StartupFailure | DrafterInfo | DrafterRefusal | EngineMessage
