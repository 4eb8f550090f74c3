"""The self-test and the tuner, with faults planted in the kernels."""

import json

import pytest
import torch

from specserve import ConfigError
from specserve.startup.tuning import make_tuner
from specserve_kernels.cuda import attention, attention_trial, matmul_trial
from specserve_kernels.cuda.backend import CudaBackend
from specserve_kernels.cuda.matmul import Matmul
from specserve_kernels.cuda.tiles import Tile
from specserve_kernels.cuda.tuner import Tuner
from specserve_kernels.errors import KernelError
from specserve_kernels.findings import Findings
from specserve_kernels.ops import CacheSpec
from specserve_kernels.reference.backend import ReferenceBackend
from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.cuda.test_attention import shorten_segments
from tests.cuda.test_matmul import EACH_FORMAT, random_matrix
from tests.kernels.attending import attend, make_inputs
from tests.kernels.buffers import linear, nan_rows, rows_of
from tests.support.engines import Rig

SAFE, SLOW, FAST = Tile(16, 64, 64, 4, 1), Tile(16, 32, 32, 4, 2), Tile(32, 128, 128, 4, 2)


class PretendCompiler:
    def __init__(self, fails=lambda launch: False):
        self.fails = fails

    def compile_all(self, launches):
        return ["out of registers" if self.fails(launch) else None for launch in launches]


def tuned_backend(folder=None, compiler=None):
    gpu = gpu_backend().gpu
    findings = Findings(folder, {"gpu": gpu.name})
    return CudaBackend(gpu, tuner=Tuner(gpu, findings, compiler or PretendCompiler(), lambda items, *_: items))


@pytest.fixture
def launched(monkeypatch):
    """Offers two tiles, of which FAST is timed as the faster, and lists the tiles of all launches."""
    tiles, launch = [], Matmul.launch
    monkeypatch.setattr(matmul_trial, "candidate_tiles", lambda *_: [SLOW, FAST])
    monkeypatch.setattr(Tuner, "_seconds", lambda self, trial, config, size: 1 if config == FAST else 2)
    monkeypatch.setattr(
        Matmul, "launch", lambda self, gpu, tile, *rest: (tiles.append(tile), launch(self, gpu, tile, *rest))
    )
    return tiles


def plant(monkeypatch, tiles, spoil):
    launch = Matmul.launch

    def faulty(self, gpu, tile, *others):
        launch(self, gpu, tile, *others)
        if tile in tiles:
            gpu.run(lambda: spoil(others[-1]))

    monkeypatch.setattr(Matmul, "launch", faulty)


def flip_a_bit(out):
    out.view(torch.int32)[5, 7] ^= 1


def capture_and_check(backend):
    torch.manual_seed(0)
    x, matrix = torch.randn(20, 128), random_matrix(100, 128, None)
    rows, weight = rows_of(backend, x), backend.pack([matrix], torch.float16)
    out = nan_rows(backend, rows.index, 100)
    backend.capture(lambda: backend.linear(rows, weight, out), rows.index)()
    torch.testing.assert_close(out.live.cpu(), x @ matrix.T, atol=0.01, rtol=0)


def faults(backend):
    return {(outcome.config, outcome.fault) for outcome in backend.tuner.outcomes if outcome.fault}


def test_the_fastest_tile_is_used_and_a_second_start_tries_none(launched, tmp_path):
    capture_and_check(backend := tuned_backend(tmp_path))
    assert (launched[-1], faults(backend)) == (FAST, set())
    launched.clear()
    capture_and_check(backend := tuned_backend(tmp_path))
    assert (set(launched), backend.tuner.outcomes) == ({FAST}, [])


@pytest.mark.parametrize("spoil", [flip_a_bit, lambda out: out[13:].zero_()], ids=["one bit", "dead rows"])
def test_a_tile_that_changes_bits_is_never_used(launched, monkeypatch, spoil):
    plant(monkeypatch, [FAST], spoil)
    capture_and_check(backend := tuned_backend())
    assert (launched[-1], faults(backend)) == (SLOW, {(FAST, "it changes bits")})


def test_the_safe_tile_serves_if_no_other_compiles(launched):
    backend = tuned_backend(compiler=PretendCompiler(lambda launch: launch.constants.get("num_stages", 1) > 1))
    capture_and_check(backend)
    assert launched[-1] == SAFE
    assert faults(backend) == {(tile, "it does not compile: out of registers") for tile in (SLOW, FAST)}


def test_a_wrong_kernel_stops_the_start_and_is_not_cached(launched, monkeypatch, tmp_path):
    plant(monkeypatch, [SAFE, SLOW, FAST], lambda out: out.mul_(1.01))
    for _ in range(2):
        with pytest.raises(KernelError, match=r"matmul 100 x 128, plain in float16.* differs from torch"):
            capture_and_check(tuned_backend(tmp_path))


