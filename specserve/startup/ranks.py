"""Tensor parallelism's processes. The engine's own is the first rank, and tells the others each thing that it runs."""

import contextlib
import logging
import os
import pickle
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any, NamedTuple

from specserve.config.engine import EngineConfig
from specserve.config.limits import Limits
from specserve.distributed.process_group import ProcessGroupCollectives
from specserve.distributed.tp_group import TPGroup
from specserve.errors import ConfigError
from specserve.process.children import Child
from specserve.process.logs import current_format
from specserve.startup.model_plan import ModelPlan
from specserve_kernels.collectives import Collectives
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.collectives import new_shared_memory
from specserve_kernels.ops import Backend
from specserve_kernels.persistent_batch import Capacity

logger = logging.getLogger(__name__)

RANK_MODULE = "specserve.startup.rank_process"
TIMEOUT = timedelta(minutes=30)  # a rank may be compiling kernels; a server has its own, shorter limit for a step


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
    finishes_all: bool
    predecessor: int | None  # the member that has handed over to it
    alive: list[int]  # the members that are still in use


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
        if target.lora:  # they are sent each adapter, and need only the room for it
            slots, max_rank = target.lora.limits
            config = replace(config, enable_lora=True, lora_modules=None, max_loras=slots, max_lora_rank=max_rank)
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
        self.collectives = self._connect()

    def _connect(self) -> Collectives:
        """Tells the other ranks whether they get shared memory, and if so hands it to them."""
        backend, memory = self._backend, None
        if isinstance(backend, CpuBackend):
            try:
                memory = new_shared_memory()
            except OSError as error:
                logger.warning("The ranks cannot share memory (%s), so they use Gloo, which is much slower", error)
        for child in self._children:
            child.connection.send(memory is not None)
        if memory is None:
            return ProcessGroupCollectives(backend, self._rendezvous_file, 0, self.size, TIMEOUT)
        assert isinstance(backend, CpuBackend)
        try:
            for child in self._children:
                send_handle(child.connection, memory, child.process.pid)
            sockets = {rank: child.connection.fileno() for rank, child in enumerate(self._children, 1)}
            return backend.collectives(memory, 0, self.size, sockets, TIMEOUT)
        finally:
            os.close(memory)

    def dismiss(self) -> None:
        self._dismissal()

    def tell(self, member: int, method: str, arguments: tuple[Any, ...]) -> None:
        self._order(Call(member, method, arguments))

    def announce_runner(self, limits: Limits, capacity: Capacity, finishes_all: bool, predecessor: int | None) -> None:
        self._order(NewRunner(limits, capacity, finishes_all, predecessor, list(self.members)))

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
