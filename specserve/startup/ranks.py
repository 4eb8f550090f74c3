"""Tensor parallelism's processes. The engine's own is the first rank, and tells the others each thing that it runs."""

import contextlib
import os
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import torch

from specserve.config.engine import EngineConfig
from specserve.config.limits import Limits
from specserve.distributed.tp_group import TPGroup
from specserve.errors import ConfigError
from specserve.process.children import Child
from specserve.process.logs import current_format
from specserve.startup.model_plan import ModelPlan
from specserve_kernels.ops import Backend
from specserve_kernels.persistent_batch import Capacity

RANK_MODULE = "specserve.startup.rank_process"
_PATIENCE = timedelta(minutes=30)  # a rank may be compiling kernels; a server has its own, shorter limit for a step


class WorkerSettings(NamedTuple):
    config: EngineConfig
    rank: int
    rendezvous_file: str
    log_format: str | None


class Call(NamedTuple):
    member: int
    method: str
    arguments: tuple[Any, ...]


class NewRunner(NamedTuple):
    limits: Limits
    capacity: Capacity
    alive: list[int]  # the members that are still in use


def join_group(tp_group: TPGroup, rendezvous_file: str, device: torch.device) -> None:
    tp_group.group = _group(rendezvous_file, tp_group.rank, tp_group.size, device)
    tp_group.all_reduce(torch.zeros(1, device=device))  # NCCL connects at its first use, which a graph must not be


def _group(rendezvous_file: str, rank: int, size: int, device: torch.device) -> Any:
    """A group of its own, on loopback. The default group is left to the user's program."""
    distributed: Any = torch.distributed
    store = distributed.FileStore(rendezvous_file, size)
    if device.type == "cuda":
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        options = distributed.ProcessGroupNCCL.Options()
        options._timeout = _PATIENCE
        return distributed.ProcessGroupNCCL(store, rank, size, options)
    options = distributed.ProcessGroupGloo._Options()
    options._devices, options._timeout = [distributed.ProcessGroupGloo.create_device("127.0.0.1")], _PATIENCE
    return distributed.ProcessGroupGloo(store, rank, size, options)


def _dismiss(children: Sequence[Child], folder: str) -> None:
    for child in children:
        child.kill()
    shutil.rmtree(folder, ignore_errors=True)


class DriverGroup(TPGroup):
    """The other ranks end with it."""

    def __init__(self, config: EngineConfig, target: ModelPlan, backend: Backend) -> None:
        super().__init__(0, config.tensor_parallel_size)
        self._backend, folder = backend, tempfile.mkdtemp(prefix="specserve-")
        self._rendezvous_file = str(Path(folder) / "ranks")
        checkpoint = target.checkpoint
        config = replace(
            config, model=str(checkpoint.folder), revision=None, tokenizer=str(checkpoint.tokenizer.source.folder)
        )
        self._children = [
            Child(RANK_MODULE, WorkerSettings(config, rank, self._rendezvous_file, current_format()))
            for rank in range(1, self.size)
        ]
        self._dismissal = weakref.finalize(self, _dismiss, self._children, folder)

    def rendezvous(self) -> None:
        """Each rank reports its fault, or its GPU's memory."""
        own = self._backend.memory()
        for rank, child in enumerate(self._children, 1):
            try:
                report = child.connection.recv()
            except (EOFError, OSError):
                report = f"it ended with status {child.process.wait()}"
            if isinstance(report, str):
                raise ConfigError(f"rank {rank} cannot start: {report}")
            self.shortfall = max(self.shortfall, own.free - report.free if own else 0)
        for child in self._children:
            child.connection.send(None)
        join_group(self, self._rendezvous_file, self._backend.device)

    def dismiss(self) -> None:
        self._dismissal()

    def tell(self, member: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._order(Call(member, method, arguments))

    def announce_runner(self, limits: Limits, capacity: Capacity) -> None:
        self._order(NewRunner(limits, capacity, list(self.members)))

    def _order(self, order: Call | NewRunner) -> None:
        message = pickle.dumps(order)
        for rank, child in enumerate(self._children, 1):
            try:
                child.connection.send_bytes(message)
            except OSError as error:
                raise RuntimeError(f"rank {rank} has ended with status {child.process.wait()}") from error

    def on_loss(self, act: Callable[[], object]) -> None:
        """NCCL would wait for a dead rank, and an idle engine would not notice."""

        def watch(child: Child) -> None:
            with contextlib.suppress(EOFError, OSError):
                child.connection.recv()
            act()

        for child in self._children:
            threading.Thread(target=watch, args=[child], daemon=True).start()
