"""The messages between the API process and the engine process, beside `Request` and `EngineInfo`."""

from dataclasses import dataclass

from specserve.engine.messages import Stats, Update


@dataclass(frozen=True)
class Cancel:
    request_ids: set[str]


@dataclass(frozen=True)
class ResetPrefixCache:
    pass


@dataclass(frozen=True)
class Warm:
    pass


@dataclass(frozen=True)
class StartupFailure:
    reason: str


@dataclass(frozen=True)
class Report:
    """Sent after every step, and after any command that leaves nothing to step."""

    updates: list[Update]
    stats: Stats
    commands_seen: int
