"""Chooses each kernel's configuration on the card that it runs on.

The safe configuration must agree with torch. Any other must give the same bits as the safe one, and the fastest of
those is used. So the choice changes the speed, and never a result.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from triton.errors import TritonError

from specserve_kernels.cuda.compile_pool import Compiler, Progress
from specserve_kernels.cuda.device import CudaDevice, Launch
from specserve_kernels.cuda.device_code import overlap
from specserve_kernels.cuda.trial import Config, Trial
from specserve_kernels.errors import KernelError
from specserve_kernels.findings import Findings

logger = logging.getLogger(__name__)

_TIMINGS = 4
_LEAST_GAIN = 0.005  # a smaller one is noise
_LARGEST_TRIED = 2048  # tokens; from there on, all tiles fill the card


@dataclass(frozen=True)
class Outcome:
    kernel: str
    max_num_tokens: int
    config: tuple[Any, ...]
    seconds: float | None = None  # of one launch
    fault: str | None = None


@dataclass
class _Wanted:
    trials: list[Trial[Any]]
    sizes: set[int]


class Tuner:
    def __init__(self, gpu: CudaDevice, findings: Findings, compiler: Compiler, progress: Progress) -> None:
        self._gpu, self.findings, self._compiler, self._progress = gpu, findings, compiler, progress
        self.outcomes: list[Outcome] = []  # of this process
        self._wanted: dict[str, _Wanted] | None = None
        self._choices: dict[tuple[str, int], Any] = {}

    def choice(self, trial: Trial[Config], max_num_tokens: int) -> Config:
        size = min(max_num_tokens, _LARGEST_TRIED)
        if (trial.key, size) not in self._choices:
            stored = self.findings.entries.get(_entry(trial.key, size))
            if known := [config for config in (*trial.candidates(size), trial.safe) if list(config) == stored]:
                self._choices[trial.key, size] = known[0]
            elif self._wanted is None:  # outside a captured step
                self._settle({trial.key: _Wanted([trial], {size})}, [])
            else:
                self._wanted[trial.key].trials.append(trial)
                self._wanted[trial.key].sizes.add(size)
                return trial.candidates(size)[0]
        config: Config = self._choices[trial.key, size]
        return config

    def prepare(self, steps: Sequence[Callable[[], None]]) -> None:
        """Compiles all that the steps launch, and settles their configurations. It runs none of them."""
        self._wanted = wanted = defaultdict[str, _Wanted](lambda: _Wanted([], set()))
        try:
            launches = [launch for step in steps for launch in self._gpu.list_launches(step)]
        finally:
            self._wanted = None
        if wanted:
            self._settle(wanted, launches)
            launches = [launch for step in steps for launch in self._gpu.list_launches(step)]
        for launch, error in zip(launches, self._compiler.compile_all(launches), strict=True):
            if error:
                raise KernelError(f"the kernel {launch.kernel.__name__} does not compile for {self._gpu.name}: {error}")

    def _settle(self, wanted: dict[str, _Wanted], other_launches: list[Launch]) -> None:
        """The other launches are compiled along, to keep the cores busy."""
        tried: list[tuple[str, tuple[Any, ...]]] = []
        launches: list[Launch] = []
        for key, each in wanted.items():
            trial = each.trials[0]
            trial.set_up(each.trials, max(each.sizes))
            for size in each.sizes:
                trial.load(size)
                for config in (*trial.candidates(size), trial.safe):
                    own = self._gpu.list_launches(partial(self._in_a_step, trial, config, size, is_timed=False))
                    launches += own
                    tried += [(key, config)] * len(own)
        logger.info("Compiling, testing and timing %d kernels for this GPU, once", len(set(tried)))
        errors = self._compiler.compile_all(launches + other_launches)
        failed = {place: f"it does not compile: {error}" for place, error in zip(tried, errors, strict=False) if error}

        for key, each in self._progress(wanted.items(), "Testing and timing kernels", len(wanted)):
            trial = each.trials[0]
            self._check_safe(trial, failed.get((key, trial.safe)))
            for size in sorted(each.sizes):
                outcomes = [
                    self._try(trial, config, size, failed.get((key, config))) for config in trial.candidates(size)
                ]
                if all(outcome.fault for outcome in outcomes):
                    outcomes.append(self._try(trial, trial.safe, size, None))
                self.outcomes += outcomes
                self._choices[key, size] = best = _fastest(outcomes)
                self.findings.entries[_entry(key, size)] = list(best)
        self.findings.save()

    def _check_safe(self, trial: Trial[Any], compile_fault: str | None) -> None:
        fault = compile_fault
        if not fault:
            try:
                distance = trial.error_of_safe(partial(self._in_a_step, trial, trial.safe, is_timed=False))
                fault = f"it differs from torch by {distance:.3g} times the tolerance" if distance > 1 else None
            except TritonError as error:
                fault = f"it does not start: {error}"
        if fault:
            raise KernelError(f"the kernel for {trial.key} cannot be used on {self._gpu.name}: {fault}")

    def _try(self, trial: Trial[Config], config: Config, size: int, compile_fault: str | None) -> Outcome:
        fault = compile_fault
        if not fault:
            trial.load(size)
            try:
                self._in_a_step(trial, config, size, is_timed=False)
            except TritonError as error:  # it needs more shared memory than the card has, say
                fault = f"it does not start: {error}"
        if not fault and not trial.has_the_safe_bits(size):
            fault = "it changes bits"
        if fault:
            logger.info("Not using %s for %s at %d tokens: %s", config, trial.key, size, fault)
            return Outcome(trial.key, size, config, fault=fault)
        return Outcome(trial.key, size, config, self._seconds(trial, config, size))

    def _seconds(self, trial: Trial[Config], config: Config, size: int) -> float:
        trial.load_for_timing(size)
        self._in_a_step(trial, config, size)  # whatever it compiles or allocates, a graph could not hold
        replay, times = self._gpu.record(partial(self._in_a_step, trial, config, size)), []
        replay()  # keeps the device busy, so that the host's time to launch is not counted
        for _ in range(_TIMINGS):
            stopwatch = self._gpu.stopwatch()
            replay()
            stopwatch.stop()
            times.append(stopwatch)
        return min(stopwatch.seconds() for stopwatch in times) / trial.num_timed

    def _in_a_step(self, trial: Trial[Config], config: Config, size: int, is_timed: bool = True) -> None:
        with self._gpu.overlapping_launches():
            self._gpu.launch(overlap.nothing, (1,))  # so that the trial's kernel is the one that a model launches
            (trial.launch_for_timing if is_timed else trial.launch)(config, size)


def _entry(key: str, size: int) -> str:
    return f"{key}, {size} tokens"


def _fastest(outcomes: list[Outcome]) -> tuple[Any, ...]:
    timed = [(outcome.seconds, outcome.config) for outcome in outcomes if outcome.seconds is not None]
    if not timed:
        last = outcomes[-1]
        raise KernelError(f"no kernel for {last.kernel} can be used at {last.max_num_tokens} tokens: {last.fault}")
    least = min(seconds for seconds, _ in timed)
    return next(config for seconds, config in timed if seconds <= least * (1 + _LEAST_GAIN))
