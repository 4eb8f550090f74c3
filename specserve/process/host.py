"""The processor, and the cores and the memory that this process may use, a container's limits included."""

import math
import os
import platform
from pathlib import Path

import psutil

_ROOT = Path("/")


def _cgroups(controller: str, root: Path) -> list[Path]:
    """This process's control groups and their ancestors, in cgroup v1 and v2. Any of them may set the limit."""
    folders: list[Path] = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(path.lstrip("/"))
            folders += [mount / level for level in (own, *own.parents)]
    return folders


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


def processor_name(root: Path = _ROOT) -> str:
    """With its revision and microcode, where Linux tells them."""
    first = _read(root / "proc/cpuinfo").split("\n\n")[0]
    fields = {name.strip(): value.strip() for name, _, value in (line.partition(":") for line in first.splitlines())}
    details = ("cpu family", "model", "stepping", "microcode", "CPU implementer", "CPU part", "CPU revision")
    name = fields.get("model name") or platform.machine()
    return ", ".join([name, *(f"{detail} {fields[detail]}" for detail in details if detail in fields)])


def available_memory(root: Path = _ROOT) -> int:
    available: int = psutil.virtual_memory().available
    for group in _cgroups("memory", root):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # The group's file cache counts towards its usage, but the kernel gives it up on demand.
            usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            held = sum(int(usage.get(kind, 0)) for kind in ("anon", "total_rss"))
            available = min(available, int(limit) - held)
    return available


def usable_cores(root: Path = _ROOT) -> int:
    """Physical cores: a second thread on a core adds no arithmetic, and no memory bandwidth."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    for group in _cgroups("cpu", root):
        quota, period = _read(group / "cpu.max").split() or (
            _read(group / f"cpu.cfs_{n}_us") for n in ("quota", "period")
        )
        if quota.isdigit():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores
