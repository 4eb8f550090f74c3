"""Gemma 4's assistant models as the drafter."""

import pytest
import torch

from specserve import LLM, CheckpointError, ConfigError
from specserve.startup import drafter_choice
from tests.support.assistants import load_reference, reference_logits, save_assistant
from tests.support.engines import Rig
from tests.support.guesses import guesses_in_the_engine
from tests.support.overlapping import OverlappingBackend
from tests.support.schedules import check_random_schedules
from tests.support.shrunk import save_shrunk
from tests.support.tiny_models import edit_json, edit_tensors, linked_copy

# As published: the small models' assistants have clusters, and those models' last layers have no KV of their own.
IS_CLUSTERED = {"gemma4-moe": False, "gemma4-small": True}
EACH_MODEL = pytest.mark.parametrize("name", IS_CLUSTERED)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    def save(name, is_clustered):
        target = save_shrunk(tmp_path_factory.mktemp("gemma4"), name)
        return str(target), str(save_assistant(tmp_path_factory.mktemp("assistant"), name, is_clustered))

    return {name: save(name, is_clustered) for name, is_clustered in IS_CLUSTERED.items()}


def drafts(rig):
    rig.with_free_tokens().one(list(range(30, 49)), max_tokens=12, ignore_eos=True)
    return rig.stats().drafted["mtp", 1] > 0


@EACH_MODEL
def test_logits_agree_with_transformers_at_every_depth(pairs, name):
    target, assistant = pairs[name]
    reference, guesses = load_reference(target, assistant), guesses_in_the_engine(target, spec_model=assistant)
    assert {len(drafted) for (_, drafted), _ in guesses} >= {0, 1, 2}
    for question, logits in guesses:
        torch.testing.assert_close(logits[0], reference_logits(*reference, *question), atol=2e-3, rtol=0)


@EACH_MODEL
@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(pairs, name):
    target, assistant = pairs[name]
    plain = {target: Rig(target, spec_method="none", threads=1)}
    drafters = [assistant] * 99  # so that the target hardly ever drafts for itself
    seen = check_random_schedules(plain, drafters, [5, 7])
    seen += check_random_schedules(plain, drafters, [3, 9], OverlappingBackend, tight=True)
    assert min(seen[event] for event in ("mtp", "moved", "cached", "swapped")) > 0, seen


@EACH_MODEL
@pytest.mark.parametrize("settings", [{"quantization": "int8", "kv_cache_dtype": "fp8"}, {"load_format": "dummy"}])
def test_it_drafts_as_vllm_names_it(pairs, name, settings):
    target, assistant = pairs[name]
    assert drafts(Rig(target, speculative_config={"method": "mtp", "model": assistant}, **settings))


def test_a_known_one_is_on_by_default_and_keeps_no_kv(pairs, monkeypatch):
    target, assistant = pairs["gemma4-moe"]
    monkeypatch.setattr(drafter_choice, "known_drafters", lambda _: [assistant])
    rig, plain = (Rig(target, kv_cache_memory_bytes=3 << 17, spec_method=method) for method in ("auto", "none"))
    passes = rig.count_drafter_tokens()
    assert drafts(rig)
    assert max(passes) <= 4, "it never reads the prompt"
    assert rig.engine.speculator.model.runner.pool is rig.engine.runner.model_runner.pool
    assert rig.engine.info.limits.max_model_len < plain.engine.info.limits.max_model_len, "it may shorten the context"


def test_it_is_refused_with_tensor_parallelism(pairs):
    target, assistant = pairs["gemma4-moe"]
    with pytest.raises(ConfigError, match="use an EAGLE-3 head instead"):
        LLM(target, spec_model=assistant, tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"backbone_hidden_size": 128}, "width 128 with 320 tokens, and the target has 64 and 320"),
        ({"num_centroids": 7}, r"num_centroids \(7\) must divide"),
        ({"centroid_intermediate_top_k": 21}, "centroid_intermediate_top_k must be an integer from 1 to 20"),
        ({"use_ordered_embeddings": False}, "does not account for, such as masked_embedding"),
        ({"text_config": None}, "cannot use"),
    ],
)
def test_one_that_does_not_fit_is_refused_with_the_reason(pairs, tmp_path, changes, message):
    target, assistant = pairs["gemma4-small"]
    edit_json(linked_copy(assistant, tmp_path) / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        LLM(target, spec_model=tmp_path)


def test_one_for_other_kv_heads_or_with_a_broken_ordering_is_refused(pairs, tiny, tmp_path):
    target, assistant = pairs["gemma4-small"]
    with pytest.raises(CheckpointError, match="read 1 KV heads of 64, and the target's have 2 of 32"):
        LLM(target, spec_model=pairs["gemma4-moe"][1])
    with pytest.raises(CheckpointError, match="it has sliding-attention layers, and the target has none"):
        LLM(tiny, spec_model=assistant)
    edit_tensors(linked_copy(assistant, tmp_path), lambda tensors: tensors["masked_embedding.token_ordering"].add_(1))
    with pytest.raises(CheckpointError, match="does not list each token once"):
        LLM(target, spec_model=tmp_path)
