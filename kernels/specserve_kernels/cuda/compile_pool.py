"""Compiles kernels on all cores. It takes processes, because much of Triton's compiler holds the GIL."""

import hashlib
import json
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import astuple
from queue import SimpleQueue
from typing import Any

import triton

from specserve_kernels.cuda.compile_worker import error_of
from specserve_kernels.cuda.device import Launch
from specserve_kernels.findings import Findings

# Shows how far a long piece of work is, as in `tqdm(items, description, total)`.
Progress = Callable[[Iterable[Any], str, int], Iterable[Any]]


_MOST_WITHOUT_WORKERS = 2  # a worker takes as long to start as a kernel to compile


def specialization(launch: Launch) -> str | None:
    """All that the compiler needs to know of a launch, or None if this process has its kernel already."""
    found = []

    def intercept(*, compile: dict[str, Any], **_: object) -> bool:
        found.append(compile["specialization_data"])
        return True  # so Triton does not compile

    with triton.knobs.runtime.scope():
        triton.knobs.runtime.jit_cache_hook = intercept
        launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)
    return found[0] if found else None


def _compile_here(launch: Launch) -> str | None:
    return error_of(lambda: launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants))


class _Worker:
    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None

    def compile(self, order: str) -> str | None:
        if self._process is None:
            command = [sys.executable, "-P", "-m", "specserve_kernels.cuda.compile_worker"]
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
            )
        assert self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(order, file=self._process.stdin, flush=True)
        if answer := self._process.stdout.readline():
            error: str | None = json.loads(answer)
            return error
        self.close()
        return "the compiler crashed"

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
        self._process = None


class Compiler:
    def __init__(self, processes: int, findings: Findings, progress: Progress) -> None:
        self._processes, self._findings, self._progress = processes, findings, progress

    def compile_all(self, launches: Sequence[Launch]) -> list[str | None]:
        """Returns each launch's error. What an earlier start has compiled is left to Triton's cache."""
        wanted = [specialization(launch) for launch in launches]
        missing = {
            each: launch
            for each, launch in zip(wanted, launches, strict=True)
            if each and _entry(each) not in self._findings.entries
        }
        is_worth_workers = len(missing) > _MOST_WITHOUT_WORKERS
        results = self._in_workers(list(missing)) if is_worth_workers else map(_compile_here, missing.values())
        errors = dict(zip(missing, results, strict=True))
        if compiled := [each for each, error in errors.items() if not error]:
            self._findings.entries |= dict.fromkeys(map(_entry, compiled), True)
            self._findings.save()
        return [errors.get(each) if each else None for each in wanted]

    def _in_workers(self, specializations: list[str]) -> list[str | None]:
        """A kernel that crashes the compiler takes only a worker with it."""
        target = astuple(triton.runtime.driver.active.get_current_target())
        workers, idle = [_Worker() for _ in range(self._processes)], SimpleQueue[_Worker]()
        for worker in workers:
            idle.put(worker)

        def compile_one(each: str) -> str | None:
            worker = idle.get()
            try:
                return worker.compile(json.dumps([target, each]))
            finally:
                idle.put(worker)

        threads = ThreadPoolExecutor(self._processes)
        try:
            results = threads.map(compile_one, specializations)
            return list(self._progress(results, "Compiling kernels", len(specializations)))
        finally:
            threads.shutdown(cancel_futures=True)
            for worker in workers:
                worker.close()


def _entry(specialization: str) -> str:
    return f"compiled {hashlib.sha256(specialization.encode()).hexdigest()[:16]}"
