"""How many replicas a variant needs. Pure: it is told the time and the load."""

import math
import re
from collections import deque
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime, tzinfo
from typing import Any, NamedTuple, Self, TypeVar
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from specserve.config.checks import choice, integer, mapping, number, refuse_unknown, text
from specserve.errors import ConfigError

T = TypeVar("T")

MAX_REPLICAS = 1024
_DAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_TOLERANCE = 0.05  # of a replica


def section(kind: type[T], name: str, given: object) -> T:
    """A dataclass from its part of the file."""
    settings = mapping(name, given)
    refuse_unknown(f"key of {name}", settings, [one.name for one in fields(kind)])  # type: ignore[arg-type]
    return kind(**settings)


def _minutes(name: str, value: object) -> int:
    """YAML reads 18:00 as 1080, but 08:00 as text. A bare 8 is neither."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d\d?):([0-5]\d)", value.strip())):
        value = 60 * int(match[1]) + int(match[2])
    elif isinstance(value, int) and value < 60:
        value = None
    if not isinstance(value, int) or value > 24 * 60:
        raise ConfigError(f"{name} of a schedule must be a time such as 08:30")
    return value


class Window(NamedTuple):
    start: int  # minutes of the day
    end: int
    days: frozenset[int]  # on which it starts
    replicas: int

    @classmethod
    def read(cls, given: object) -> Self:
        entry = mapping("an entry of schedule", given)
        refuse_unknown("key of a schedule", entry, ("from", "to", "days", "min_replicas"))
        days = entry.get("days", _DAYS)
        return cls(
            _minutes("from", entry.get("from")),
            _minutes("to", entry.get("to")),
            frozenset(
                _DAYS.index(choice("day", day, _DAYS)) for day in (days if isinstance(days, list | tuple) else [days])
            ),
            integer("min_replicas of a schedule", entry.get("min_replicas"), 1, MAX_REPLICAS),
        )

    def holds(self, moment: datetime) -> bool:
        minute, day = 60 * moment.hour + moment.minute, moment.weekday()
        if self.start < self.end:
            return day in self.days and self.start <= minute < self.end
        return (day in self.days and minute >= self.start) or ((day - 1) % 7 in self.days and minute < self.end)


@dataclass
class Autoscaling:
    """Targets are for each replica that takes traffic."""

    min_replicas: int = 1
    max_replicas: int | None = None
    warm_spares: int = 0
    target_waiting: float = 4
    target_requests_per_second: float | None = None
    target_kv_usage: float = 0.8
    target_device_usage: float | None = None
    scale_up_after: float = 5
    scale_down_after: float = 300
    schedule: list[Any] = field(default_factory=list)
    timezone: str | None = None

    def __post_init__(self) -> None:
        self.min_replicas = integer("min_replicas", self.min_replicas, 0, MAX_REPLICAS)
        self.warm_spares = integer("warm_spares", self.warm_spares, 0, MAX_REPLICAS)
        if not isinstance(self.schedule, list):
            raise ConfigError("schedule must be a list")
        self.windows = [Window.read(entry) for entry in self.schedule]
        least = max(1, self.min_replicas, *(window.replicas for window in self.windows))
        self.most = (
            least if self.max_replicas is None else integer("max_replicas", self.max_replicas, least, MAX_REPLICAS)
        )
        ranges = {
            "target_waiting": 1e6,
            "target_requests_per_second": 1e6,
            "target_kv_usage": 1,
            "target_device_usage": 1,
        }
        for name, highest in ranges.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, number(name, value, 0.01, highest))
        self.scale_up_after = number("scale_up_after", self.scale_up_after, 0, 86400)
        self.scale_down_after = number("scale_down_after", self.scale_down_after, 1, 86400)
        try:
            self.zone: tzinfo = UTC if self.timezone is None else ZoneInfo(text("timezone", self.timezone))
        except (ZoneInfoNotFoundError, ValueError, OSError) as error:
            raise ConfigError(f"timezone must be a name such as Europe/Oslo, got {self.timezone!r}") from error


class Load(NamedTuple):
    """Summed over the replicas."""

    replicas: int  # that are warm and take traffic
    open_calls: int = 0
    waiting: int = 0
    requests_per_second: float = 0.0
    kv_usage: float = 0.0
    device_usage: float = 0.0


class Scaler:
    def __init__(self, settings: Autoscaling, now: float) -> None:
        self._settings = settings
        self.serving = max(1, settings.min_replicas)  # replicas that should take traffic; spares come on top
        self._needs = deque([(now, self.serving)])  # falling, so that the first is the highest of the window
        self._short_since: float | None = None

    def update(self, now: float, load: Load, warm: int, floor: int = 0) -> None:
        """`now` is the Unix time. `warm` counts the spares too, which need no patience."""
        settings, moment = self._settings, datetime.fromtimestamp(now, self._settings.zone)
        floor = max(
            floor,
            settings.min_replicas,
            load.open_calls > 0,
            *(w.replicas for w in settings.windows if w.holds(moment)),
        )
        need = min(settings.most, max(floor, self._need(load)))
        while self._needs and self._needs[-1][1] <= need:
            self._needs.pop()
        self._needs.append((now, need))
        while self._needs[0][0] < now - settings.scale_down_after:
            self._needs.popleft()

        self._short_since = (self._short_since or now) if need > self.serving else None
        is_due = self._short_since is not None and now - self._short_since >= settings.scale_up_after
        kept = min(self.serving, self._needs[0][1])
        self.serving = need if is_due else max(kept, min(need, max(floor, warm)))

    def _need(self, load: Load) -> int:
        settings = self._settings
        needs = [
            # One more at a time: a queue that took long to build says little about the rate.
            load.replicas + 1 if load.replicas and load.waiting > settings.target_waiting * load.replicas else 0,
            load.device_usage / (settings.target_device_usage or 1),
            load.requests_per_second / (settings.target_requests_per_second or math.inf),
            load.kv_usage / settings.target_kv_usage,
        ]
        return max(math.ceil(max(needs) - _TOLERANCE), load.requests_per_second > 0)
