"""Runs the doctor's checks and measurements in order. One that fails does not stop the others."""

import logging
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import metadata, resources
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specserve.config.engine import EngineConfig
from specserve.config.limits import CPU_DEFAULTS, GPU_DEFAULTS, Limits, batched_tokens, size_text
from specserve.doctor.peaks import measure_peaks
from specserve.doctor.random_model import ConfigOnly, load_random, some_layers, with_two_layers
from specserve.doctor.report import CheckResult, Report, TileResult, without_folders
from specserve.doctor.step_times import StepTimer
from specserve.errors import ConfigError
from specserve.kernel_checks import suites, whole_pass
from specserve.kernel_checks.harness import Check, Harness
from specserve.models import layer_shape as parts
from specserve.models.loaded import LoadedModel
from specserve.process import host
from specserve.runner.model_runner import batch_capacity
from specserve.runner.target_runner import TargetRunner
from specserve.startup.cpu_self_test import describe_cpu
from specserve.startup.devices import choose_kernels, make_backend
from specserve.startup.model_plan import ModelPlan, check_parallel_size
from specserve_kernels.buffers import Index
from specserve_kernels.checking import type_name
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.errors import KernelError
from specserve_kernels.ops import Backend

if TYPE_CHECKING:  # it imports Triton, which a machine without a GPU may lack
    from specserve_kernels.cuda.backend import CudaBackend

logger = logging.getLogger(__name__)

_BUILT_IN_SHAPES = {"cpu": "llama-3.2-1b", "cuda": "llama-3.1-8b"}
# Of the layers that are run. They must not fit in a cache, or their times would mislead.
_CPU_PARAMETERS, _GPU_PARAMETERS = 300_000_000, 2_000_000_000
_MAX_LENGTH = 8192
_MOST_REQUESTS = 256
_MOST_TIMINGS = 3
# A GPU with little shared memory has no room for the largest tiles, and nothing is wrong with that.
_HARMLESS_TILE_FAULT = "it does not start"


class _EagerCpuBackend(CpuBackend):
    def capture(self, step: Callable[[], None], rows: Index | None = None) -> Callable[[], None]:
        return step


def examine(config: EngineConfig, has_model: bool = True, backend: Backend | None = None) -> Report:
    """Without a model, it takes built-in shapes in place of the config's. `backend` replaces this machine's own."""
    if not has_model:
        name = _BUILT_IN_SHAPES[choose_kernels(config, tests_cpu=False).device]
        config = replace(config, model=str(resources.files("specserve") / "configs" / "shapes" / name), revision=None)
    checkpoint = ConfigOnly(config)
    check_parallel_size(config.tensor_parallel_size, checkpoint)
    plan = ModelPlan.for_checkpoint(checkpoint, config)
    return Examination(config, plan, backend or make_backend(config, tests_cpu=False)).run(has_model)


