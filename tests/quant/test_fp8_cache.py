import pytest
import torch

from specserve import LLM, ConfigError, sample_text
from specserve.models.checkpoint import Checkpoint
from specserve_eval.quality import compare_served
from tests.support.engines import Rig
from tests.support.tiny_models import edit_tensors, linked_copy
from tests.support.variants import logprobs

CALIBRATED = {"method": "none", "kv_cache_dtype": "fp8"}


def caches(folder, **settings):
    return Rig(folder, **settings).engine.runner.model_runner.pool.caches


@pytest.mark.parametrize("kind", ["fp8", "fp8_e4m3", "fp8_e5m2"])
def test_the_same_memory_holds_twice_the_tokens(original, kind):
    settings = {"kv_cache_memory_bytes": "1M", "spec_model": str(original)}
    # The last block is the null block, which no request gets.
    wide, narrow = (caches(original, kv_cache_dtype=dtype, **settings)[0].data[:-1] for dtype in ("auto", kind))
    assert (len(narrow), narrow.nbytes) == (2 * len(wide), wide.nbytes)


def test_a_checkpoint_with_scales_turns_fp8_on_unless_told_otherwise(variant):
    folder = variant(**CALIBRATED).path
    stated = Checkpoint(str(folder)).tensors
    for index, cache in enumerate(caches(folder)):
        assert cache.spec.dtype == torch.float8_e4m3fn
        scales = [stated.view(f"model.layers.{index}.self_attn.{kind}_scale") for kind in "kv"]
        assert torch.equal(cache.scales, torch.stack(scales).expand(2, 2))
    assert caches(folder, kv_cache_dtype="bfloat16")[0].spec.dtype == torch.bfloat16


@pytest.mark.parametrize("method", ["none", "awq"])
def test_calibrated_scales_fit_what_the_engine_caches(variant, text_file, method):
    rig = Rig(variant(method=method, kv_cache_dtype="fp8").path, kv_cache_dtype="bfloat16", max_model_len=128)
    tokens, runner = rig.input_processor.encode(text_file.read_text()[:5000], True), rig.engine.runner
    rig.run([rig.request(tokens[first : first + 127], max_tokens=1) for first in range(0, 12 * 128, 128)])
    for wide, narrow in zip(runner.model_runner.pool.caches, caches(rig.engine.info.folder), strict=True):
        peaks = runner.backend.kv_peaks(wide).amax(dim=1)
        torch.testing.assert_close(peaks / narrow.scales[:, 0], torch.full([2], 448.0), rtol=0.1, atol=0)


@pytest.mark.parametrize(
    ("stated", "expected"),
    [
        ({"k_proj.k_scale": torch.tensor(0.5), "v_proj.v_scale": torch.tensor([0.25])}, [[0.5, 0.5], [0.25, 0.25]]),
        ({"kv_scale": torch.tensor(0.5), "q_scale": torch.tensor(3.0)}, [[0.5, 0.5], [0.5, 0.5]]),
        ({"k_scale": torch.tensor([0.5, 2]).view(2, 1, 1).bfloat16()}, [[0.5, 2], [1, 1]]),
    ],
)
def test_scales_under_the_names_of_other_tools(original, tmp_path, stated, expected):
    named = {f"model.layers.0.self_attn.{name}": scale for name, scale in stated.items()}
    edit_tensors(linked_copy(original, tmp_path), lambda tensors: tensors.update(named))
    assert caches(tmp_path, kv_cache_dtype="fp8")[0].scales.tolist() == expected


def test_keys_far_beyond_the_range_of_fp8_need_no_calibration(original, tmp_path):
    def enlarge_keys(tensors):
        for name, tensor in tensors.items():
            tensor *= 4096 if "k_proj" in name else 1 / 4096 if "q_proj" in name else 1

    edit_tensors(linked_copy(original, tmp_path), enlarge_keys)
    assert torch.equal(logprobs(tmp_path, kv_cache_dtype="fp8"), logprobs(original, kv_cache_dtype="fp8"))


def test_a_model_that_fp8_would_spoil_is_refused(original, tmp_path):
    def offset_keys(tensors):  # a large constant, as in Qwen2, leaves no bits for what tells the keys apart
        for name, tensor in tensors.items():
            if name.endswith("k_proj.bias"):
                tensor.view(2, 2, -1)[:, :, -1] = 3000
            tensor *= 8 if name.endswith(("o_proj.weight", "lm_head.weight")) else 1

    edit_tensors(linked_copy(original, tmp_path), offset_keys)
    with pytest.raises(ConfigError, match="an FP8 KV cache would spoil"):
        LLM(str(tmp_path), kv_cache_dtype="fp8")


def test_the_error_on_a_real_model_is_within_the_published_bound(smol_135m):
    tokens = Checkpoint(smol_135m).tokenizer.encode("\n\n".join(sample_text.read().passages), True)[:500]
    assert 1e-4 < compare_served(smol_135m, smol_135m, torch.tensor([tokens]), kv_cache_dtype="fp8").kl < 0.03
