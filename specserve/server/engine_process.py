"""The engine process: obeys commands between steps, and ends when the API process does."""

import contextlib
import logging
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import TYPE_CHECKING

from specserve.children import connection_to_parent
from specserve.config import EngineConfig
from specserve.engine.messages import Request
from specserve.errors import ConfigError
from specserve.logs import log_to_stderr
from specserve.server.garbage import long_lived_objects
from specserve.server.wire import Cancel, Command, Report, ResetPrefixCache, Started, StartupFailure, Warm
from specserve_quant.errors import CheckpointError

if TYPE_CHECKING:
    from specserve.engine.engine import Engine

# A request by itself is one whose grammar has been compiled.
Commands = SimpleQueue[Command | Request]


def _listen(connection: Connection, commands: Commands) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            commands.put(connection.recv())
    os._exit(0)  # at once, even in the middle of a load or a step: nobody is left to serve


def _end_without_a_rank() -> None:
    logging.getLogger("specserve.server").error("A rank has ended, and so does the engine")
    os._exit(1)


def _serve(connection: Connection, engine: "Engine", commands: Commands) -> None:
    compiler, compiling = ThreadPoolExecutor(1), set[str]()

    def compile_beside_the_steps(request: Request) -> None:
        compiling.add(request.id)
        compiler.submit(engine.compiler.matcher, str(request.grammar)).add_done_callback(
            lambda _: commands.put(request)
        )

    engine.on_start = lambda request_ids: connection.send(Started(request_ids))
    while True:
        for command in [commands.get() for _ in range(commands.qsize() or engine.is_idle)]:
            if isinstance(command, Cancel):
                compiling -= command.request_ids
                engine.cancel(command.request_ids)
            elif isinstance(command, ResetPrefixCache):
                engine.forget_earlier_requests()
            elif isinstance(command, list):
                for request in command:
                    (compile_beside_the_steps if request.grammar else engine.add)(request)
            elif command.id in compiling:
                compiling.remove(command.id)
                engine.add(command)
        updates = [] if engine.is_idle else engine.step()
        connection.send(Report(updates, engine.stats()))


def _start(connection: Connection, config: EngineConfig) -> "Engine | None":
    try:
        with long_lived_objects():
            from specserve.engine.startup import start_engine

            engine = start_engine(config, announce=connection.send, on_lost_rank=_end_without_a_rank)
    except (ConfigError, CheckpointError) as error:
        connection.send(StartupFailure(str(error)))
        return None
    memory = engine.verifier.runner.backend.memory()
    connection.send(Warm(memory.total - memory.free if memory else 0))
    return engine


def run(connection: Connection, config: EngineConfig, log_format: str) -> None:
    commands = Commands()
    log_to_stderr(log_format)
    threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()
    if engine := _start(connection, config):
        _serve(connection, engine, commands)


if __name__ == "__main__":
    parent = connection_to_parent()
    run(parent, *parent.recv())