class Examination:
    def __init__(self, config: EngineConfig, plan: ModelPlan, backend: Backend) -> None:
        self._config, self._plan, self._shapes, self._backend = config, plan, plan.shapes, backend
        self._limits = _limits(config, backend)
        self._layers = some_layers(self._shapes.config, _GPU_PARAMETERS if backend.is_async else _CPU_PARAMETERS)
        self._model: LoadedModel | None = None
        self._require_memory()
        self._eager: Backend | None = None
        if isinstance(backend, CpuBackend):
            # With another number of threads, which may change no bit either.
            self._eager = _EagerCpuBackend(backend.library.threads + 1, backend.library.path)
            machine = describe_cpu(backend.library.path) | {"threads": str(backend.library.threads)}
        else:
            assert backend.findings, "only a GPU's backend with a tuner can be examined"
            backend.findings.start_afresh()  # so the tuner tries every tile
            self._eager = None if config.enforce_eager else _without_graphs(backend)
            machine = backend.findings.machine
        self._report = Report({"specserve": metadata.version("specserve"), **machine}, self._describe_model())

    def run(self, has_model: bool) -> Report:
        backend, config, limits = self._backend, self._shapes.config, self._limits
        # The whole pass comes first: a GPU then compiles most kernels at once, on all cores.
        self._attempt("whole pass: a token's logits at every step size", self._check_step_sizes)
        harness = Harness(backend, batch_capacity(limits, config.vocab_size), self._eager)
        if self._model and self._eager:
            self._attempt("whole pass: recorded against eager launches", partial(self._check_recording, harness))
        self._attempt("memory bandwidth and arithmetic peak", self._measure_peaks)
        if self._model and self._report.peaks:
            self._attempt("step times", self._time_steps)
        self._model = None

        self._run_checks(self._shapes.all_checks(backend.has_fast_fp32), harness)
        small = Harness(backend, suites.SMALL_CAPACITY, self._eager)
        if isinstance(backend, CpuBackend):
            self._attempt("all number formats and kinds of layer, in small shapes", partial(_check_library, small))
        else:
            if not has_model:
                self._run_checks(suites.uncommon_checks(self._shapes.precision.dtype), small)
            self._attempt("tiles: each compiles and gives the safe tile's bits", self._judge_tiles)
        return self._report

    def _run_checks(self, checks: list[Check], harness: Harness) -> None:
        for check in checks:
            self._attempt(check.name, partial(check.run, harness))

    def _attempt(self, name: str, run: Callable[[], float | None]) -> None:
        logger.info("Checking %s", name)
        started, error, fault = time.perf_counter(), None, None
        try:
            error = run()
        except KernelError as failure:
            fault = str(failure)
        except Exception as failure:  # a compiler or a driver may raise anything, and the report must tell of it
            logger.exception("The check crashed")
            fault = f"{type(failure).__name__}: {failure}"
        if fault:
            logger.error("Failed: %s", fault)
        self._report.checks.append(
            CheckResult(name, time.perf_counter() - started, error, fault and without_folders(fault))
        )

    def _runner(self, backend: Backend) -> TargetRunner:
        assert self._model
        model = replace(with_two_layers(self._model), backend=backend)
        return TargetRunner(model, self._limits, batch_capacity(self._limits, self._shapes.config.vocab_size))

    def _check_step_sizes(self) -> None:
        self._model = load_random(self._plan.checkpoint, self._shapes, self._layers, self._backend)
        whole_pass.check_step_sizes(self._runner(self._backend), self._limits)

    def _check_recording(self, harness: Harness) -> None:
        assert self._eager
        counts = harness.eager_counts(self._limits.max_num_batched_tokens)
        whole_pass.check_recording(self._runner(self._backend), self._runner(self._eager), self._limits, counts)

    def _measure_peaks(self) -> None:
        self._report.peaks = measure_peaks(self._backend, self._shapes.precision.dtype)

    def _time_steps(self) -> None:
        """A virtual core can run at half speed for seconds. A step that beats the peak shows that it did."""
        report, peaks = self._report, self._report.peaks
        assert self._model and peaks
        for attempt in range(_MOST_TIMINGS):
            if attempt:
                report.peaks = peaks = peaks.higher(measure_peaks(self._backend, self._shapes.precision.dtype))
            report.steps = StepTimer(self._model, self._shapes, self._limits, peaks).measure()
            if all(step.seconds >= step.arithmetic_seconds for step in report.steps):
                return
        report.peaks = replace(peaks, is_disturbed=True)

    def _judge_tiles(self) -> None:
        tuner = _on_gpu(self._backend).tuner
        self._report.tiles = tiles = [
            TileResult(
                one.kernel, one.max_num_tokens, str(one.config), one.seconds, one.fault and without_folders(one.fault)
            )
            for one in (tuner.outcomes if tuner else [])
        ]
        if not tiles:
            raise KernelError("no tile was tried")
        if faulty := [tile for tile in tiles if tile.fault and not tile.fault.startswith(_HARMLESS_TILE_FAULT)]:
            first = faulty[0]
            raise KernelError(
                f"{len(faulty)} trials failed, and a server would avoid their tiles. "
                f"The first is {first.tile} for {first.kernel} at {first.max_num_tokens} tokens: {first.fault}"
            )

    def _require_memory(self) -> None:
        """Packing holds a matrix up to three times, and the largest is the head or a layer's experts."""
        layers, dtype, memory = self._layers, self._shapes.precision.dtype, self._backend.memory()
        scheme = self._shapes.format_of(f"model.layers.0.{parts.OUTPUT}").scheme
        bytes_each = scheme.bits / 8 if scheme else dtype.itemsize
        needed = layers.layer_parameters * bytes_each + 3 * layers.vocab_parameters * dtype.itemsize
        if needed > (free := memory.free if memory else host.available_memory()):
            raise ConfigError(
                f"the doctor needs about {size_text(needed)} of memory for the head and {len(layers.layers)} layers "
                f"of this model, but {size_text(free)} are free"
            )

    def _describe_model(self) -> dict[str, Any]:
        name, shapes = self._config.model, self._shapes
        return {
            "name": self._plan.checkpoint.folder.resolve().name if Path(name).expanduser().is_dir() else name,
            "family": self._plan.checkpoint.config.get("model_type"),
            "layers": len(shapes.config.layers),
            "layers_run": len(self._layers.layers),
            "weights": str(shapes.format_of(f"model.layers.0.{parts.OUTPUT}")),
            "kv_cache": type_name(shapes.kv_dtype),
            "max_num_batched_tokens": self._limits.max_num_batched_tokens,
            "block_size": self._limits.block_size,
            "tensor_parallel_size": shapes.ranks,
        }


def _limits(config: EngineConfig, backend: Backend) -> Limits:
    defaults = GPU_DEFAULTS if backend.is_async else CPU_DEFAULTS
    tokens = batched_tokens(config, defaults)
    if tokens > backend.max_num_tokens:
        raise ConfigError(f"max_num_batched_tokens is {tokens}, and at most {backend.max_num_tokens} on {backend.name}")
    requests = min(config.max_num_seqs or defaults.sequences, tokens, _MOST_REQUESTS)
    length, depth = config.max_model_len or _MAX_LENGTH, config.speculation.max_tokens
    limits = Limits(max(2, min(length, max(_MAX_LENGTH, tokens))), requests, tokens, config.block_size, 0)
    return replace(limits, num_blocks=limits.blocks_for(limits.max_model_len), max_draft_tokens=depth)


def _on_gpu(backend: Backend) -> "CudaBackend":
    from specserve_kernels.cuda.backend import CudaBackend

    assert isinstance(backend, CudaBackend)
    return backend


def _without_graphs(backend: Backend) -> Backend:
    own = _on_gpu(backend)
    return type(own)(own.gpu, use_graphs=False, tuner=own.tuner)


def _check_library(harness: Harness) -> float:
    return suites.run_all(suites.cpu_library_checks(), harness)
