"""The engine process: obeys commands between steps, and ends when the API process does."""

import contextlib
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection
from queue import SimpleQueue

from specserve.config import EngineConfig
from specserve.engine.messages import Request
from specserve.errors import ConfigError
from specserve.logs import log_to_stderr
from specserve.server.garbage import long_lived_objects
from specserve.server.wire import Cancel, Report, ResetPrefixCache, StartupFailure, Warm
from specserve_quant.errors import CheckpointError

Command = list[Request] | Cancel | ResetPrefixCache


def _listen(connection: Connection, commands: SimpleQueue[Command]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while True:
            commands.put(connection.recv())
    os._exit(0)  # at once, even in the middle of a load or a step: nobody is left to serve


def _serve(connection: Connection, config: EngineConfig, commands: SimpleQueue[Command]) -> None:
    try:
        with long_lived_objects():
            from specserve.engine.startup import start_engine

            engine = start_engine(config, announce=connection.send)
    except (ConfigError, CheckpointError) as error:
        connection.send(StartupFailure(str(error)))
        return
    connection.send(Warm())

    seen = 0
    while True:
        due = [commands.get() for _ in range(commands.qsize() or engine.is_idle)]
        for command in due:
            if isinstance(command, Cancel):
                engine.cancel(command.request_ids)
            elif isinstance(command, ResetPrefixCache):
                engine.forget_earlier_requests()
            else:
                for request in command:
                    engine.add(request)
        seen += len(due)
        updates = [] if engine.is_idle else engine.step()
        connection.send(Report(updates, engine.stats(), seen))


def main() -> None:
    # A terminal or a service manager signals the whole group. The API process drains first, then ends this one.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    log_to_stderr()
    connection = Connection(int(sys.argv[1]))
    config = connection.recv()
    commands: SimpleQueue[Command] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, commands), daemon=True).start()
    _serve(connection, config, commands)


if __name__ == "__main__":
    main()
