"""Starts the product's processes as forks of one that has imported its libraries, which saves three seconds each.

They are real processes with their own signals and exit statuses, but no children of whoever asked for them. So a
server and all that it starts share a process group, by which tests find them.
"""

import gc
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import warnings
from contextlib import suppress
from functools import cache
from importlib import import_module
from multiprocessing import connection
from pathlib import Path
from types import SimpleNamespace

from specserve.process import children

_PRELOADED = [
    *("specserve.cli", "specserve.startup.start", "specserve.engine.input_processor", "specserve.server.lifecycle"),
    *("specserve_eval.admission", "specserve_kernels.cpu.backend", "transformers.activations"),
    "transformers.models.llama.configuration_llama",
]
_served_from = None  # in a fork, the address of its fork server


@cache
def _start():
    """The fork server ends when its input does, which is with this process."""
    folder = tempfile.TemporaryDirectory()
    with socket.create_server(address := f"{folder.name}/socket", family=socket.AF_UNIX) as listener:
        command = [sys.executable, "-m", __name__, str(listener.fileno())]
        root = Path(__file__).parents[2]
        return address, folder, subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()], cwd=root)


class ForkedProcess:
    """As much of `subprocess.Popen` as is used, for a command with `-m MODULE`."""

    def __init__(self, command, pass_fds=(), stdout=None, **_):
        self._socket, self.returncode = socket.socket(socket.AF_UNIX), None
        self._socket.connect(_served_from or _start()[0])
        order = {
            "words": command[command.index("-m") + 1 :],
            "environment": dict(os.environ),
            "folder": str(Path.cwd()),
            "group": os.getpgrp() if _served_from else 0,
        }
        socket.send_fds(self._socket, [json.dumps(order).encode()], [stdout.fileno() if stdout else 2, *pass_fds])
        self.pid = self._receive()

    def _receive(self):
        return int.from_bytes(self._socket.recv(4, socket.MSG_WAITALL), signed=True)

    def wait(self, timeout=None):
        if self.returncode is None:
            if not connection.wait([self._socket], timeout):
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            self.returncode = self._receive()
        return self.returncode

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def fork_children(set_attribute):
    def start(command, **options):
        is_ours = command[command.index("-m") + 1].startswith("specserve")
        return (ForkedProcess if is_ours else subprocess.Popen)(command, **options)

    set_attribute(children, "subprocess", SimpleNamespace(Popen=start, DEVNULL=subprocess.DEVNULL))


def _serve(listener):
    """Returns only in a new process, with its order and its files."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as client:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            order, descriptors, *_ = socket.recv_fds(client, 1 << 20, 2)
            if not (pid := os.fork()):
                return json.loads(order), descriptors
            for descriptor in descriptors:
                os.close(descriptor)
            with suppress(OSError):
                client.sendall(pid.to_bytes(4, signed=True))
                client.sendall(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]).to_bytes(4, signed=True))
            os._exit(0)
    os._exit(0)


def _main():
    global _served_from
    gc.disable()
    for name in _PRELOADED:
        with suppress(ModuleNotFoundError):  # a GPU's machine may lack the web stack
            import_module(name)
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401  they load on demand

    gc.freeze()
    gc.enable()
    _served_from = (listener := socket.socket(fileno=int(sys.argv[1]))).getsockname()
    order, (output, *passed) = _serve(listener)
    module, *arguments = order["words"]
    os.setpgid(0, order["group"])
    Path("/proc/self/comm").write_text(module.rpartition(".")[2])
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    os.dup2(output, 1)
    os.dup2(output, 2)
    fork_children(setattr)
    sys.argv[1:] = map(str, passed or arguments)  # a child's only argument is its connection
    warnings.filterwarnings("ignore", ".* found in sys.modules")
    runpy.run_module(module, run_name="__main__")


if __name__ == "__main__":
    _main()
