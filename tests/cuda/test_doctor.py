"""The doctor and the start's self-test on the GPU's kernels, with planted faults."""

from contextlib import suppress
from typing import NamedTuple

import pytest
import torch

from specserve import ConfigError
from specserve.config.engine import EngineConfig
from specserve.doctor import peaks, step_times
from specserve.doctor.examination import Examination, examine
from specserve.kernel_checks import suites
from specserve.kernel_checks.harness import Harness
from specserve.runner.model_runner import batch_capacity
from specserve.startup import start
from specserve.startup.model_plan import ModelPlan
from specserve_kernels.cuda.backend import CudaBackend
from specserve_kernels.cuda.step_ops import CudaStepOps
from specserve_kernels.cuda.tuner import Tuner
from specserve_kernels.errors import KernelError
from specserve_kernels.findings import Findings
from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.cuda.test_tuner import (  # noqa: F401
    FAST,
    SAFE,
    SLOW,
    PretendCompiler,
    flip_a_bit,
    launched,
    plant,
    short_trials,
    tuned_backend,
)
from tests.support.engines import Rig
from tests.support.families import save_family

SMALL = {"max_num_batched_tokens": 32, "max_model_len": 128, "kv_cache_memory_bytes": 1 << 20}
TILES = "tiles: each compiles and gives the safe tile's bits"
DOWN = "matmul (down): 64 x 136, bfloat16, residual"


