"""Measures the machine's limits: how fast it reads memory, and how fast it multiplies."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from specserve.kernel_checks.weights import WeightFormat
from specserve_kernels.checking import type_name
from specserve_kernels.cpu import peaks as cpu_peaks
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cuda.device import FIRST_WITH_FP8
from specserve_kernels.ops import Backend
from specserve_kernels.quantized import FLOAT8

CPU_SECONDS = 0.5  # for each figure
CPU_READ_BYTES, GPU_READ_BYTES = 1 << 30, 2 << 30
GPU_MATRIX_SIZE = 8192
_GPU_TIMINGS = 10


@dataclass(frozen=True)
class Peaks:
    bytes_per_second: float
    operations_per_second: dict[str, float]  # by the type of the operands; a multiply-add is two
    is_disturbed: bool = False  # other work took the cores, so the true limits are higher

    def higher(self, other: "Peaks") -> "Peaks":
        """Of two measurements, since a disturbance can only lower a figure."""
        rates = {
            kind: max(rate, other.operations_per_second[kind]) for kind, rate in self.operations_per_second.items()
        }
        return Peaks(
            max(self.bytes_per_second, other.bytes_per_second), rates, self.is_disturbed and other.is_disturbed
        )

    def for_weights(self, form: WeightFormat, backend: Backend) -> float:
        """The peak of the instruction that multiplies them."""
        if isinstance(backend, CpuBackend):
            return self.operations_per_second[form.cpu_operands(backend.library.isa)]
        is_native = form.scheme and form.is_fp8 and form.scheme.group_size is None and form.round_activations
        in_dtype = self.operations_per_second[type_name(form.dtype)]
        return self.operations_per_second.get("fp8", in_dtype) if is_native else in_dtype


def measure_peaks(backend: Backend, dtype: torch.dtype) -> Peaks:
    if not isinstance(backend, CpuBackend):
        return Peaks(_gpu_bandwidth(backend), _gpu_arithmetic(backend, dtype))
    library, started, used_before = backend.library, time.perf_counter(), time.process_time()
    rates = {kind: cpu_peaks.arithmetic_peak(library, kind, CPU_SECONDS) for kind in cpu_peaks.OPERAND_TYPES}
    busy_cores = (time.process_time() - used_before) / (time.perf_counter() - started)
    bandwidth = cpu_peaks.read_bandwidth(library, CPU_READ_BYTES, 2 * CPU_SECONDS)
    return Peaks(bandwidth, {kind: rate for kind, rate in rates.items() if rate}, busy_cores < 0.8 * library.threads)


def least_seconds(backend: Backend, run: Callable[[], object], timings: int) -> float:
    if backend.is_async:
        run()  # keeps the device busy, so that the host's time to launch is not counted
    stopwatches = []
    for _ in range(timings):
        stopwatches.append(backend.stopwatch())
        run()
        stopwatches[-1].stop()
    return min(stopwatch.seconds() for stopwatch in stopwatches)


def _gpu_bandwidth(backend: Backend) -> float:
    """Which of the two reads faster depends on the GPU and on the libraries' versions."""
    matrix = torch.empty(GPU_READ_BYTES // 2, dtype=torch.bfloat16, device=backend.device).view(-1, GPU_MATRIX_SIZE)
    matrix.normal_(generator=torch.Generator(backend.device).manual_seed(0))
    reads = matrix.view(torch.float32).sum, partial(torch.nn.functional.linear, matrix[:1], matrix)
    return matrix.nbytes / min(least_seconds(backend, read, _GPU_TIMINGS) for read in reads)


def _gpu_arithmetic(backend: Backend, dtype: torch.dtype) -> dict[str, float]:
    """On random numbers, as in a model: with zeros a GPU draws less power and runs faster."""
    device, size = backend.device, GPU_MATRIX_SIZE
    left, right = torch.randn(2, size, size, device=device, generator=torch.Generator(device).manual_seed(0))
    products: dict[str, Callable[[], object]] = {type_name(dtype): partial(torch.mm, left.to(dtype), right.to(dtype).T)}
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= divmod(FIRST_WITH_FP8, 10):
        one, operands = torch.ones((), device=device), (left.to(FLOAT8), right.to(FLOAT8).T)
        products["fp8"] = partial(torch._scaled_mm, *operands, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)
    return {kind: 2 * size**3 / least_seconds(backend, run, _GPU_TIMINGS) for kind, run in products.items()}
