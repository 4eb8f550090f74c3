"""Lookup, the corpus of earlier requests, and predictions."""

import random
from dataclasses import replace

import pytest

from specserve.speculation.corpus import Corpus
from specserve.speculation.matching import as_text
from specserve.speculation.prediction import Prediction
from tests.support.engines import Rig

VARIED = {"max_tokens": 40, "temperature": 1e5, "seed": 1, "ignore_eos": True}  # so it never repeats itself


def test_lookup_copies_from_the_longest_match_and_among_equals_from_the_latest(tiny):
    rig = Rig(tiny, spec_method="ngram", spec_tokens=3)
    rig.engine.add(
        rig.request([1, 5, 6, 7, 20, 21, 22, 1, 5, 6, 7, 30, 31, 32, 9, 6, 7, 40, 1, 5, 6], logit_bias={7: 99})
    )
    rig.step(), rig.step()
    assert rig.engine.runner.state.nodes.on_host["token"][0, :4].tolist() == [7, 30, 31, 32]


def test_a_long_text_is_indexed_over_several_steps():
    corpus, text = Corpus(100_000), as_text(range(20_000))
    corpus.add(b"", text)
    for found in ([8194], [8194, 12_000], [8194, 12_000, 19_999]):
        corpus.index_some()
        ends = [
            end for end in (8194, 12_000, 19_999) if corpus.longest_match(b"", range(end - 8, end)) == (8, text, end)
        ]
        assert ends == found


def test_the_corpus_keeps_the_newest_within_its_capacity():
    corpus, texts = Corpus(1000), [as_text(range(first, first + 100)) for first in range(0, 5000, 100)]
    for text in [as_text(range(9000, 20_000)), *texts]:
        corpus.add(b"", text)
        corpus.index_some()
        shelves = [shelf for generation in corpus._generations for shelf in generation.values()]
        assert sum(len(shelf.places) for shelf in shelves) <= 2 * sum(len("".join(s.texts)) for s in shelves) <= 2000
    assert corpus.longest_match(b"", range(4610, 4630)) == (20, texts[-4], 30)
    assert corpus.longest_match(b"", range(10, 30))[0] == 0


@pytest.mark.parametrize(
    ("settings", "between", "is_shared"),
    [
        ({}, "", True),
        ({}, "another scope", False),
        ({}, "a reset", False),
        ({"enable_prefix_caching": False}, "", False),
        ({"speculative_config": {"suffix_decoding_corpus_tokens": 0}}, "", False),
    ],
)
def test_an_earlier_request_drafts_only_for_its_own_scope(tiny, settings, between, is_shared):
    rig = Rig(tiny, **settings).with_free_tokens()
    first, second = (replace(rig.request([5, 6, 7], **VARIED), scope=b"a") for _ in range(2))
    rig.run([first])
    if between == "a reset":
        rig.engine.reset_prefix_cache()
    rig.run([replace(second, scope=b"b") if between == "another scope" else second])
    assert rig.stats().accepted_tokens > 30 if is_shared else rig.stats().draft_tokens == 0


def followed(predicted, reply):
    """The prediction afterwards, and how many tokens it did not foresee."""
    prediction, missed = Prediction(predicted), 0
    for token in reply:
        missed += prediction.upcoming(1) != chr(token)
        prediction.follow(token)
    return prediction, missed


TEXT = list(range(100, 400))


@pytest.mark.parametrize(
    ("reply", "missed", "rejected"),
    [
        (TEXT, 0, 0),
        ([*TEXT[:50], 7, *TEXT[51:]], 1, 1),
        ([*TEXT[:50], 7, 8, 9, *TEXT[50:]], 4, 0),
        (TEXT[:50] + TEXT[60:], 1, 10),
        (TEXT[:50] + TEXT[200:], 2, 150),
        (TEXT[150:] + TEXT[:150], 4, 0),
        ([7, 8, *TEXT], 3, 0),
        ([7, 8, 9, 120, 7], 5, 300),
    ],
    ids=["same", "replaced", "inserted", "deleted", "much deleted", "swapped", "preamble", "unrelated"],
)
def test_a_prediction_finds_its_place_after_an_edit(reply, missed, rejected):
    prediction, actual = followed(TEXT, reply)
    assert (actual, prediction.num_rejected, prediction.num_accepted) == (missed, rejected, len(TEXT) - rejected)


def test_among_repeated_lines_it_goes_on_with_the_next():
    lines = [[1, 2, 3, 4, 5, number, 6] for number in range(20, 40)]
    reply = [9 if token == 2 else token for line in lines for token in line]
    assert followed([token for line in lines for token in line], reply)[1] == len(lines)


def test_no_token_of_a_reply_is_counted_twice():
    rng = random.Random(0)
    for _ in range(200):
        predicted, reply = (rng.choices(range(3), k=rng.randint(1, 50)) for _ in range(2))
        prediction, _ = followed(predicted, reply)
        assert 0 <= prediction.num_accepted <= min(len(reply), len(predicted))
