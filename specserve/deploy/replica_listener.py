"""The lines between the front and its replicas.

Ray Serve places, watches and replaces replicas. Each then dials the front and gives the line to its engine, so a
token takes the same path as under `specserve serve`. Both ends prove a secret before anything is unpickled.
"""

import contextlib
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import NamedTuple

_SECONDS_OF_SILENCE = 10  # after which a machine counts as lost
_SECONDS_BETWEEN_TRIES = 0.1


class Address(NamedTuple):
    host: str
    port: int
    secret: str


@dataclass(frozen=True)
class Hello:
    pool: str
    node: str | None = None  # None from the scaling policy, which only listens


class Line:
    def __init__(self, plug: socket.socket) -> None:
        plug.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in (
            (socket.TCP_NODELAY, 1),
            (socket.TCP_KEEPIDLE, 2),
            (socket.TCP_KEEPINTVL, 2),
            (socket.TCP_USER_TIMEOUT, 1000 * _SECONDS_OF_SILENCE),
        ):
            plug.setsockopt(socket.IPPROTO_TCP, option, value)
        self._plug, self.connection = plug, Connection(plug.dup().detach())

    def interrupt(self) -> None:
        with contextlib.suppress(OSError):
            self._plug.shutdown(socket.SHUT_RDWR)

    def ending(self) -> str:
        self._plug.close()
        return "the replica has gone"


def dial(address: Address, hello: Hello) -> Line:
    line = Line(socket.create_connection(address[:2]))
    answer_challenge(line.connection, address.secret.encode())
    deliver_challenge(line.connection, address.secret.encode())
    line.connection.send(hello)
    return line


class ReplicaListener:
    def __init__(self, host: str, answer: Callable[[Hello, Line], None]) -> None:
        """`answer` is called in a thread of the line's own."""
        self._listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address, self._answer = Address(host, self._listener.getsockname()[1], secrets.token_hex(32)), answer
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                threading.Thread(target=self._greet, args=[Line(self._listener.accept()[0])], daemon=True).start()
            except (OSError, RuntimeError):  # out of files or of threads, which trying again at once cannot mend
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def _greet(self, line: Line) -> None:
        patience = threading.Timer(_SECONDS_OF_SILENCE, line.interrupt)
        patience.daemon = True
        patience.start()
        try:
            deliver_challenge(line.connection, self.address.secret.encode())
            answer_challenge(line.connection, self.address.secret.encode())
            patience.cancel()
            self._answer(line.connection.recv(), line)
        except (AuthenticationError, AssertionError, EOFError, OSError):
            line.interrupt()
