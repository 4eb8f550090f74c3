"""A GPU made of Triton's interpreter, mended where that departs from the hardware."""

import gc
import weakref
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.ops import Memory, Stopwatch

# numpy lacks these types, so the interpreter holds their bits, and would compute with them as integers.
_AS_BITS = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}
_DEPTH_OF_AN_INSTRUCTION = 16


def _values(handle):
    if handle.dtype.scalar not in _AS_BITS:
        return handle.data
    return torch.from_numpy(np.array(handle.data)).view(_AS_BITS[handle.dtype.scalar][0]).float().numpy()


def _handle(values, dtype):
    if dtype not in _AS_BITS:
        return TensorHandle(values.astype(interpreter._get_np_dtype(dtype)), dtype)
    number, bits = _AS_BITS[dtype]
    return TensorHandle(torch.from_numpy(np.array(values, np.float32)).to(number).view(bits).numpy(), dtype)


def _dot(self, a, b, total, *precision):
    """As tensor cores sum: in order, and rounding after each instruction. So, like them, it is batch-invariant."""
    a, b, total = _values(a).astype(np.float64), _values(b).astype(np.float64), total.data
    for first in range(0, a.shape[-1], _DEPTH_OF_AN_INSTRUCTION):
        depth = slice(first, first + _DEPTH_OF_AN_INSTRUCTION)
        total = (total + a[..., depth] @ b[..., depth, :]).astype(np.float32)
    return TensorHandle(total, tl.float32)


def _inline_asm(self, text, constraints, operands, *others):
    assert text == "mov.b32 $0, $1;"
    return SimpleNamespace(get_result=operands.__getitem__)


def _mend():
    binary_op, patch_language, patched = InterpreterBuilder.binary_op, interpreter._patch_lang, set()

    def arithmetic(self, left, right, op):
        if left.dtype.scalar not in _AS_BITS:
            result = binary_op(self, left, right, op)
            # It would give a comparison the type of its operands, and convert to that when it broadcasts.
            return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result
        return _handle(op(_values(left), _values(right)), left.dtype.scalar)

    def patch_once(function):
        """It would patch the language again at every call, which takes most of its time."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch_language(function)
            tl.tensor.__index__ = lambda self: int(self.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)  # as compiled
    InterpreterBuilder.create_inline_asm = _inline_asm
    InterpreterBuilder.binary_op, InterpreterBuilder.create_dot = arithmetic, _dot
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = lambda self, source, dtype, *rounding: _handle(
        _values(source), dtype.scalar
    )


def _remember_types():
    """The interpreter describes the type and the shape of every intermediate value anew, in a third of its time."""
    make_type, make_tensor, types = tl.block_type.__init__, tl.tensor.__init__, {}

    def block_type(self, element_ty, shape):
        key = (str(element_ty), *map(int, map(tl.core._unwrap_if_constexpr, shape)))
        if key not in types:
            make_type(self, element_ty, shape)
            make_tensor(example := tl.tensor.__new__(tl.tensor), None, self)
            self.of_tensors = vars(example)
            types[key] = vars(self)
        self.__dict__ = types[key].copy()

    def tensor(self, handle, type):
        if type.is_block():
            self.__dict__ = type.of_tensors | {"handle": handle}
        else:
            make_tensor(self, handle, type)

    numpy_type, by_name = interpreter._get_np_dtype, cache(lambda name: numpy_type(tl.dtype(name)))
    interpreter._get_np_dtype = lambda dtype: by_name(dtype.name) if type(dtype) is tl.dtype else numpy_type(dtype)
    tl.block_type.__init__, tl.tensor.__init__ = block_type, tensor


_mend()
_remember_types()


@dataclass
class InterpretedDevice(CudaDevice):
    """As on a real one, a graph keeps the arguments that it was recorded with."""

    _recording: list | None = None
    memory: Memory = Memory(8 << 30, 8 << 30)  # noqa: RUF009
    _held: list = field(default_factory=list)
    _is_skipping: bool = False

    @classmethod
    def of(cls, architecture=90, **settings):
        return cls("interpreter", architecture, 2, 227 << 10, torch.device("cpu"), **settings)

    overlaps_launches = False  # it takes inline assembly

    def _start(self, launch):
        interpret = partial(super()._start, launch)

        @np.errstate(all="ignore")
        def run():
            if not self._is_skipping:
                interpret()

        self._run(run)

    @contextmanager
    def skipping_kernels(self):
        self._is_skipping = True
        try:
            yield
        finally:
            self._is_skipping = False

    def _run(self, act):
        act() if self._recording is None else self._recording.append(act)

    def compile(self, step):
        self._launches_of(step)

    def record(self, step):
        held = len(self._held)
        launches = self._launches_of(step)
        assert len(self._held) == held, "a graph may not allocate"

        def replay():
            for launch in launches:
                launch()

        return replay

    def _launches_of(self, step):
        self._recording = launches = []
        step()
        self._recording = None
        return launches

    def zeros(self, *shape, dtype=torch.int32):
        tensor = super().zeros(*shape, dtype=dtype)
        self._held.append((weakref.ref(tensor), tensor.nbytes))
        return tensor

    def _pinned(self, tensor):
        return tensor.clone()

    def _event(self):
        return lambda: None

    def stopwatch(self):
        return Stopwatch()

    def wait_and_measure_memory(self):
        gc.collect()
        held = sum(size for tensor, size in self._held if tensor() is not None)
        return Memory(self.memory.free - held, self.memory.total)
