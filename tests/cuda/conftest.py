from contextlib import nullcontext

import pytest

from specserve.startup import drafter_swap, memory
from specserve.startup import start as startup
from tests import ON_GPU


@pytest.fixture
def untimed_start(monkeypatch):
    """Start-up runs some steps only to measure them, and drops their results. test_start_up.py interprets those."""

    def without_kernels(function):
        def run(runner):
            backend = getattr(runner, "target", runner).backend
            with backend.gpu.skipping_kernels() if backend.is_async and not ON_GPU else nullcontext():
                return function(runner)

        return run

    monkeypatch.setattr(startup, "warm_up", without_kernels(startup.warm_up))
    monkeypatch.setattr(drafter_swap, "warm_up", without_kernels(drafter_swap.warm_up))
    monkeypatch.setattr(memory, "_run_widest_step", without_kernels(memory._run_widest_step))
