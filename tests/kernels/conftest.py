import platform
from functools import cache, partial
from pathlib import Path

import pytest

from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.library import INSTRUCTION_SETS, library_path, supported_instruction_sets
from tests.kernels.builds import build_kernels

_NATIVE = supported_instruction_sets()
# Elsewhere, Arm's set cannot be loaded into Python. test_arm.py runs it under QEMU.
_TESTED = [isa for isa in INSTRUCTION_SETS if isa in _NATIVE or isa != "neon_dotprod"]


@cache
def _emulated_builds():
    header = Path(__file__).with_name("emulated_avx512.h")
    return build_kernels("emulated", f"SPECSERVE_EMULATION_HEADER={header}", "CMAKE_UNITY_BUILD=ON")


@pytest.fixture(params=_TESTED, ids=lambda isa: isa if isa in _NATIVE else f"{isa}-emulated", scope="session")
def isa(request):
    return request.param


@pytest.fixture(scope="session")
def cpu(isa):
    """Makes a backend with a given number of threads: native where the processor allows, else emulated."""
    if isa in _NATIVE:
        return partial(CpuBackend, library=library_path(isa))
    if platform.machine() != "x86_64" or not isa.startswith("avx512"):
        pytest.skip(f"this processor cannot run {isa}")
    return partial(CpuBackend, library=_emulated_builds() / f"libspecserve_{isa}.so")
