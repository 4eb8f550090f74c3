"""Which drafter an engine gets, and drafters that users write."""

import json
from importlib import resources
from types import SimpleNamespace

import numpy as np
import pytest

from specserve import LLM, ConfigError, Drafter, SamplingParams
from specserve.checkpoint.folder import read_json
from specserve.models.families import read_model_config
from specserve.speculation.short_vocab import RareTokenRates, ShortVocab
from specserve.startup import start as startup
from specserve.startup.known_drafters import known_drafter
from tests.support.engines import HI, TINY_KV_BYTES, Rig, SecondThoughts, visible
from tests.support.tiny_models import byte_level_tokenizer, edit_tensors, save_tiny_model

LONG = {"max_tokens": 60, "ignore_eos": True}


def names(rig):
    return list(dict.fromkeys(name for name in rig.engine.speculator.names if name != "grammar"))


def test_a_known_family_gets_its_draft_model_without_a_flag(smol_360m, smol_135m):
    rig = Rig(smol_360m).with_free_tokens()
    rig.one(HI)
    assert rig.stats().accepted["draft_model", 0] > 0
    assert names(Rig(smol_135m)) == ["prediction", "lookup"]


@pytest.mark.parametrize(
    ("shape", "drafter"), [("llama-3.1-8b", "meta-llama/Llama-3.2-1B-Instruct"), ("llama-3.2-1b", None)]
)
def test_the_table_goes_by_shape_and_size(shape, drafter):
    folder = resources.files("specserve") / "configs" / "shapes" / shape
    assert (
        known_drafter(SimpleNamespace(config=read_json(folder / "config.json"), model_config=read_model_config(folder)))
        == drafter
    )


@pytest.mark.parametrize(
    "fault", ["is not a folder", "their tokenizers differ", "lacks the tensor", "cut the context to 64"]
)
def test_a_draft_model_that_cannot_be_had_costs_one_line(tiny, tmp_path, monkeypatch, caplog, fault):
    tokenizer = byte_level_tokenizer("other words " * 9) if "tokenizers" in fault else None
    folder = tmp_path / "absent" if "folder" in fault else save_tiny_model(tmp_path, tokenizer=tokenizer)
    monkeypatch.setattr(startup, "known_drafter", lambda target: str(folder))
    if "tensor" in fault:
        edit_tensors(folder, lambda tensors: tensors.pop("model.norm.weight"))
    rig = Rig(tiny, kv_cache_memory_bytes=(128 if "context" in fault else 1024) * TINY_KV_BYTES)
    (line,) = [record.getMessage() for record in caplog.records if record.name == startup.__name__]
    assert fault in line
    assert names(rig) == ["prediction", "lookup"]


