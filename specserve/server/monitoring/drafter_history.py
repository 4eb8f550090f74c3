"""The latest drafters of one model, and how speculation has done under each."""

import time
from collections import deque
from typing import Any, NamedTuple

from specserve.engine.messages import DrafterInfo, Stats

_KEPT = 6


class Period(NamedTuple):
    drafter: DrafterInfo
    since: float  # in Unix time
    stats: Stats  # at that time


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole > 0 else None


class DrafterHistory:
    def __init__(self) -> None:
        self._periods = deque[Period](maxlen=_KEPT)

    @property
    def current(self) -> Period | None:
        return self._periods[-1] if self._periods else None

    def begin(self, drafter: DrafterInfo, stats: Stats) -> None:
        self._periods.append(Period(drafter, time.time(), stats.copy()))

    def figures(self, stats: Stats) -> list[dict[str, Any]]:
        """The latest comes first. `stats` are those of the moment."""
        rows, until = [], None
        for drafter, since, before in reversed(self._periods):
            generated = stats.generated_tokens - before.generated_tokens
            accepted = stats.accepted_tokens - before.accepted_tokens
            plain_seconds = stats.plain_decode_seconds - before.plain_decode_seconds
            rows.append(
                {
                    "name": drafter.name,
                    "kind": drafter.kind,
                    "since": since,
                    "until": until,
                    "generated_tokens": generated,
                    "acceptance": _ratio(accepted, stats.draft_tokens - before.draft_tokens),
                    "tokens_per_step": _ratio(generated, generated - accepted),
                    "gain": _ratio(plain_seconds, stats.decode_seconds - before.decode_seconds),
                }
            )
            stats, until = before, since
        return rows
