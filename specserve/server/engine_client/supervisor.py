"""Keeps an engine running on this machine."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from specserve.config.engine import EngineConfig
from specserve.engine.messages import EngineInfo
from specserve.process.children import Child
from specserve.server.engine_client.dispatcher import Dispatcher, EngineHandle
from specserve.server.engine_client.drafter_loads import DrafterLoads
from specserve.server.engine_client.link import EngineGoneError, EngineLink
from specserve.server.settings import ServerConfig

logger = logging.getLogger(__name__)

_PATIENCE = 10  # times the first load, for a new engine to come up


def pinned(config: EngineConfig, info: EngineInfo) -> EngineConfig:
    """For an engine that must give the same bits. A hub id, `auto` and free memory could come to mean otherwise."""
    template = info.tokenizer.chat_template
    return replace(
        config,
        model=str(info.folder),
        revision=None,
        tokenizer=str(info.tokenizer.folder),
        chat_template=template if isinstance(template, str) and template else None,
        device=info.device,
        max_model_len=info.limits.max_model_len,
        lora_modules=dict(info.loras) or None,
    )


def _stamps(info: EngineInfo) -> list[tuple[Path, int, int]]:
    folders = {info.folder.absolute(), (info.base_folder or info.folder).absolute()}
    patterns = ("*.safetensors", "*.bin", "*config.json")
    paths = (path for folder in folders for pattern in patterns for path in folder.glob(pattern))
    return sorted((path, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists())


class Supervisor:
    def __init__(
        self,
        config: EngineConfig,
        server: ServerConfig,
        dispatcher: Dispatcher[EngineHandle],
        drafters: DrafterLoads,
        on_restart: Callable[[], None],
    ) -> None:
        self._config, self._server, self._dispatcher, self._on_restart = config, server, dispatcher, on_restart
        self._drafters = drafters
        self._launch(config)
        self.warm = asyncio.Event()
        self.device_bytes = 0
        self._last_end: str | None = None

    @property
    def trouble(self) -> str | None:
        """Why the last engine ended, until the next has finished a step or has nothing to replay."""
        is_well = any(handle.stats.steps or not handle.sent for handle in self._dispatcher.handles)
        self._last_end = None if is_well else self._last_end
        return self._last_end

    async def run(self) -> None:
        """Until it is cancelled. Raises EngineGoneError if an engine cannot start."""
        try:
            began = time.monotonic()
            self.device_bytes = (await self.link.warm_up()).device_bytes
            info = self.link.described.result()
            config, stamps = pinned(self._config, info), _stamps(info)
            patience = max(self._server.stall_timeout, _PATIENCE * (time.monotonic() - began))
            self.warm.set()
            while True:
                handle = EngineHandle(self.link)
                self._drafters.note_engine(self.link)
                self._dispatcher.attach(handle)
                self._last_end = reason = await self._dispatcher.follow(handle, self._server.stall_timeout)
                logger.error("Restarting the engine, with %d requests to replay: %s", len(handle.sent), reason)
                self._dispatcher.detach(handle)
                await self._start_again(config, patience)
                if _stamps(self.link.described.result()) != stamps:
                    raise EngineGoneError(f"{reason}, and the files in {info.folder} have changed since it began")
                self._on_restart()
        finally:
            self._child.kill()

    def _launch(self, config: EngineConfig) -> None:
        self._child = Child("specserve.server.engine_process", (config, self._server.log_format, self._drafters.source))
        self.link = EngineLink(self._child)

    async def _start_again(self, config: EngineConfig, patience: float) -> None:
        last = "it did not come up"
        try:
            async with asyncio.timeout(patience):
                while True:
                    self._launch(config)
                    try:
                        await self.link.warm_up()
                        return
                    except EngineGoneError as error:
                        if self.link.refusal and self.link.refusal.is_final:
                            raise EngineGoneError(f"{self._last_end}, and {error}") from error
                        logger.error("The new engine did not start: %s", last := str(error))
                        await asyncio.sleep(1)
        except TimeoutError:
            raise EngineGoneError(f"{self._last_end}, and no other started in {patience:.0f} seconds: {last}") from None
