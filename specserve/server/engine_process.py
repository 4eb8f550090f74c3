"""The engine process: obeys commands between steps, and ends when the API process does."""

import contextlib
import logging
import os
import threading
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from specserve.checkpoint.digests import ChangedFileError
from specserve.config.engine import EngineConfig
from specserve.errors import CheckpointError, ConfigError
from specserve.process.children import connection_to_parent
from specserve.process.garbage import long_lived_objects
from specserve.process.logs import log_to_stderr
from specserve.server.backlog import Backlog
from specserve.server.engine_client.messages import (
    Adding,
    Cancel,
    Command,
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

Commands = SimpleQueue[Command | None]  # None only wakes the loop, when a grammar has been compiled
_SECONDS_BETWEEN_REPORTS = 0.25  # while it only waits for a grammar, which is no stall


def _listen(connection: Connection, commands: Commands) -> None:
    for command in receive_commands(connection):
        commands.put(command)
    os._exit(0)  # at once, even in the middle of a load or a step: nobody is left to serve


def _end_without_a_rank() -> None:
    logging.getLogger("specserve.server").error("A rank has ended, and so does the engine")
    os._exit(1)


def _take_commands(commands: Commands, engine: "Engine", backlog: Backlog) -> list[Command | None]:
    if commands.qsize() or not engine.is_idle or backlog.can_add:
        return [commands.get() for _ in range(commands.qsize())]
    try:
        return [commands.get(timeout=None if backlog.is_empty else _SECONDS_BETWEEN_REPORTS)]
    except Empty:
        return []


def _serve(writer: MessageWriter, engine: "Engine", commands: Commands) -> None:
    backlog = Backlog(engine, lambda request_id: writer.send(Adding(request_id)), lambda: commands.put(None))
    running, reported_version = engine.scheduler.running, None
    while True:
        for command in _take_commands(commands, engine, backlog):
            if isinstance(command, Cancel):
                backlog.cancel(command.request_ids)
            elif isinstance(command, ResetPrefixCache):
                engine.reset_prefix_cache()
            elif command:
                backlog.put(command)
        backlog.add_some()
        if not engine.is_idle and (starting := engine.schedule()):
            writer.send(Started(starting, len(running)))
        updates = [] if engine.is_idle else engine.step()
        backlog.count_finished(updates)
        running_requests = None if running.version == reported_version else engine.running_requests
        reported_version = running.version
        writer.send(Report(updates, engine.stats(), running_requests))


def _index_vocabulary(engine: "Engine") -> None:
    """Done at start-up, since at the first grammar it would pause every stream. If it fails, that request hears why."""
    if engine.info.eos_tokens:
        with contextlib.suppress(ValueError):
            engine.compiler.tokenizer  # noqa: B018


def _start(writer: MessageWriter, config: EngineConfig) -> "Engine | None":
    try:
        with long_lived_objects():
            from specserve.startup.start import start_engine

            engine = start_engine(config, announce=writer.send, on_lost_rank=_end_without_a_rank)
            _index_vocabulary(engine)
    except (ConfigError, CheckpointError) as error:
        writer.send(StartupFailure(str(error), is_final=isinstance(error, ChangedFileError)))
        return None
    memory = engine.runner.backend.memory()
    writer.send(Warm(memory.total - memory.free if memory else 0))
    return engine


def run(connection: Connection, config: EngineConfig, log_format: str) -> None:
    commands, writer = Commands(), MessageWriter(connection)
    log_to_stderr(log_format)
    threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()
    if engine := _start(writer, config):
        tune_interpreter()
        _serve(writer, engine, commands)


if __name__ == "__main__":
    parent = connection_to_parent()
    run(parent, *parent.recv())
