from pathlib import Path

import pytest

from specserve import LLM, ConfigError
from specserve.kernel_checks import suites
from specserve.kernel_checks.harness import Harness
from specserve_kernels.cpu.library import library_path, supported_instruction_sets
from specserve_kernels.reference.backend import ReferenceBackend
from tests.support.engines import Rig, visible


def test_a_whole_model_matches_the_reference_backend_and_is_exact(cpu, tiny):
    prompt, params = list(range(3, 60)), {"max_tokens": 24, "prompt_logprobs": 0, "temperature": 1, "seed": 1}
    plain = Rig(tiny, cpu(1), spec_method="none").one(prompt, logprobs=2, **params)
    expected = Rig(tiny, ReferenceBackend(), spec_method="none").one(prompt, **params)
    gaps = [abs(a.logprob - b.logprob) for a, b in zip(plain.prompt_scores, expected.prompt_scores, strict=True) if a]
    assert sum(gaps) / len(gaps) < 0.03

    drafted = Rig(tiny, cpu(3), spec_model=tiny, spec_tokens=4, max_num_batched_tokens=13, block_size=8)
    assert visible(drafted.one(prompt, logprobs=2, **params)) == visible(plain)
    assert drafted.stats().accepted_tokens > 8


def test_the_library_passes_its_self_test(cpu):
    harness = Harness(cpu(2), suites.SMALL_CAPACITY)
    # With room to spare, since a false alarm would cost a user the instruction set.
    assert suites.run_all(suites.cpu_library_checks(), harness) < 0.5


def test_the_fastest_set_that_the_processor_has_is_chosen():
    info = Path("/proc/cpuinfo")
    if not info.exists():
        pytest.skip("needs /proc/cpuinfo")
    flags = set(info.read_text().split())
    ladder = {"avx2": "avx2", "avx512vl": "avx512", "avx512_vnni": "avx512_vnni", "avx512_bf16": "avx512_bf16"}
    ladder["asimddp"] = "neon_dotprod"
    expected = ["portable", *(isa for flag, isa in ladder.items() if flag in flags)][::-1]
    assert supported_instruction_sets() == expected
    assert library_path().name == f"libspecserve_{expected[0]}.so"


def test_a_set_that_the_processor_lacks_is_refused(tiny):
    with pytest.raises(ConfigError, match=r"cannot run the instruction set 'sve'.*portable"):
        LLM(tiny, cpu_isa="sve")