def test_any_failure_of_a_download_is_a_checkpoint_error(tiny, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(startup, "known_drafter", lambda target: "some/drafter")
    assert names(Rig(tiny)) == ["prediction", "lookup"]


def test_a_wrong_prediction_does_not_displace_a_pinned_model(tiny):
    rig = Rig(tiny, spec_model=tiny, spec_tokens=4)
    rig.one([5, 6, 7], prediction="x" * 99, **LONG)
    assert rig.stats().steps < 25


def test_self_drafts_from_the_targets_kv_and_keeps_none_of_its_own(smol_135m):
    plain, rig = Rig(smol_135m, spec_method="none"), Rig(smol_135m, spec_method="self", spec_tokens=3)
    runner, passes = rig.engine.speculator.model.runner, rig.count_drafter_tokens()
    assert visible(rig.one(HI, **LONG)) == visible(plain.one(HI, **LONG))
    assert rig.stats().accepted["self", 0] > 0.6 * rig.stats().drafted["self", 0] > 5
    assert set(passes) == {1}
    assert rig.engine.info.limits.num_blocks == plain.engine.info.limits.num_blocks
    assert runner.weight_bytes < 0.4 * rig.engine.runner.model_runner.weight_bytes


def test_self_needs_an_unquantized_target(tiny):
    with pytest.raises(ConfigError, match="drafts for an unquantized model"):
        LLM(tiny, spec_method="self", quantization="int8")


def test_the_short_vocabulary_is_used_while_a_reply_stays_within_it():
    vocab = ShortVocab.of(300, [299], head_share=0.3)
    assert vocab.tokens == [*range(100), 299]
    rare = RareTokenRates(vocab, 300, 2)
    rare.begin_request(0, [200] * 50 + [5, 299] * 30)
    rare.begin_request(1, [5, 200] * 30)
    assert rare.rates.tolist() == [0, 0.5]
    for _ in range(200):
        rare.note(np.arange(2), np.array([[200, 5], [5, 200]]), np.ones(2, int))
    assert rare.rates == pytest.approx([1, 0], abs=0.02)
    assert ShortVocab.of(300, [], head_share=0.05) is None


def test_the_short_head_gives_the_full_ones_logits_for_its_tokens(tiny):
    rig = Rig(tiny, spec_method="draft_model", spec_model=tiny, spec_tokens=1)
    runner = rig.engine.speculator.model.runner

    def logits(is_short):
        runner.load_blank(1)
        runner.forward()
        return next(runner.logits(is_short)).live[0]

    whole, short = logits(False), logits(True)
    assert short.isfinite().nonzero().flatten().tolist() == runner.model.decoder.short_head.tokens.tolist()
    assert short[short.isfinite()].equal(whole[short.isfinite()])


def test_a_second_guess_is_accepted_in_the_same_step(tiny):
    expected, second = Rig(tiny, spec_method="none").one([5, 6, 7], **LONG), SecondThoughts()
    second.script = expected.tokens
    rig = Rig(tiny, drafters=[second], spec_method="none", spec_tokens=3)
    moved = rig.count_moves()
    assert visible(rig.one([5, 6, 7], **LONG)) == visible(expected)
    assert len(moved) >= 2 * 3
    assert rig.stats().steps == 1 + 20


@pytest.mark.parametrize("cap", [0, 2])
def test_a_request_caps_its_own_drafts(tiny, cap):
    rig = Rig(tiny, spec_model=tiny).with_free_tokens()
    rig.one([5, 6, 7], max_spec_tokens=cap, **LONG)
    assert rig.stats().draft_tokens == pytest.approx(cap * (rig.stats().steps - 1), abs=2 * cap)
    rig.one([8, 9], **LONG)
    assert rig.stats().drafted_by_position[3] > 0


class Repeat(Drafter):
    name = "repeat"

    def propose(self, drafts):
        for draft in drafts:
            guess = None
            while guess := draft.add(draft.tokens[-1], guess, confidence=0.9):
                pass


def test_a_users_drafter_joins_by_instance_or_by_name(tiny):
    common = {"spec_method": "none", "spec_tokens": 4}
    for llm in (LLM(tiny, drafters=[Repeat()], **common), LLM(tiny, spec_drafter=f"{__name__}:Repeat", **common)):
        llm.generate([5], SamplingParams(logit_bias={9: 100}), use_tqdm=False)
        assert llm._engine.stats().accepted == {("repeat", depth): 3 for depth in range(4)}


@pytest.mark.parametrize(
    "misuse",
    [
        lambda draft: draft.add(10**6),
        lambda draft: draft.add(-1),
        lambda draft: draft.add(1.5),
        lambda draft: draft.add(3, after="a guess"),
        lambda draft: (draft.add(3, confidence=float("nan")), draft.tokens.clear(), 1 / 0),
    ],
)
def test_a_drafter_that_fails_is_dropped_and_the_reply_goes_on(tiny, caplog, misuse):
    drafter = Repeat()
    drafter.propose = lambda drafts: misuse(drafts[0])
    rig = Rig(tiny, drafters=[drafter], spec_tokens=2)
    assert visible(rig.one([5, 6, 7])) == visible(Rig(tiny, spec_method="none").one([5, 6, 7]))
    assert caplog.text.count("will not be asked again") == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"drafters": [Repeat]}, "must be an instance"),
        ({"drafters": [Repeat(), Repeat()]}, "a name of its own"),
        ({"spec_drafter": "no.such:Thing"}, "must be an importable"),
        ({"spec_drafter": "json:JSONDecoder"}, "must be an instance"),
        ({"speculative_config": json.dumps({"method": "dflash"})}, "needs a spec_model"),
        ({"spec_method": "self", "spec_model": "any"}, "makes its own copy"),
        ({"speculative_config": {"model": "any", "revision": 5}}, "revision must be a non-empty string"),
    ],
)
def test_what_is_no_drafter_is_refused(tiny, settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(tiny, **settings)
