import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

from tests import ON_GPU

KERNELS = {
    *("matmul", "attention", "rope_and_cache", "rope_and_cache_fp8", "prepare_inputs"),
    *("embed", "select", "place", "copy_slots", "activate"),
    *("choose", "adjust", "summarize", "summarize_for_scores", "score"),
    *("start_trees", "propose_lookup", "start_drafter_pass", "add_guesses", "choose_for_drafter", "choose_for_target"),
    *("place_spans", "lay_out", "list_attention_jobs", "next_outputs", "accept"),
    *("route", "list_pairs", "expert_matmul", "mix", "scatter_pairs", "weigh_keys"),
    *("list_delta_jobs", "prepare_chunks", "scan_chunks", "finish_tokens", "move_accepted"),
    *("assign_lora", "lora_down", "lora_up"),
}
ON_TENSOR_CORES = {
    "matmul",
    "expert_matmul",
    "attention",
    "weigh_keys",
    "prepare_chunks",
    "scan_chunks",
    "lora_down",
    "lora_up",
}


@pytest.mark.skipif(ON_GPU, reason="it needs no gpu")
@pytest.mark.parametrize("architecture", [80, 86, 89, 90, 100, 120])
@pytest.mark.slow
def test_every_kernel_compiles_and_fits_the_card(architecture):
    command = [sys.executable, "-m", "tests.cuda.compiler", str(architecture)]
    run = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.returncode == 0, run.stderr
    reports = [*map(json.loads, run.stdout.splitlines())]
    assert {report["kernel"] for report in reports} == KERNELS
    for report in reports:
        assert report["spare_shared_memory"] >= 0, report
        assert report["spilled_bytes"] <= 256, report
        assert bool(report["tensor_cores"]) == (report["kernel"] in ON_TENSOR_CORES), report

    # Operands of widths 2 and 4 are summed in different orders, so all tiles for the same data must agree.
    widths = defaultdict(set)
    for report in filter(lambda report: report["tensor_cores"], reports):
        data = report["kernel"], *map(report["settings"].get, ("FORMAT", "MANTISSA", "DIM"))
        widths[data].add(report["operand_width"] or 2)
    assert all(len(found) == 1 for found in widths.values()), widths