@pytest.mark.parametrize("kernel", ["matmul", "prepare_inputs"])
def test_a_kernel_that_does_not_compile_at_all_stops_the_start(launched, kernel):
    backend = tuned_backend(compiler=PretendCompiler(lambda launch: launch.kernel.__name__ == kernel))
    with pytest.raises(KernelError, match=rf"{kernel}.* does not compile.* out of registers"):
        capture_and_check(backend)


@pytest.mark.parametrize("content", ["", "[]", '{"version": 2, "entries": 7}', "another tile"])
def test_a_damaged_cache_is_tuned_anew(launched, tmp_path, content):
    capture_and_check(tuned_backend(tmp_path))
    (file,) = tmp_path.iterdir()
    stored = json.loads(file.read_text())
    stored["entries"] = dict.fromkeys(stored["entries"], (16, 48, 7, 4, 1, False, False))
    file.write_text(json.dumps(stored) if content == "another tile" else content)
    capture_and_check(backend := tuned_backend(tmp_path))
    assert backend.tuner.outcomes


def test_the_findings_are_kept_in_the_cache_folder_that_the_user_names(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path))
    assert make_tuner(gpu_backend().gpu).findings.path.parent == tmp_path / "kernels"


def test_a_cache_that_cannot_be_written_costs_only_a_warning(launched, tmp_path, caplog):
    (tmp_path / "file").touch()
    capture_and_check(tuned_backend(tmp_path / "file" / "kernels"))
    assert caplog.text.count("cannot be written") == 1


@EACH_FORMAT
@pytest.mark.parametrize("gated", [False, True])
def test_every_format_passes_the_self_test(scheme, gated):
    torch.manual_seed(0)
    parts, bias, x = [random_matrix(37, 200, scheme) for _ in range(2)], torch.randn(74), torch.randn(3, 200)
    actual, expected = (
        linear(backend, x, backend.pack(parts, torch.float16, bias, gated, round_activations=False))
        for backend in (tuned_backend(), ReferenceBackend())
    )
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


@pytest.fixture
def short_trials(monkeypatch):
    if not ON_GPU:
        shorten_segments(monkeypatch)
        monkeypatch.setattr(attention_trial, "LENGTH", 135)
        monkeypatch.setattr(attention_trial, "USUAL_CONTEXT", 40)
        monkeypatch.setattr(attention_trial, "_MOST_REQUESTS", 3)
        monkeypatch.setattr(Tuner, "_seconds", lambda self, trial, config, size: 1 / config.stages)


def check_attention(backend, spec):
    sequences, rope = make_inputs(2 * spec.heads, spec, lengths=[40])
    sequences = [rows.half().float() for rows in sequences]
    actual = attend(backend, spec, sequences, rope, dtype=torch.float16)
    torch.testing.assert_close(actual, attend(ReferenceBackend(), spec, sequences, rope), atol=5e-3, rtol=0)


@pytest.mark.parametrize(
    "spec", [CacheSpec(2, 16, torch.float8_e4m3fn, window=70), CacheSpec(1, 32, torch.float16, rope_dim=16)]
)
@pytest.mark.slow
def test_attention_passes_the_self_test(spec, short_trials):
    check_attention(backend := tuned_backend(), spec)
    assert len({outcome.kernel for outcome in backend.tuner.outcomes}) == 2
    assert not faults(backend)


@pytest.mark.slow
def test_faults_in_attention_are_caught(short_trials, monkeypatch):
    launch, spec = attention.attend, CacheSpec(1, 16, torch.float16)

    def plant_in(is_faulty, factor):
        def faulty(gpu, tile, *others):
            launch(gpu, tile, *others)
            if is_faulty(tile):
                gpu.run(lambda: others[-1].mul_(factor))

        monkeypatch.setattr(attention, "attend", faulty)

    plant_in(lambda tile: tile.stages == 5, 1.001)
    check_attention(backend := tuned_backend(), spec)
    assert {(tile.stages, fault) for tile, fault in faults(backend)} == {(5, "it changes bits")}
    plant_in(lambda tile: True, 1.02)
    with pytest.raises(KernelError, match=r"attention for decoding.* differs from torch"):
        check_attention(tuned_backend(), spec)


@pytest.mark.usefixtures("untimed_start")
@pytest.mark.slow
def test_a_pass_whose_bits_depend_on_its_size_stops_the_start(tiny, tmp_path, monkeypatch):
    def start(folder):
        backend = gpu_backend()
        backend.findings = Findings(folder, {})
        Rig(
            tiny,
            backend,
            max_num_batched_tokens=32,
            max_model_len=40,
            kv_cache_memory_bytes=1 << 20,
            spec_method="none",
        )

    start(tmp_path / "tested")
    launch = Matmul.launch

    def faulty(self, gpu, tile, index, max_num_tokens, *others):
        launch(self, gpu, tile, index, max_num_tokens, *others)
        if max_num_tokens == 32:
            gpu.run(lambda: others[-1].mul_(1.01))

    monkeypatch.setattr(Matmul, "launch", faulty)
    with pytest.raises(ConfigError, match=r"a step of \d+ tokens differ .* Try enforce_eager"):
        start(tmp_path / "untested")
    start(tmp_path / "tested")  # it is not tested again