@pytest.fixture(autouse=True)
def _few_token_counts(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(Harness, "token_counts", lambda self, most: [min(most, 17)])


def faults_of(report):
    return {check.name: check.fault for check in report.failures}


@pytest.mark.usefixtures("short_trials")
@pytest.mark.slow
def test_the_doctor_passes_and_tries_every_tile_despite_stored_findings(tiny, tmp_path, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(peaks, "GPU_MATRIX_SIZE", 64)
        monkeypatch.setattr(peaks, "GPU_READ_BYTES", 1 << 16)
        monkeypatch.setattr(step_times, "_TIMINGS", 1)
        monkeypatch.setattr(step_times, "GPU_REQUESTS", (2,))
        monkeypatch.setattr(suites.ModelShapes, "all_checks", lambda *_: [suites.rounds_check(1)])
    backend = tuned_backend(tmp_path)
    backend.findings.entries["of an earlier start"] = True
    config = EngineConfig(tiny, max_num_batched_tokens=16, max_model_len=18, hf_overrides={"num_hidden_layers": 1})
    report = examine(config, backend=backend)
    assert faults_of(report) == {}
    assert {tile.kernel.split()[0] for tile in report.tiles} == {"matmul", "attention"}
    assert report.steps[-1].kind == "prefill" and report.peaks.bytes_per_second > 0
    assert "of an earlier start" not in backend.findings.entries and not list(tmp_path.iterdir())


@pytest.fixture
def examine_one_matmul(tiny, monkeypatch, launched):  # noqa: F811
    """The interpreter is slow, so the doctor leaves out all else."""
    all_checks = suites.ModelShapes.all_checks
    monkeypatch.setattr(
        suites.ModelShapes, "all_checks", lambda *given: [one for one in all_checks(*given) if "(down)" in one.name]
    )
    for name in ("_check_step_sizes", "_measure_peaks"):
        monkeypatch.setattr(Examination, name, lambda self: None)
    return lambda compiler=None: examine(EngineConfig(tiny, **SMALL), backend=tuned_backend(compiler=compiler))


def test_the_doctor_catches_a_wrong_kernel(examine_one_matmul, monkeypatch):
    assert faults_of(examine_one_matmul()) == {}
    plant(monkeypatch, [SAFE, SLOW, FAST], lambda out: out.mul_(1.05))
    assert "differs from torch" in faults_of(examine_one_matmul())[DOWN]


def test_the_doctor_catches_a_tile_that_changes_bits(examine_one_matmul, monkeypatch):
    plant(monkeypatch, [FAST], flip_a_bit)
    report = examine_one_matmul()
    assert list(faults_of(report)) == [TILES]
    assert {(tile.tile, tile.fault) for tile in report.tiles} == {(str(SLOW), None), (str(FAST), "it changes bits")}


def test_the_doctor_catches_changed_bits_that_the_tuner_has_missed(examine_one_matmul, monkeypatch):
    monkeypatch.setattr(
        Tuner, "_seconds", lambda self, trial, config, size: 1 if (config == FAST) == (size > 16) else 2
    )
    monkeypatch.setattr("specserve_kernels.cuda.matmul_trial.MatmulTrial.has_the_safe_bits", lambda *_: True)
    plant(monkeypatch, [FAST], flip_a_bit)
    assert list(faults_of(examine_one_matmul()).values()) == ["a token's bits change in a step of 17 tokens"]


def test_the_doctor_catches_a_compile_error(examine_one_matmul):
    some_tiles = PretendCompiler(lambda launch: launch.constants.get("num_stages", 1) > 1)
    assert "does not compile: out of registers" in faults_of(examine_one_matmul(some_tiles))[TILES]
    a_kernel = PretendCompiler(lambda launch: launch.kernel.__name__ == "matmul")
    assert "cannot be used" in faults_of(examine_one_matmul(a_kernel))[DOWN]


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    return str(save_family(tmp_path_factory.mktemp("deepseek"), "deepseek"))


@pytest.fixture
def start_with_self_test(tmp_path, monkeypatch, untimed_start):
    monkeypatch.setattr(start, "check_batch_invariance", lambda *_: None)  # test_tuner.py tests it

    def run(model, folder="findings", backend=None, **settings):
        backend = backend or gpu_backend()
        backend.findings = Findings(tmp_path / folder, {})
        return Rig(model, backend, **SMALL | settings)

    return run


def spoil_after(monkeypatch, owner, op, spoil):
    sound = getattr(owner, op)

    def faulty(self, *arguments, **keywords):
        sound(self, *arguments, **keywords)
        self.gpu.run(lambda: spoil(*arguments, *keywords.values()))

    monkeypatch.setattr(owner, op, faulty)


@pytest.mark.slow
def test_a_wrong_sampler_stops_the_first_start(start_with_self_test, tiny, monkeypatch):
    start_with_self_test(tiny, "tested")
    spoil_after(monkeypatch, CudaStepOps, "sample", lambda logits, batch, *_: batch.choices.data[2].zero_())
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"sampler and logprobs: .* it samples token 0 for test request 2"):
            start_with_self_test(tiny)
    start_with_self_test(tiny, "tested")  # it is not tested again


@pytest.mark.slow
def test_a_wrong_moe_kernel_stops_the_start(start_with_self_test, deepseek, monkeypatch):
    spoil_after(monkeypatch, CudaBackend, "expert_linear", lambda x, weights, routes, out, *_: out.data[:16].mul_(1.05))
    with pytest.raises(ConfigError, match=r"MoE matmul \(gate and up\).* differs from torch"):
        start_with_self_test(deepseek)


@pytest.mark.slow
def test_a_dflash_heads_wrong_attention_stops_the_start(start_with_self_test, tiny, tiny_heads, monkeypatch):
    spoil_after(monkeypatch, CudaBackend, "attention", lambda qkv, metadata, cache, out, *_: out.data.mul_(1.1))
    with pytest.raises(ConfigError, match=r"not causal: attention differs from torch"):
        start_with_self_test(tiny, spec_model=tiny_heads[1])


class Compiled(NamedTuple):
    name: str
    code: tuple
    overlaps: bool  # Triton compiles the same code again for this


def listing_backend(kernels):
    """It runs nothing, and notes all by which Triton would tell one compiled kernel from another."""

    def traits(argument):
        if isinstance(argument, torch.Tensor):
            return argument.dtype, argument.data_ptr() % 16 == 0
        return (argument == 1, argument % 16 == 0) if isinstance(argument, int) else type(argument)

    def note(launch):
        constants = launch.constants.copy()
        overlaps = constants.pop("launch_pdl", False)
        kernels.add(Compiled(launch.kernel.__name__, (*map(traits, launch.arguments), *constants.items()), overlaps))

    backend = gpu_backend()
    backend.gpu._start, backend.gpu.overlaps_launches = note, True
    return backend


def run_whatever_they_find(checks, harness):
    for check in checks:
        with suppress(KernelError):
            check.run(harness)


@pytest.mark.skipif(ON_GPU, reason="it makes up its card")
@pytest.mark.parametrize("model", ["moe", "quantized moe", "dflash"])
def test_the_checks_launch_the_engines_own_kernels(
    model, start_with_self_test, tiny, tiny_heads, deepseek, monkeypatch
):
    """So the self-test compiles next to nothing, and the doctor's shapes are those of the model's layers."""
    path = tiny if model == "dflash" else deepseek
    settings = {"moe": {}, "quantized moe": {"quantization": "rtn"}, "dflash": {"spec_model": tiny_heads[1]}}[model]
    of_engine, with_self_test, of_doctor = set(), set(), set()
    rig = Rig(path, listing_backend(of_engine), **SMALL | settings)
    monkeypatch.setattr(suites, "run_all", run_whatever_they_find)
    start_with_self_test(path, backend=listing_backend(with_self_test), **settings)
    # In a model it always follows a matmul, and in the check it comes first.
    assert [kernel.name for kernel in with_self_test - of_engine] == ["rope_and_cache"] * (model == "dflash")

    if model != "dflash":
        shapes = ModelPlan.for_target(EngineConfig(path, **settings)).shapes
        capacity = batch_capacity(rig.engine.info.limits, shapes.config.vocab_size)
        harness = Harness(listing_backend(of_doctor), capacity)
        run_whatever_they_find(shapes.all_checks(has_fast_fp32=False)[:-1], harness)
        unchecked = {kernel[:2] for kernel in of_engine} - {kernel[:2] for kernel in of_doctor}
        assert not {name for name, _ in unchecked} & {"matmul", "expert_matmul", "attention", "rope_and_cache", "mix"}
