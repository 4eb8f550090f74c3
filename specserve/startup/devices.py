"""Chooses the device and the kernels that an engine runs on."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import NamedTuple

import torch

from specserve.config.engine import EngineConfig
from specserve.errors import ConfigError
from specserve.process import host
from specserve.startup.cpu_self_test import sound_instruction_set
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.library import instruction_set, library_path
from specserve_kernels.cuda.device import OLDEST_ARCHITECTURE, CudaDevice
from specserve_kernels.errors import KernelError
from specserve_kernels.ops import Backend


class Kernels(NamedTuple):
    device: str
    instruction_set: str
    has_fp8: bool = False


def choose_kernels(config: EngineConfig, tests_cpu: bool = True) -> Kernels:
    """Takes none of a GPU's memory, so the API process may ask too.

    Only the doctor does without `tests_cpu`, because it wants the very kernels that the self-test would pass over.
    """
    if config.device == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"device is cuda, but torch {torch.__version__} sees no GPU")
    if config.device == "cpu" or not torch.cuda.is_available():
        try:
            isa = instruction_set(config.cpu_isa)
        except ValueError as error:
            raise ConfigError(f"cpu_isa: {error}") from error
        return Kernels("cpu", sound_instruction_set(config.cpu_isa) if tests_cpu else isa)
    if config.tensor_parallel_size > (count := max(1, torch.cuda.device_count())):
        raise ConfigError(f"tensor_parallel_size is {config.tensor_parallel_size}, but torch sees only {count} GPUs")
    gpu = CudaDevice.current()
    if gpu.architecture < OLDEST_ARCHITECTURE:
        raise ConfigError(
            f"{gpu.name} is sm_{gpu.architecture}, and the GPU kernels need sm_{OLDEST_ARCHITECTURE} or later; "
            "set device to cpu"
        )
    if find_spec("triton") is None:
        raise ConfigError("the GPU kernels need the package triton; install it, or set device to cpu")
    return Kernels("cuda", f"sm_{gpu.architecture}", gpu.has_fp8)


@contextmanager
def explaining_kernel_errors() -> Iterator[None]:
    try:
        yield
    except KernelError as error:
        raise ConfigError(
            f"{error}. Try enforce_eager, which also stops launches from overlapping, or set device to cpu. "
            "`specserve doctor` checks all kernels and writes a report"
        ) from error


def make_backend(config: EngineConfig, rank: int = 0, tests_cpu: bool = True) -> Backend:
    kernels = choose_kernels(config, tests_cpu)
    if kernels.device == "cpu":
        threads = max(1, (config.threads or host.usable_cores()) // config.tensor_parallel_size)
        return CpuBackend(threads, library_path(kernels.instruction_set))
    if config.tensor_parallel_size > 1:
        torch.cuda.set_device(rank)
    import triton

    from specserve.startup.tuning import make_tuner
    from specserve_kernels.cuda.backend import CudaBackend

    try:  # now, and not after the weights have loaded
        triton.runtime.driver.active.get_current_target()
    except Exception as error:  # it raises many kinds, assertions too
        raise ConfigError(
            f"Triton cannot start; it needs libcuda, a C compiler and Python's headers: {error}"
        ) from error
    gpu = CudaDevice.current()
    return CudaBackend(gpu, not config.enforce_eager, make_tuner(gpu, config.tensor_parallel_size, rank))
