"""Gives a new drafter to all engines of one model, and remembers it for those that start later."""

import asyncio
import logging
from dataclasses import asdict
from typing import Any

from specserve.config.speculation import DrafterSource
from specserve.engine.messages import DrafterInfo
from specserve.errors import ConfigError
from specserve.server.engine_client.dispatcher import Dispatcher, EngineHandle
from specserve.server.engine_client.link import EngineLink
from specserve.server.engine_client.messages import DrafterRefusal
from specserve.server.monitoring.metrics import Metrics

logger = logging.getLogger(__name__)


class DrafterLoads:
    def __init__(self, dispatcher: Dispatcher[Any], metrics: Metrics) -> None:
        self._dispatcher, self._metrics = dispatcher, metrics
        self.source: DrafterSource | None = None  # of the drafter that was loaded last
        self._loading: asyncio.Task[list[dict[str, Any]]] | None = None

    async def load(self, source: DrafterSource) -> list[dict[str, Any]]:
        """Returns each engine's answer. If the first engine refuses, nothing changes, and that is a ConfigError."""
        if self._loading and not self._loading.done():
            raise ConfigError("another drafter is being loaded; try again when that has ended")
        self._loading = asyncio.create_task(self._load_in_turn(source))
        return await asyncio.shield(self._loading)  # what has begun is finished, whatever becomes of the caller

    async def catch_up(self, link: EngineLink, started_with: DrafterSource | None) -> None:
        """For an engine that is not attached yet: a drafter may have been loaded while it was starting."""
        while (source := self.source) and source is not started_with:
            started_with = source
            if isinstance(answer := await link.load_drafter(source), DrafterRefusal):
                logger.error("A new engine refuses the drafter that was loaded last: %s", answer.reason)

    def note_engine(self, link: EngineLink) -> None:
        """Before it is attached. An engine that runs alone decides which drafter is shown."""
        current = self._metrics.drafters.current
        if not self._dispatcher.handles and not (current and current.drafter.name == link.drafter.name):
            self._metrics.drafters.begin(link.drafter, self._metrics.stats)

    def status(self) -> dict[str, Any]:
        engines = [{"engine": handle.name, **asdict(handle.link.drafter)} for handle in self._dispatcher.handles]
        return self._metrics.drafter_report() | {"engines": engines}

    async def _load_in_turn(self, source: DrafterSource) -> list[dict[str, Any]]:
        """One after another, so that only one pauses at a time. Their replies are the same with any drafter."""
        answers: dict[EngineHandle, DrafterInfo | DrafterRefusal] = {}
        while handle := next((one for one in self._dispatcher.handles if one not in answers), None):
            answer = await handle.link.load_drafter(source)
            if not answers:
                if isinstance(answer, DrafterRefusal):
                    raise ConfigError(f"the drafter is refused, and the old one stays: {_as_utf8(answer.reason)}")
                self.source = source
                self._metrics.drafters.begin(answer, self._metrics.stats)
            answers[handle] = answer
        if not answers:
            raise ConfigError("no engine is running that could load it; try again when one is")
        return [
            {"engine": handle.name, **asdict(answer), "refusal": None}
            if isinstance(answer, DrafterInfo)
            else {"engine": handle.name, **asdict(handle.link.drafter), "refusal": _as_utf8(answer.reason)}
            for handle, answer in answers.items()
        ]


def _as_utf8(reason: str) -> str:
    """It may quote the name of a file, which can hold any bytes."""
    return reason.encode(errors="replace").decode()
