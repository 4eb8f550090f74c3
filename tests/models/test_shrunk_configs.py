"""Each family whose published config is in `tests/support/shrunk.py`, in the files that its authors publish."""

import json

import pytest
import torch

from specserve.errors import CheckpointError
from specserve.models.families import parse_model_config
from tests.engine.test_ranks import PROMPT, REPLY
from tests.engine.test_ranks import logprobs as reply_logprobs
from tests.models.test_agreement import gaps
from tests.support.engines import Rig
from tests.support.schedules import check_random_schedules
from tests.support.shrunk import CONFIGS, save_shrunk, shrunk_config, split_experts
from tests.support.tiny_models import edit_tensors, linked_copy
from tests.support.variants import logprobs

EACH_CONFIG = pytest.mark.parametrize("name", CONFIGS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_shrunk(tmp_path_factory.mktemp(name), name) for name in CONFIGS}


@EACH_CONFIG
def test_logprobs_agree_with_transformers_far_past_the_window(folders, name):
    assert gaps(folders[name], 200, dtype="float32", max_num_batched_tokens=48).max() < 1e-3


@EACH_CONFIG
@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(folders, tiny, tiny_heads, name):
    folder, first = str(folders[name]), 10 * list(CONFIGS).index(name)
    plain = {folder: Rig(folder, spec_method="none", threads=1)}
    seen = check_random_schedules(plain, [tiny], range(first, first + 3))
    assert min(seen[event] for event in ("accepted", "rejected")) > 0, seen


@EACH_CONFIG
def test_an_fp8_cache_and_quantization_at_load_stay_close(folders, name):
    exact, rounded = (
        reply_logprobs(Rig(folders[name], **settings).one(PROMPT, max_tokens=0, prompt_logprobs=0))
        for settings in ({"dtype": "float32"}, {"quantization": "int8", "kv_cache_dtype": "fp8"})
    )
    assert 0 < (exact - rounded).abs().mean() < 0.15


@EACH_CONFIG
def test_a_config_alone_starts_with_dummy_weights(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(shrunk_config(name)))
    reply = Rig(tmp_path, load_format="dummy").one(PROMPT, **REPLY)
    assert len(reply.tokens) == REPLY["max_tokens"]
    assert reply_logprobs(reply).isfinite().all()


@pytest.mark.parametrize("name", ["qwen3.5-moe"])
@pytest.mark.slow
def test_two_ranks_agree_with_one(folders, name):
    alone, shared = (
        Rig(folders[name], tensor_parallel_size=size, dtype="float32").one(PROMPT, **REPLY) for size in (1, 2)
    )
    assert shared.tokens == alone.tokens
    assert (reply_logprobs(shared) - reply_logprobs(alone)).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3.5-moe"])
def test_a_text_only_checkpoint_with_single_experts_gives_the_same_bits(folders, tmp_path, name):
    def take_out_the_text_model(tensors):
        split_experts(tensors)
        own = {name.replace("language_model.", ""): tensor for name, tensor in tensors.items() if "vis" not in name}
        tensors.clear()
        tensors.update(own)

    folder = linked_copy(folders[name], tmp_path / "text")
    edit_tensors(folder, take_out_the_text_model)
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(shrunk_config(name)["text_config"]))
    assert torch.equal(logprobs(folder), logprobs(folders[name]))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"head_dim": 12}, "partial_rotary_factor"),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, name, changes, words):
    with pytest.raises(CheckpointError, match=words):
        parse_model_config(shrunk_config(name, **changes), tmp_path / "config.json")
