"""A rank other than the first: it loads its share of the target, and then repeats what the first tells it."""

import logging
import os
import select
import shutil
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path

from specserve.distributed.process_group import ProcessGroupCollectives
from specserve.distributed.tp_group import TPGroup
from specserve.errors import CheckpointError, ConfigError
from specserve.models.loaded import LoadedModel
from specserve.process.children import connection_to_parent
from specserve.process.logs import log_to_stderr
from specserve.runner.target_runner import Handover, TargetRunner
from specserve.startup import devices
from specserve.startup.model_plan import ModelPlan
from specserve.startup.ranks import TIMEOUT, Call, NewRunner, WorkerSettings
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.errors import KernelError
from specserve_kernels.ops import Backend


class _WorkerGroup(TPGroup):
    def __init__(self, leader: Connection, worker: WorkerSettings, backend: Backend) -> None:
        super().__init__(worker.rank, worker.config.tensor_parallel_size)
        self._leader, self._rendezvous_file, self._backend = leader, worker.rendezvous_file, backend

    def rendezvous(self) -> None:
        logging.disable(logging.INFO)  # the rest would repeat the first rank's lines
        backend = self._backend
        self._leader.send(backend.memory())
        shares_memory = self._leader.recv()
        if not shares_memory:
            self.collectives = ProcessGroupCollectives(backend, self._rendezvous_file, self.rank, self.size, TIMEOUT)
            return
        assert isinstance(backend, CpuBackend)
        memory = recv_handle(self._leader)
        # It watches no socket: the first rank ends all others if one is lost, and `_end_with` watches the first.
        self.collectives = backend.collectives(memory, self.rank, self.size, {}, TIMEOUT)
        os.close(memory)


def _end_with(leader: Connection, worker: WorkerSettings) -> None:
    hang_ups = select.poll()
    hang_ups.register(leader.fileno(), select.POLLRDHUP)
    hang_ups.poll()
    shutil.rmtree(Path(worker.rendezvous_file).parent, ignore_errors=True)
    os._exit(0)  # at once, even in the middle of a load or a collective


def _follow_driver(leader: Connection, model: LoadedModel) -> None:
    runners: list[TargetRunner] = []
    handover: Handover | None = None  # it is needed again if the first rank cannot build the new drafter
    while True:
        order: Call | NewRunner = leader.recv()
        if isinstance(order, Call):
            getattr(model.tp_group.members[order.member], order.method)(*order.arguments)
            continue
        if order.predecessor is None:
            handover = None
        elif handover is None or handover.number != order.predecessor:
            handover = next(runner for runner in runners if runner.number == order.predecessor).hand_over()
        runners = [runner for runner in runners if runner.number in order.alive]
        model.backend.memory()  # gives back what those held
        runners.append(TargetRunner(model, order.limits, order.capacity, None, order.finishes_all, handover))


def main() -> None:
    leader = connection_to_parent()
    worker: WorkerSettings = leader.recv()
    watcher = threading.Thread(target=_end_with, args=[leader, worker], daemon=True)
    watcher.start()
    if worker.log_format:
        log_to_stderr(worker.log_format)
    try:
        backend = devices.make_backend(worker.config, worker.rank)
        _follow_driver(leader, ModelPlan.for_target(worker.config).load(backend, _WorkerGroup(leader, worker, backend)))
    except (ConfigError, CheckpointError, KernelError) as error:
        leader.send(str(error))
    except EOFError:
        watcher.join()


if __name__ == "__main__":
    main()
