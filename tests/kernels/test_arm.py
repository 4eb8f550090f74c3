"""The kernels, built for Arm and run on emulated processors."""

import shutil
import subprocess
from pathlib import Path

import pytest

from specserve_kernels import noise
from specserve_kernels.cpu.library import INSTRUCTION_SETS
from tests.kernels.builds import ROOT, build_kernels

COMPILER = "aarch64-linux-gnu-g++"
WITH_DOTPROD, WITHOUT_DOTPROD = "neoverse-n1", "cortex-a72"  # the cores of Graviton 2 and of Graviton 1

pytestmark = [
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which("qemu-aarch64")), reason=f"needs {COMPILER} and qemu-aarch64"
    ),
    pytest.mark.slow,
]


@pytest.fixture(scope="module")
def builds():
    """The folder that holds each library, and `standalone_check.cpp` linked to it as check_ISA."""
    cross = ["CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64", f"CMAKE_CXX_COMPILER={COMPILER}"]
    # Without unrolling, which takes four fifths of the time.
    folder = build_kernels("arm", *cross, "CMAKE_CXX_FLAGS_RELEASE=-Og", "CMAKE_UNITY_BUILD=ON")
    source, compiled = Path(__file__).with_name("standalone_check.cpp"), folder / "check.o"
    subprocess.run([COMPILER, "-O1", "-I", ROOT / "kernels/csrc", "-c", source, "-o", compiled], check=True)
    for isa in ("neon_dotprod", "portable"):
        library = folder / f"libspecserve_{isa}.so"
        subprocess.run([COMPILER, compiled, library, "-o", folder / f"check_{isa}"], check=True)
    return folder


def emulate(processor, program, *arguments):
    command = ["qemu-aarch64", "-cpu", processor, "-L", "/usr/aarch64-linux-gnu", program, *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.split()


@pytest.mark.parametrize(("processor", "isa"), [(WITH_DOTPROD, "neon_dotprod"), (WITHOUT_DOTPROD, "portable")])
def test_results_match_scalar_arithmetic_and_do_not_depend_on_the_batch(builds, processor, isa):
    sampled = emulate(processor, builds / f"check_{isa}")
    assert sampled == [str(noise.gumbel(7, position, 999).argmax()) for position in range(8)]


@pytest.mark.parametrize(
    ("processor", "expected"), [(WITH_DOTPROD, ["neon_dotprod", "portable"]), (WITHOUT_DOTPROD, ["portable"])]
)
def test_dot_products_are_chosen_where_the_processor_has_them(builds, processor, expected):
    assert emulate(processor, builds / "check_portable", *INSTRUCTION_SETS) == expected


def test_neon_dotprod_is_built_with_sdot(builds):
    command = ["aarch64-linux-gnu-objdump", "--disassemble", builds / "libspecserve_neon_dotprod.so"]
    assert b"\tsdot\t" in subprocess.run(command, capture_output=True, check=True).stdout
