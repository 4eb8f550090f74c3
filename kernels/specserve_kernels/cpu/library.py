"""Finds the kernel library for this processor, and runs ops on its threads."""

import ctypes
import itertools
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int32, c_int64, c_void_p
from importlib import resources
from pathlib import Path
from typing import Any, NamedTuple

from specserve_kernels.cpu import abi

INSTRUCTION_SETS = ("avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon_dotprod", "portable")  # fastest first


def _installed(isa: str) -> Path:
    return Path(str(resources.files("specserve_kernels.cpu") / f"libspecserve_{isa}.so"))


def supported_instruction_sets() -> list[str]:
    """The instruction sets that this processor runs, fastest first."""
    supports = ctypes.CDLL(str(_installed("portable"))).specserve_supports
    supports.argtypes = [c_char_p]
    return [isa for isa in INSTRUCTION_SETS if supports(isa.encode())]


def instruction_set(isa: str | None = None) -> str:
    """The one asked for, else the fastest."""
    supported = supported_instruction_sets()
    if isa is not None and isa not in supported:
        raise ValueError(f"this processor cannot run the instruction set {isa!r}; it runs {', '.join(supported)}")
    return isa or supported[0]


def has_fast_bf16(isa: str | None) -> bool:
    """A CPU without instructions for BF16 multiplies it many times slower than FP32."""
    return isa == "avx512_bf16"


def library_path(isa: str | None = None) -> Path:
    return _installed(instruction_set(isa))


class Op(NamedTuple):
    name: str
    arguments: ctypes.Structure
    operands: tuple[object, ...] = ()  # the owners of the memory that `arguments` points to
    check: Callable[[], None] | None = None  # raises if the op has failed, which native code cannot do


class Library:
    """One loaded library with a pool of threads. One caller at a time."""

    def __init__(self, path: Path, threads: int) -> None:
        self.path, self.threads = path, threads
        self.isa = path.stem.removeprefix("libspecserve_")
        self.native = ctypes.CDLL(str(path))
        self.native.specserve_panel_bytes.restype = c_int64
        self.native.specserve_start.restype = c_void_p
        self.native.specserve_run.argtypes = [c_void_p, c_void_p, c_int32]
        self.panel_width: int = self.native.specserve_panel_width()
        self.runtime = c_void_p(self.native.specserve_start(threads))
        if not self.runtime:
            raise OSError(f"could not start {threads} kernel threads")
        # Not at exit: a daemon thread may still be inside an op then.
        weakref.finalize(self, self.native.specserve_stop, self.runtime).atexit = False

    def run(self, op: Op) -> None:
        Program(self, [op])()


class Program:
    """Ops that run one after the other in a single native call, without the GIL."""

    def __init__(self, library: Library, ops: Sequence[Op]) -> None:
        self._library = library
        self._ops = ops
        self._checks = {op.check for op in ops if op.check}
        functions = [ctypes.cast(getattr(library.native, f"specserve_{op.name}"), c_void_p) for op in ops]
        calls = [
            abi.Call(function, ctypes.addressof(op.arguments)) for function, op in zip(functions, ops, strict=True)
        ]
        self._calls = (abi.Call * len(ops))(*calls)

    def __call__(self) -> None:
        self._library.native.specserve_run(self._library.runtime, self._calls, len(self._ops))
        for check in self._checks:
            check()


class Recorder:
    """Runs each op at once, or within `capture` records it."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._recording: list[Op | Callable[[], object]] | None = None

    def submit(self, op: Op | Callable[[], object]) -> None:
        if self._recording is not None:
            self._recording.append(op)
        elif isinstance(op, Op):
            self._library.run(op)
        else:
            op()

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        recorded: list[Op | Callable[[], object]] = []
        self._recording = recorded
        try:
            step()
        finally:
            self._recording = None
        stages: list[Callable[[], None]] = []
        for is_native, run in itertools.groupby(recorded, lambda op: isinstance(op, Op)):
            ops: list[Any] = list(run)
            stages += [Program(self._library, ops)] if is_native else ops

        def replay() -> None:
            for stage in stages:
                stage()

        return replay
