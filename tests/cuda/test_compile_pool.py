"""Compiles real kernels in worker processes, for a GPU that need not be there."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = """
import json, sys
from pathlib import Path
from tests.cuda.compiler import CARDS, META, CudaBackend, CudaDevice, GPUTarget, compile_for
import triton
from specserve_kernels.cuda.compile_pool import Compiler
from specserve_kernels.findings import Findings

compile_for(GPUTarget("cuda", 90, 32))
gpu, counts, hits = CudaDevice("H100", 90, *CARDS[90][1:], META), [], []
backend = CudaBackend(gpu)
index = backend.index(4)
buffers = [backend.activations(index, width) for width in (8, 16, 32, 64)]
launches = gpu.list_launches(lambda: [backend.select(x, index, x) for x in buffers])
if sys.argv[2] == "broken":
    launches[1].constants["BLOCK"] = 24
progress = lambda items, _, count: counts.append(count) or items
errors = Compiler(2, Findings(Path(sys.argv[1]), {}), progress).compile_all(launches)
triton.knobs.compilation.listener = lambda cache_hit, **_: hits.append(cache_hit)
for launch in (launch for launch, error in zip(launches, errors) if not error):
    launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.constants)
print(json.dumps([errors, counts, hits]))
"""


@pytest.mark.slow
def test_workers_fill_the_cache_and_report_errors_and_a_second_start_needs_none(tmp_path):
    def start(kind):
        environment = os.environ | {"TRITON_CACHE_DIR": str(tmp_path / "triton")}
        command = [sys.executable, "-c", SCRIPT, str(tmp_path), kind]
        return json.loads(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2]))

    errors, counts, hits = start("broken")
    assert [error is None for error in errors] == [True, False, True, True]
    assert "power of 2" in errors[1]
    assert (counts, hits) == ([4], [True] * 3)
    # The one new kernel is not worth a worker, and the process that compiled it never looks it up.
    assert start("mended") == [[None] * 4, [], [True] * 3]
