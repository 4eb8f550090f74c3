import pytest
import torch

from specserve.checkpoint.scheme import MXFP4
from specserve_kernels.cuda.packing import unpack
from specserve_kernels.cuda.tiles import count_splits
from tests.cuda.devices import gpu_backend
from tests.cuda.test_engine import SMALL
from tests.cuda.test_matmul import EACH_TYPE, assert_matches_the_reference
from tests.cuda.test_tuner import tuned_backend
from tests.kernels.buffers import assert_same_bits, linear
from tests.kernels.fp4 import EACH_FP4, check_experts, every_code_and_scale, random_fp4
from tests.support.engines import Rig
from tests.support.tiny_models import save_tiny_model
from tests.support.variants import TOKENS, logprobs_in_transformers


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@EACH_FP4
@pytest.mark.parametrize("gated", [False, True])
def test_matches_the_reference_with_a_global_scale_for_each_part(scheme, gated):
    for rows, outputs, inputs in [(2, 31, scheme.group_size), (19, 70, 320)]:
        x, parts = torch.randn(rows, inputs), [random_fp4(outputs, inputs, scheme, factor) for factor in (1.0, 0.37)]
        assert_matches_the_reference(gpu_backend(80), x, parts, torch.float16, torch.randn(2 * outputs), gated)


@EACH_FP4
@EACH_TYPE
def test_every_code_and_scale_is_read_exactly(scheme, dtype):
    matrix, backend = every_code_and_scale(scheme), gpu_backend()
    (outputs, inputs), weight = matrix.shape, backend.pack([matrix], dtype)
    assert torch.equal(linear(backend, torch.eye(inputs), weight).T, matrix.dequantize())
    assert torch.equal(unpack(weight.pieces[0], dtype, slice(None))[:outputs, :inputs].cpu(), matrix.dequantize())


def test_a_scale_far_below_its_neighbours_counts_as_zero():
    matrix, backend = random_fp4(4, 96, MXFP4), gpu_backend()
    matrix.scales[:, 1], matrix.scales[3] = 0, 0
    actual = linear(backend, torch.eye(96), backend.pack([matrix], torch.bfloat16))
    torch.testing.assert_close(actual.T, matrix.dequantize(), atol=1e-30, rtol=0)


@EACH_FP4
def test_a_row_does_not_depend_on_its_batch(scheme):
    x, backend = torch.randn(260, 1024), gpu_backend()
    weight = backend.pack([random_fp4(40, 1024, scheme) for _ in range(2)], torch.bfloat16, gated=True)
    assert count_splits(weight.pieces[0]) == 2
    whole = linear(backend, x, weight)
    for count in (1, 70):
        picked = torch.randperm(len(x))[:count]
        assert_same_bits(linear(backend, x[picked], weight), whole[picked])


@EACH_FP4
def test_experts_match_the_reference_whatever_the_other_rows(scheme):
    check_experts(gpu_backend(), scheme, 19)


@EACH_FP4
def test_it_passes_the_tuners_self_test(scheme):
    parts = [random_fp4(37, 224, scheme, factor) for factor in (1.0, 0.37)]
    assert_matches_the_reference(tuned_backend(), torch.randn(3, 224), parts, torch.bfloat16, torch.randn(74), True)


@EACH_FP4
def test_weights_stay_packed(scheme):
    weight = gpu_backend().pack([random_fp4(128, 4096, scheme)], torch.bfloat16)
    assert weight.nbytes * 8 / (128 * 4096) == pytest.approx(4 + 8 / scheme.group_size, abs=0.01)


@pytest.mark.slow
@pytest.mark.usefixtures("untimed_start")
def test_the_engine_serves_an_fp4_checkpoint_with_an_fp4_head(tmp_path):
    write = pytest.importorskip("tests.quant.test_modelopt", reason="it needs compressed-tensors").write
    original, folder = save_tiny_model(tmp_path / "original", intermediate_size=96), tmp_path / "fp4"
    expected = logprobs_in_transformers(original, write(original, folder, lambda layer: "NVFP4", quant_algo="NVFP4"))
    rig = Rig(folder, gpu_backend(), dtype="float32", **SMALL)
    _, *scores = rig.one(TOKENS[:20], max_tokens=0, prompt_logprobs=0).prompt_scores
    torch.testing.assert_close(torch.tensor([score.logprob for score in scores]), expected[:19], atol=1e-3, rtol=0)
