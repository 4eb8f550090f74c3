"""Committing scripted tokens: text, stops and caps must not depend on how the tokens arrive."""

import random

import pytest

from tests.support.engines import LOOP, Rig
from tests.support.tiny_models import save_tiny_model, sentencepiece_tokenizer

EOS = 2


@pytest.fixture(scope="module")
def smol(smol_135m):
    return Rig(smol_135m)


@pytest.fixture(scope="module")
def llama2(tmp_path_factory):
    return Rig(save_tiny_model(tmp_path_factory.mktemp("llama2"), tokenizer=sentencepiece_tokenizer()))


def deliver(rig, script, size=1, prompt=LOOP, **params):
    """The updates for a script that arrives `size` tokens at a time."""
    tokens = rig.input_processor.encode(script, False) if isinstance(script, str) else script
    request = rig.request(prompt, **{"max_tokens": len(tokens)} | params)
    reply, updates = rig.reply(request), []
    for start in range(0, len(tokens), size):
        updates.append(reply.commit(tokens[start : start + size], []))
        if updates[-1].finish_reason:
            return updates
    raise AssertionError("the reply did not end")


def texts(updates):
    return [update.text for update in updates]


def test_a_character_of_several_tokens_is_held_until_it_is_whole(smol):
    script = [10813, 116, 243, 180, 122, 126]
    assert "".join(texts(deliver(smol, script))[:2]).strip() == ""
    for size in range(1, 7):
        assert "".join(texts(deliver(smol, script, size))) == "🦙鬱"


def test_a_character_cut_off_by_the_cap_reads_as_the_tokenizer_reads_it(smol):
    assert texts(deliver(smol, [180, 122])) == ["", "\N{REPLACEMENT CHARACTER}"]


def test_a_reply_may_complete_the_prompts_last_character(smol):
    assert texts(deliver(smol, [126], prompt=[180, 122])) == ["鬱"]


@pytest.mark.parametrize(
    ("params", "pieces", "ending"),
    [
        ({"stop": "blue pink"}, [" green", " ", ""], ("stop", "blue pink")),
        ({"stop": "blue sky"}, [" green", " ", "blue pink", " gray"], ("length", None)),
        ({"stop": "gray sky"}, [" green", " blue", " pink", " gray"], ("length", None)),
        ({"stop": ["ink", "e p"]}, [" green", " blu", ""], ("stop", "e p")),
        ({"stop": "e pi", "include_stop_str_in_output": True}, [" green", " blu", "e pi"], ("stop", "e pi")),
        ({"stop": ["blue", "ray"], "min_tokens": 2}, [" green", " ", "blue pink", " g"], ("stop", "ray")),
        ({"stop": "red green"}, [" green", " blue", " pink", " gray"], ("length", None)),  # "red" is the prompt's
    ],
)
def test_stop_strings(smol, params, pieces, ending):
    updates = deliver(smol, " green blue pink gray", **params)
    assert texts(updates) == pieces
    assert (updates[-1].finish_reason, updates[-1].stop_reason) == ending
    assert texts(deliver(smol, " green blue pink gray", 4, **params)) == ["".join(pieces)]


def test_bytes_that_form_no_character_spoil_only_themselves_and_are_not_held(llama2):
    lead = 3 + 0xE9
    assert texts(deliver(llama2, [lead], prompt="鬱鬱")) == ["\N{REPLACEMENT CHARACTER}"]
    assert [len(text) for text in texts(deliver(llama2, [lead] * 4, prompt="a\n\n"))] == [0, 1, 1, 2]


def test_end_tokens(smol):
    green, blue = smol.input_processor.encode(" green blue", False)

    def outcome(**params):
        (update,) = deliver(smol, [green, EOS, blue, green], 4, **params)
        return update.text, len(update.tokens), update.finish_reason, update.stop_reason

    assert outcome() == (" green", 2, "stop", None)
    assert outcome(ignore_eos=True) == (" green blue green", 4, "length", None)
    assert outcome(ignore_eos=True, skip_special_tokens=False)[0] == " green<|im_end|> blue green"
    assert outcome(ignore_eos=True, stop_token_ids=[blue]) == (" green", 3, "stop", blue)
    assert outcome(detokenize=False) == ("", 2, "stop", None)


def test_min_tokens_holds_back_the_end(tiny):
    rig = Rig(tiny)
    assert rig.one(LOOP, logit_bias={EOS: 100}).tokens == [EOS]
    tokens = rig.one(LOOP, logit_bias={EOS: 100, 9: 90}, stop_token_ids=[9], min_tokens=5).tokens
    assert tokens[5:] == [EOS]
    assert not {EOS, 9} & set(tokens[:5])


@pytest.mark.parametrize("kind", ["smol", "llama2"])
def test_streamed_text_is_what_the_tokenizer_decodes(request, kind):
    rig, rng = request.getfixturevalue(kind), random.Random(0)
    tokenizer = rig.engine.tokenizer
    for _ in range(200):
        words = rng.choices([" a", "b", " ", "  ", "ab", "\n", "é", "🦙", "鬱", "\N{REPLACEMENT CHARACTER}"], k=12)
        prompt = tokenizer.encode("a" + "".join(words[:4]), True)
        script = tokenizer.encode("a" + "".join(words[4:]), False)
        script.insert(rng.choice([0, 1, len(script)]), 1)  # a special token, which is skipped
        expected = tokenizer.decode(prompt + script, True).removeprefix(tokenizer.decode(prompt, True))
        assert "".join(texts(deliver(rig, script, rng.randint(1, 4), prompt))) == expected


@pytest.mark.parametrize("kind", ["smol", "llama2"])
def test_token_bytes_join_up_to_the_text(request, kind):
    tokenizer, text = request.getfixturevalue(kind).engine.tokenizer, "a b 🦙\né鬱"
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode(text, False))).decode().lstrip(" ") == text


@pytest.mark.parametrize("seed", range(20))
def test_committing_many_tokens_at_once_equals_committing_them_one_by_one(llama2, seed):
    rig, rng = llama2, random.Random(seed)
    request = rig.request([5, 6, 7], max_tokens=rng.randint(1, 60), stop_token_ids=[rng.randrange(270)])
    fast, plain, update = rig.reply(request), rig.reply(request), None
    while not (update and update.finish_reason):
        tokens = rng.choices(range(270), k=rng.randint(1, 9))
        update = fast.commit(tokens.copy())
        assert update == plain.commit_one_by_one(tokens, [])
        assert fast.sequence.tokens == plain.sequence.tokens
