"""Grammars, allowed tokens and bad words, with speculation on."""

import json
import re

import jsonschema
import pytest

from specserve import LLM, RequestError, SamplingParams, StructuredOutputsParams
from specserve.grammar import trial
from tests.support.engines import HI, Oracle, Rig, visible

FLAG = {
    "type": "object",
    "properties": {"is_greeting": {"type": "boolean"}},
    "required": ["is_greeting"],
    "additionalProperties": False,
}
NESTED = {
    "type": "array",
    "items": {"$ref": "#/$defs/item"},
    "minItems": 2,
    "maxItems": 3,
    "$defs": {
        "item": {"anyOf": [FLAG, {"type": "integer", "minimum": 3, "maximum": 70}, {"type": "string", "maxLength": 4}]}
    },
    "x-guidance": {"whitespace_flexible": True},
}


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny, spec_model=tiny, spec_tokens=4)


def texts(llm, max_tokens=200, **params):
    (output,) = llm.generate("the fox", SamplingParams(n=12, seed=0, max_tokens=max_tokens, **params), use_tqdm=False)
    return [choice.text for choice in output.outputs]


def test_a_random_model_writes_valid_json_without_padding(llm):
    for text in texts(llm, structured_outputs=StructuredOutputsParams(json=json.dumps(NESTED)), logit_bias={223: 9}):
        jsonschema.validate(json.loads(text), NESTED)
        assert not re.search(r"\s\s|[^,:]\s", re.sub(r'"(\\.|[^"])*"', '""', text))


@pytest.mark.parametrize(
    ("form", "pattern"),
    [
        ({"regex": r"[0-9]{2}/é+"}, r"[0-9]{2}/é+"),
        ({"choice": ["red", "red fox", 'a "🦙"']}, 'red|red fox|a "🦙"'),
        ({"grammar": 'root ::= "(" root ")" | "x"'}, r"\(*x\)*"),
        ({"grammar": 'start: "a" /[0-9]/'}, "a[0-9]"),
    ],
)
def test_other_forms_and_that_they_end_despite_min_tokens_and_ignore_eos(llm, form, pattern):
    replies = texts(llm, structured_outputs=StructuredOutputsParams(**form), min_tokens=9, ignore_eos=True)
    assert all(re.fullmatch(pattern, text) for text in replies)
    assert len(set(replies)) > 1


def test_a_json_object_is_an_object(llm):
    assert {text[0] for text in texts(llm, 3, structured_outputs=StructuredOutputsParams(json_object=True))} == {"{"}


def test_allowed_tokens_and_bad_words(llm):
    allowed = {"allowed_token_ids": llm.get_tokenizer().convert_tokens_to_ids(list("xyz")), "temperature": 9}
    assert {"xy", "z"} <= set(re.findall("xy|z", "".join(texts(llm, 30, **allowed))))
    assert all(
        re.fullmatch("y*x*", text) and len(text) == 30 for text in texts(llm, 30, bad_words=["xy", "z"], **allowed)
    )


def test_a_dead_end_is_an_error_for_that_reply_alone(llm):
    stuck = SamplingParams(structured_outputs=StructuredOutputsParams(regex="xyz"), bad_words=["yz"])
    first, second = (output.outputs[0] for output in llm.generate(["a", "a"], [stuck, SamplingParams(min_tokens=16)]))
    assert (first.text, first.finish_reason, second.finish_reason) == ("xy", "error", "length")


def test_a_forbidden_draft_is_dropped_and_forced_tokens_need_no_drafter(smol_135m):
    rig = Rig(smol_135m, drafters=[oracle := Oracle()], spec_method="none", spec_tokens=8, max_model_len=256)
    params = {"structured_outputs": StructuredOutputsParams(json=FLAG), "logprobs": 1, "max_tokens": 30}
    plain = rig.one(HI, max_spec_tokens=0, **params)
    jsonschema.validate(json.loads(plain.text), FLAG)
    oracle.script, oracle.length, before = rig.input_processor.encode("```json\n" * 9, False), 4, rig.stats().steps
    assert visible(rig.cold(HI, **params)) == visible(plain)
    assert {drafter for drafter, _ in rig.stats().drafted} == {"grammar"}
    assert rig.stats().accepted_tokens == rig.stats().draft_tokens >= 3
    assert rig.stats().steps - before == len(plain.tokens) - rig.stats().draft_tokens


def test_a_grammar_that_crashes_the_library_or_takes_too_long_is_refused(tiny, monkeypatch):
    input_processor, chain = (
        Rig(tiny).input_processor,
        {f"{n:x}": {"items": {"$ref": f"#/d/{n + 1:x}"}} for n in range(7000)},
    )
    with pytest.raises(RequestError, match="too complex"):
        input_processor.request(
            [5], SamplingParams(structured_outputs=StructuredOutputsParams(json={"$ref": "#/d/0", "d": chain}))
        )
    monkeypatch.setattr(trial, "SECONDS", 1e-4)
    with pytest.raises(RequestError, match="takes more than"):
        input_processor.request(
            [5], SamplingParams(structured_outputs=StructuredOutputsParams(regex=r"(\w{1,99} ){1,99}"))
        )
    monkeypatch.undo()
    assert input_processor.request([5], SamplingParams(structured_outputs=StructuredOutputsParams(regex="a"))).grammar
