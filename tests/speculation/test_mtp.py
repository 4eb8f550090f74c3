"""A checkpoint's own MTP layer as the drafter."""

import logging

import pytest
import torch

from specserve import LLM, ConfigError
from specserve.config.engine import EngineConfig
from specserve.startup import drafter_choice
from specserve.startup.head_plans import MtpPlan
from specserve.startup.model_plan import ModelPlan
from tests.support.engines import FixedCost, Rig, visible
from tests.support.guesses import guesses_in_the_engine
from tests.support.mtp import load_reference, reference_logits, save_with_mtp
from tests.support.overlapping import OverlappingBackend
from tests.support.schedules import OWN_MTP, check_random_schedules
from tests.support.shrunk import split_experts
from tests.support.tiny_models import edit_json, edit_tensors, linked_copy

MODELS = ["qwen3.5", "qwen3.5-moe", "deepseek-v3"]
EACH_MODEL = pytest.mark.parametrize("name", MODELS)
PROMPT, REPLY = list(range(30, 49)), {"max_tokens": 20, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: str(save_with_mtp(tmp_path_factory.mktemp("mtp"), name)) for name in MODELS}


def drafts_with_mtp(rig):
    rig.with_free_tokens().one(PROMPT, **REPLY)
    return rig.stats().drafted.get(("mtp", 1), 0) > 0


def first_logits(rig, is_short=False):
    """Of the drafter, for made-up tokens after hidden states of ones."""
    runner = rig.engine.speculator.model.runner
    rig.engine.runner.model_runner.hidden_states.rows.data.fill_(1)
    runner.load_blank(5)
    runner.forward()
    return next(runner.logits(is_short)).live.clone()


@EACH_MODEL
def test_logits_agree_with_transformers_at_every_depth(folders, name):
    reference, guesses = load_reference(folders[name]), guesses_in_the_engine(folders[name])
    assert {len(drafted) for (_, drafted), _ in guesses} >= {0, 1, 2}
    for question, logits in guesses:
        torch.testing.assert_close(logits[0], reference_logits(*reference, *question), atol=2e-3, rtol=0)


@EACH_MODEL
@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(folders, name):
    plain = {folders[name]: Rig(folders[name], spec_method="none", threads=1)}
    drafters = [OWN_MTP] * 99  # so that the target hardly ever drafts for itself
    seen = check_random_schedules(plain, drafters, [5, 7])
    seen += check_random_schedules(plain, drafters, [3, 9], OverlappingBackend, tight=True)
    assert min(seen[event] for event in ("mtp", "moved", "cached", "swapped")) > 0, seen


@pytest.mark.slow
def test_it_drafts_the_same_under_tensor_parallelism(folders):
    folder, exact = folders["qwen3.5-moe"], {"dtype": "float32", "tensor_parallel_size": 2}
    reference, guesses = load_reference(folder), guesses_in_the_engine(folder, tensor_parallel_size=2)
    for question, logits in guesses[::3]:
        torch.testing.assert_close(logits[0], reference_logits(*reference, *question), atol=2e-3, rtol=0)
    replies = [Rig(folder, spec_tokens=tokens, **exact).one(PROMPT, **REPLY) for tokens in (0, 3)]
    assert visible(replies[0]) == visible(replies[1])


@pytest.mark.parametrize(
    "settings",
    [
        {"speculative_config": '{"method": "mtp", "num_speculative_tokens": 2}'},
        {"speculative_config": {"method": "qwen3_next_mtp", "quantization": "rtn"}},
        {"quantization": "rtn", "kv_cache_dtype": "fp8"},
        {"load_format": "dummy"},
    ],
)
def test_it_drafts_with_these_settings(folders, settings):
    assert drafts_with_mtp(Rig(folders["qwen3.5-moe"], **settings))


