"""The device that trains, and how torch is set up on it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState

from specserve.config.engine import EngineConfig
from specserve.errors import ConfigError
from specserve.process import host
from specserve.startup.devices import choose_kernels
from specserve_kernels.cpu.library import has_fast_bf16
from specserve_kernels.cuda.device import CudaDevice


class Machine:
    def __init__(self, config: EngineConfig) -> None:
        kernels = choose_kernels(config)
        self.is_gpu, self._threads = kernels.device == "cuda", config.threads or host.usable_cores()
        self.is_mixed_precision = self.is_gpu or has_fast_bf16(kernels.instruction_set)
        self.device = torch.device(kernels.device)
        cores = "1 CPU core" if self._threads == 1 else f"{self._threads} CPU cores"
        self.name = CudaDevice.current().name if self.is_gpu else cores

    def free_memory(self) -> int:
        return CudaDevice.current().wait_and_measure_memory().free if self.is_gpu else host.available_memory()

    @contextmanager
    def in_use(self, seed: int) -> Iterator[Accelerator]:
        """It leaves the caller's settings of torch and of accelerate as they were."""
        threads, precision = torch.get_num_threads(), torch.get_float32_matmul_precision()
        with torch.random.fork_rng([self.device] if self.is_gpu else []), torch.enable_grad(), _fresh_accelerate():
            accelerator = Accelerator(cpu=not self.is_gpu, mixed_precision="bf16" if self.is_mixed_precision else "no")
            if accelerator.num_processes > 1:
                raise ConfigError("a drafter is trained on one device, so start a single process")
            torch.manual_seed(seed)
            torch.set_num_threads(self._threads)
            if self.is_gpu:  # the optimizer's products are FP32, and need the tensor cores too
                torch.set_float32_matmul_precision("high")
            try:
                yield accelerator
            finally:
                torch.set_num_threads(threads)
                torch.set_float32_matmul_precision(precision)


@contextmanager
def _fresh_accelerate() -> Iterator[None]:
    """accelerate refuses a second device or precision in one process, and the caller may have just fine-tuned in it."""
    states = AcceleratorState._shared_state, PartialState._shared_state
    saved = [dict(state) for state in states]
    try:
        for state in states:
            state.clear()
        yield
    finally:
        for state, earlier in zip(states, saved, strict=True):
            state.clear()
            state.update(earlier)
