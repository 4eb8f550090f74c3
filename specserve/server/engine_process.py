"""The engine process: obeys commands between steps, and ends when the API process does."""

import contextlib
import gc
import logging
import os
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from specserve.checkpoint.digests import ChangedFileError
from specserve.config.engine import EngineConfig
from specserve.config.speculation import DrafterSource
from specserve.engine.messages import DrafterInfo
from specserve.errors import CheckpointError, ConfigError
from specserve.process.children import connection_to_parent
from specserve.process.garbage import long_lived_objects
from specserve.process.logs import log_to_stderr
from specserve.server.backlog import Backlog
from specserve.server.engine_client.messages import (
    Adding,
    Cancel,
    Command,
    DrafterRefusal,
    Report,
    ResetPrefixCache,
    Started,
    StartupFailure,
    Warm,
)
from specserve.server.engine_client.wire import MessageWriter, receive_commands
from specserve.server.tasks import tune_interpreter

if TYPE_CHECKING:
    from specserve.engine.engine import Engine
    from specserve.startup.drafter_swap import DrafterSwapper, LoadedDrafter

logger = logging.getLogger("specserve.server")

Commands = SimpleQueue[Command | None]  # None only wakes the loop, when a grammar or a drafter is ready
_SECONDS_BETWEEN_REPORTS = 0.25  # while it only waits for a grammar, which is no stall


def _listen(connection: Connection, commands: Commands) -> None:
    for command in receive_commands(connection):
        commands.put(command)
    os._exit(0)  # at once, even in the middle of a load or a step: nobody is left to serve


def _end_without_a_rank() -> None:
    logger.error("A rank has ended, and so does the engine")
    os._exit(1)


def _take_commands(commands: Commands, engine: "Engine", backlog: Backlog) -> list[Command | None]:
    if commands.qsize() or not engine.is_idle or backlog.can_add:
        return [commands.get() for _ in range(commands.qsize())]
    try:
        return [commands.get(timeout=None if backlog.is_empty else _SECONDS_BETWEEN_REPORTS)]
    except Empty:
        return []


class _DrafterLoader:
    """Reads a drafter in a thread of its own, while the steps go on. The API process asks for one at a time."""

    def __init__(self, swapper: "DrafterSwapper", commands: Commands) -> None:
        self._swapper, self._commands, self._thread = swapper, commands, ThreadPoolExecutor(1)
        self._loading: Future[LoadedDrafter] | None = None

    @property
    def is_ready(self) -> bool:
        return self._loading is not None and self._loading.done()

    def begin(self, source: DrafterSource) -> None:
        self._loading = self._thread.submit(self._swapper.load, source)
        self._loading.add_done_callback(lambda _: self._commands.put(None))

    def finish(self) -> DrafterInfo | DrafterRefusal:
        assert self._loading
        try:
            return self._swapper.swap(self._loading.result())
        except (ConfigError, CheckpointError) as error:
            logger.warning("The drafter is refused: %s", error)
            return DrafterRefusal(str(error))
        finally:
            self._loading = None


def _serve(writer: MessageWriter, engine: "Engine", loader: _DrafterLoader, commands: Commands) -> None:
    backlog = Backlog(engine, lambda request_id: writer.send(Adding(request_id)), lambda: commands.put(None))
    running, reported_version = engine.scheduler.running, None
    while True:
        for command in _take_commands(commands, engine, backlog):
            if isinstance(command, Cancel):
                backlog.cancel(command.request_ids)
            elif isinstance(command, ResetPrefixCache):
                engine.reset_prefix_cache()
            elif isinstance(command, DrafterSource):
                loader.begin(command)
            elif command:
                backlog.put(command)
        backlog.add_some()
        swaps_drafter = loader.is_ready
        if not (swaps_drafter or engine.is_idle) and (starting := engine.schedule()):
            writer.send(Started(starting, len(running)))
        updates = engine.drain() if swaps_drafter or engine.is_idle else engine.step()
        backlog.count_finished(updates)
        running_requests = None if running.version == reported_version else engine.running_requests
        reported_version = running.version
        writer.send(Report(updates, engine.stats(), running_requests))
        if swaps_drafter:
            writer.send(loader.finish())
            gc.collect()  # a full collection is otherwise rare, and a cycle may hold a drafter or its tokenizer


def _index_vocabulary(engine: "Engine") -> None:
    """Done at start-up, since at the first grammar it would pause every stream. If it fails, that request hears why."""
    if engine.info.eos_tokens:
        with contextlib.suppress(ValueError):
            engine.compiler.tokenizer  # noqa: B018


def _load_again(swapper: "DrafterSwapper", drafter: DrafterSource) -> None:
    """Its files may have gone since an earlier engine loaded it, which is no reason not to serve."""
    try:
        swapper.swap(swapper.load(drafter))
    except (ConfigError, CheckpointError) as error:
        logger.error("The drafter that was loaded last is refused, so this engine has %s: %s", swapper.info.name, error)


def _start(
    writer: MessageWriter, config: EngineConfig, drafter: DrafterSource | None
) -> "tuple[Engine, DrafterSwapper] | None":
    try:
        with long_lived_objects():
            from specserve.startup.start import start_engine_with_swapper
            from specserve.startup.warm_up import touch_first_blocks

            engine, swapper = start_engine_with_swapper(
                config, announce=writer.send, on_lost_rank=_end_without_a_rank, will_swap=drafter is not None
            )
            _index_vocabulary(engine)
            model = engine.speculator.model
            touch_first_blocks(engine.runner, model.runner if model else None, engine.info.limits)
    except (ConfigError, CheckpointError) as error:
        writer.send(StartupFailure(str(error), is_final=isinstance(error, ChangedFileError)))
        return None
    if drafter:
        _load_again(swapper, drafter)
    writer.send(swapper.info)
    memory = engine.runner.backend.memory()
    writer.send(Warm(memory.total - memory.free if memory else 0))
    return engine, swapper


def run(connection: Connection, config: EngineConfig, log_format: str, drafter: DrafterSource | None) -> None:
    """`drafter` has replaced the configured one in an earlier engine."""
    commands, writer = Commands(), MessageWriter(connection)
    log_to_stderr(log_format)
    threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()
    if started := _start(writer, config, drafter):
        engine, swapper = started
        tune_interpreter()
        _serve(writer, engine, _DrafterLoader(swapper, commands), commands)


if __name__ == "__main__":
    parent = connection_to_parent()
    run(parent, *parent.recv())