@pytest.mark.parametrize("modules", [("model.",), ("model.", "mtp.", "lm_head")])
def test_a_quantized_checkpoint_may_hold_it_quantized_or_not(folders, tmp_path, modules):
    def to_fp8(tensors):
        split_experts(tensors)
        for name in [name for name in tensors if name.startswith(modules) and "visual" not in name]:
            if name.endswith(("_proj.weight", "mtp.fc.weight", "lm_head.weight")):
                scale = tensors[name].float().abs().max() / 448
                tensors |= {name: (tensors[name] / scale).to(torch.float8_e4m3fn), f"{name}_scale": scale}

    folder = linked_copy(folders["qwen3.5-moe"], tmp_path)
    edit_tensors(folder, to_fp8)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8"})
    rig, original = Rig(folder), first_logits(Rig(folders["qwen3.5-moe"]), is_short=True)
    kept = original.isfinite()
    assert (first_logits(rig, is_short=True) - original)[kept].abs().mean() < 0.15 * original[kept].std()
    assert drafts_with_mtp(rig)


@pytest.mark.parametrize("settings", [{"spec_method": "none"}, {"spec_method": "ngram"}, {"spec_tokens": 0}])
def test_it_can_be_turned_off(folders, settings):
    assert Rig(folders["qwen3.5"], **settings).engine.speculator.model is None


def test_it_shares_the_targets_tables_and_has_a_short_head(folders):
    rig = Rig(folders["qwen3.5"], speculative_config={"quantization": "none"})
    own, target = rig.engine.speculator.model.runner.model.decoder, rig.engine.runner.model.decoder
    assert own.embedding is target.embedding
    assert own.head is target.head
    whole, short, kept = first_logits(rig), first_logits(rig, is_short=True), own.short_head.tokens.tolist()
    assert short[0].isfinite().nonzero().flatten().tolist() == kept
    assert short[:, kept].equal(whole[:, kept])


@pytest.mark.parametrize(("token", "drafts"), [(50, True), (200, False)])
def test_a_pass_that_pays_only_with_the_short_head_runs_while_the_tokens_are_common(folders, token, drafts):
    rig = Rig(folders["qwen3.5"], spec_method="mtp").with_free_tokens()
    drafter = rig.engine.speculator.model
    drafter.cost, drafter._rare.saving = FixedCost(1.0, 1e-5), 0.9  # with the whole head, it is as slow as the target
    rig.one([token] * 48, logit_bias={token: 100}, max_tokens=10)
    assert bool(rig.stats().accepted_tokens) == drafts


def test_the_memory_estimate_covers_its_weights_and_its_cache(folders):
    config = EngineConfig(folders["qwen3.5-moe"], speculative_config={"quantization": "none"})
    plan, rig = (
        MtpPlan(config, ModelPlan.for_target(config)),
        Rig(config.model, speculative_config={"quantization": "none"}),
    )
    runner, target = rig.engine.speculator.model.runner, rig.engine.runner.model_runner
    shared = runner.model.decoder.embedding.nbytes + runner.model.decoder.head.weight.nbytes
    own = runner.weight_bytes - shared + runner._head.input_projection.nbytes
    assert plan.fixed_bytes(0, 0) == pytest.approx(own, rel=0.2)
    cached = runner.pool.block_bytes / rig.engine.info.limits.block_size + target.hidden_states.rows.data[0].nbytes
    assert plan.kv_bytes_per_token() == cached


@pytest.mark.parametrize(
    ("gone", "reason"), [("mtp.", "has kept the MTP layer"), ("mtp.fc", "lacks the tensor mtp.fc")]
)
def test_a_checkpoint_without_its_tensors_starts_without_it(folders, tmp_path, caplog, gone, reason):
    folder = linked_copy(folders["qwen3.5"], tmp_path)
    edit_tensors(folder, lambda tensors: [tensors.pop(name) for name in list(tensors) if name.startswith(gone)])
    with caplog.at_level(logging.INFO, drafter_choice.__name__):
        rig = Rig(folder)
    assert not drafts_with_mtp(rig)
    (line,) = [record.getMessage() for record in caplog.records if record.name == drafter_choice.__name__]
    assert reason in line
    with pytest.raises(ValueError, match="lacks the tensor"):
        LLM(folder, spec_method="mtp")


def test_the_method_is_refused_for_a_model_without_such_a_layer(tiny, tiny_heads, folders):
    with pytest.raises(ConfigError, match="has no MTP layer"):
        LLM(tiny, speculative_config={"method": "deepseek_mtp"})
    with pytest.raises(ConfigError, match="neither the target, an MTP layer nor a Gemma 4 assistant"):
        LLM(folders["qwen3.5"], speculative_config={"method": "mtp", "model": tiny})
