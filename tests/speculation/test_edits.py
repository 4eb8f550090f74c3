"""Lookup repeats the edits that a reply has made to what it copies."""

import random

import pytest

from specserve.speculation.edits import EditedCopy
from specserve.speculation.host_drafters import EditDrafter
from tests.support.engines import Rig, visible
from tests.support.overlapping import OverlappingBackend

LINES = [list(range(first, first + 20)) for first in range(100, 220, 20)]
NAME, REPLY_START = [50, 51, 52], [1]


def joined(*separators):
    """The lines, with these between them."""
    return LINES[0] + [token for pair in zip(separators, LINES[1:], strict=False) for part in pair for token in part]


def copied(source, reply):
    """Follows a reply token by token."""
    copy, tokens = EditedCopy(), source + REPLY_START
    for token in reply:
        tokens.append(token)
        copy.follow(tokens)
    return copy


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([7], [8]),
        (NAME, [8]),
        (NAME, [*NAME, 8, 9]),
        (NAME, [50, 8, 52]),
        ([7, 8], []),
        ([*range(60, 68)], [*range(8)]),
    ],
    ids=["one token", "shorter", "suffix", "middle", "deleted", "longest"],
)
def test_an_edit_is_guessed_again_and_more_surely_once_it_was_repeated(old, new):
    source, reply, at_edits = joined(*[old] * 4), joined(*[new] * 4), []
    for edits_made in (1, 2):
        known = edits_made * (20 + len(new)) + 10
        tokens, confidences = copied(source, reply[:known]).guesses(25)
        assert tokens == reply[known : known + 25]
        at_edits.append(min(confidences[10:]))
    assert at_edits[0] <= 0.5 < 0.8 < at_edits[1]


def test_a_plain_copy_and_a_long_rewrite_are_left_to_lookup():
    source, rewritten = joined(NAME, NAME), [*range(60, 69)]
    assert copied(source, source[:35]).guesses(32) == ([], [])
    assert copied(source, joined(rewritten)[:-5]).guesses(32) == ([], [])


def test_an_edit_that_was_not_made_again_is_dropped():
    source = joined(*[NAME] * 4)
    copy = copied(source, joined([8], NAME)[:-5])
    assert copy.has_place
    assert copy.guesses(64) == ([], [])


def test_an_insertion_is_not_doubled_where_the_source_has_it():
    longer = [*NAME, 8]
    source, reply = joined(NAME, longer, NAME), joined(longer, longer, longer)
    assert copied(source, reply[:35]).guesses(40)[0] == reply[35:75]


def test_two_edits_are_both_repeated():
    source, reply = joined([7], NAME, [7], NAME), joined([8], [9], [8], [9])
    assert copied(source, reply[:55]).guesses(40)[0] == reply[55:95]


def test_texts_of_few_tokens_with_edits_everywhere_give_only_known_tokens():
    rng, num_guesses = random.Random(0), 0
    for _ in range(100):
        source = rng.choices(range(2, 2 + rng.randint(1, 12)), k=rng.randint(1, 400))
        reply = [token for old in source for token in rng.choices([[old], [], [old, 2], [3]], [30, 1, 1, 1])[0]]
        copy, tokens = EditedCopy(), source + reply
        for length in sorted(rng.sample(range(len(source), len(tokens) + 1), len(reply) // 4)):
            copy.follow(tokens[:length])
            guesses, confidences = copy.guesses(32)
            assert len(guesses) == len(confidences) <= 32
            assert set(guesses) <= set(tokens[:length])
            num_guesses += len(guesses)
    assert num_guesses > 1000


@pytest.mark.parametrize("make_backend", [lambda: None, OverlappingBackend], ids=["in turn", "overlapped"])
def test_the_engine_takes_fewer_steps_for_the_same_reply(tiny, monkeypatch, make_backend):
    # So hot that the reply follows from the noise alone. With a fixed key for that, the prompt can hold the reply.
    monkeypatch.setattr("specserve.engine.output_processor.sampling_key", lambda *_: 1)
    params = {"max_tokens": 200, "temperature": 1e6, "ignore_eos": True}
    plain = Rig(tiny, spec_method="none")
    reply = plain.one([5] * 220, **params).tokens
    prompt = [token for start in range(0, 200, 20) for token in (*reply[start : start + 20], 5, 6)]
    expected = plain.one(prompt, **params)
    assert expected.tokens == reply

    def steps():
        rig = Rig(tiny, make_backend(), spec_method="ngram").with_free_tokens()
        assert visible(rig.one(prompt, **params)) == visible(expected)
        edits = rig.engine.speculator._edits
        assert not (edits._copies or edits._followed), "a finished reply must be let go"
        return rig.stats().steps

    with_edits = steps()
    monkeypatch.setattr(EditDrafter, "note_step", lambda *_: None)
    assert with_edits < 0.7 * steps()
