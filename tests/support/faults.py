"""Plants faults in the CPU's kernels."""

from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.step_ops import CpuStepOps


def plant(monkeypatch, op, spoil, isa=None):
    """After each run of the op, recorded or not, `spoil` gets its arguments. `isa` limits it to one set."""
    owner = CpuBackend if hasattr(CpuBackend, op) else CpuStepOps
    sound = getattr(owner, op)

    def faulty(self, *arguments, **keywords):
        sound(self, *arguments, **keywords)
        if isa is None or self.library.isa == isa:
            self._submit(lambda: spoil(*arguments))

    monkeypatch.setattr(owner, op, faulty)


def slightly_large(x, weight, out, *others):
    out.live.mul_(1.05)
