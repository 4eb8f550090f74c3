"""Where a GPU's tuner keeps its findings, and how it shows its progress."""

from collections.abc import Iterable
from typing import Any

import torch
import triton
from rich.console import Console
from rich.progress import track

from specserve.process import host
from specserve.process.cache import cache_folder
from specserve_kernels.cuda.compile_pool import Compiler
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.tuner import Tuner
from specserve_kernels.findings import Findings, source_digest

_MOST_COMPILERS = 32


def make_tuner(gpu: CudaDevice, ranks: int = 1, rank: int = 0) -> Tuner:
    machine = {
        "gpu": f"{gpu.name}, sm_{gpu.architecture}, {gpu.processors} multiprocessors",
        "driver": gpu.driver_version(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "kernels": source_digest(),
    }
    findings = Findings(cache_folder() / "kernels", machine)
    processes = max(1, min(host.usable_cores() // ranks, _MOST_COMPILERS))
    progress = _progress if rank == 0 else _no_progress  # the ranks share one terminal
    return Tuner(gpu, findings, Compiler(processes, findings, progress), progress)


def _no_progress(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    return items


def _progress(items: Iterable[Any], description: str, total: int) -> Iterable[Any]:
    console = Console(stderr=True)
    return track(items, description, total, console=console, transient=True, disable=not console.is_terminal)
