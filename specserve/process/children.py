"""A module of ours, run as a child process with a connection to its parent."""

import signal
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection


def command(module: str, descriptor: int) -> list[str]:
    # -P, or a folder named specserve in the working directory would be imported in place of the package.
    return [sys.executable, "-P", "-m", module, str(descriptor)]


class Child:
    def __init__(self, module: str, first_message: object) -> None:
        self.connection, theirs = Pipe()
        self.process = subprocess.Popen(
            command(module, theirs.fileno()), pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL
        )
        theirs.close()
        self.connection.send(first_message)

    def interrupt(self) -> None:
        self.process.kill()

    def ending(self) -> str:
        return f"the engine process ended with status {self.process.wait()}"

    def kill(self) -> None:
        """A child holds nothing that is worth a clean exit, and it may be stuck."""
        self.process.kill()
        self.process.wait()


def connection_to_parent() -> Connection:
    """A terminal or a service manager signals the whole group. The parent drains first, then ends its children."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    return Connection(int(sys.argv[1]))
