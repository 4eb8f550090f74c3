"""Tests a CPU library before its first use, and passes over one that is wrong.

The test depends on no model. So the gate, the API process and every rank arrive at the same instruction set.
"""

import hashlib
import logging
import platform
from functools import cache
from pathlib import Path

import torch

from specserve.errors import ConfigError
from specserve.kernel_checks import suites
from specserve.kernel_checks.harness import Harness
from specserve.process import host
from specserve.process.cache import cache_folder
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.library import library_path, supported_instruction_sets
from specserve_kernels.errors import KernelError
from specserve_kernels.findings import Findings, source_digest

logger = logging.getLogger(__name__)

_THREADS = 2  # so that a job is shared, whatever the engine will use


def describe_cpu(library: Path) -> dict[str, str]:
    return {
        "cpu": host.processor_name(),
        "architecture": platform.machine(),
        "instruction_set": library.stem.removeprefix("libspecserve_"),
        "library": hashlib.sha256(library.read_bytes()).hexdigest()[:16],
        "torch": torch.__version__,
        "kernels": source_digest(),
    }


def sound_instruction_set(named: str | None) -> str:
    """The one that is named, or else the fastest that passes."""
    faults: list[str] = []
    for isa in [named] if named else supported_instruction_sets():
        if (fault := _fault_of(isa)) is None:
            if faults:
                _warn_once(f"Using the slower {isa} kernels, because {faults[0]}")
            return isa
        faults.append(fault)
    advice = "Leave cpu_isa out to use another instruction set" if named else "No other instruction set passes either"
    raise ConfigError(f"{faults[0]}. {advice}")


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


@cache
def _fault_of(isa: str) -> str | None:
    """A failure is stored too. A fault that comes and goes would otherwise pass at some start."""
    library, checks = library_path(isa), suites.cpu_library_checks()
    findings = Findings(cache_folder() / "kernels", describe_cpu(library))
    entry = suites.entry_for(checks, suites.SMALL_CAPACITY)
    if entry not in findings.entries:
        try:
            suites.run_all(checks, Harness(CpuBackend(_THREADS, library), suites.SMALL_CAPACITY))
            findings.entries[entry] = True
        except KernelError as error:
            findings.entries[entry] = str(error)
        findings.save()
    if findings.entries[entry] is True:
        return None
    again = f", and deleting {findings.path} repeats the test" if findings.path else ""
    return (
        f"the {isa} kernels failed their self-test on this processor ({findings.entries[entry]}); "
        f"`specserve doctor --device cpu --cpu-isa {isa}` tells more{again}"
    )
