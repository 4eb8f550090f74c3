"""Draft models, and drafters that users write."""

import json

import numpy as np
import pytest

from specserve import LLM, ConfigError, Drafter, SamplingParams
from specserve.speculation.short_vocab import RareTokenRates, ShortVocab
from tests.support.engines import HI, Rig, SecondThoughts, visible

LONG = {"max_tokens": 60, "ignore_eos": True}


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
