"""A structured reply that ends with "stop" is valid, whatever the schema and the other fields."""

import json
import random

import numpy as np
import pytest

from specserve import RequestError, StructuredOutputsParams
from tests.support.engines import HI, Rig
from tests.support.local_service import local_service
from tests.support.schemas import fault_of, random_schema
from tests.support.tiny_models import save_tiny_model

FLAG = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"], "additionalProperties": False}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    rig = Rig(save_tiny_model(tmp_path_factory.mktemp("structured"), max_position_embeddings=2048))
    with local_service(rig) as service:
        yield service


def chat(service, **fields):
    return service.http.post("/v1/chat/completions", json={"messages": HI, "seed": 0, "max_tokens": 60} | fields).json()


def contents(service, **fields):
    return {choice["message"]["content"] for choice in chat(service, n=16, **fields)["choices"]}


def allows(service, schema, text):
    request = service.rig.request("a", structured_outputs=StructuredOutputsParams(json=schema))
    matcher = service.rig.engine.compiler.matcher(request.grammar).deep_copy()
    return matcher.consume_tokens(service.rig.input_processor.encode(text, False)) and matcher.is_accepting()


def walk(rig, request, rng, weights):
    """A reply of random tokens among those that the grammar allows."""
    reply, text = rig.reply(request), ""
    while True:
        allowed = np.unpackbits(np.frombuffer(reply.sequence.constraint.mask(()), "u1"), bitorder="little").nonzero()[0]
        update = reply.commit(rng.choices(allowed.tolist(), weights[allowed].tolist()), [])
        text += update.text
        if update.finish_reason:
            return text, update


@pytest.mark.parametrize("seed", range(4))
def test_replies_to_random_schemas_validate(service, seed):
    rig, rng, endings = service.rig, random.Random(seed), []
    tokenizer = rig.input_processor.tokenizer
    texts = [tokenizer.token_text(token) for token in range(tokenizer.size)]
    weights = np.array([120 if text in '"]}' else 30 if text in "abc0159.,-\\u{[" else 1.0 for text in texts])
    weights[[texts.index("e"), texts.index("E")]] = 1e-6  # exponents soon outgrow any number type
    weights[list(rig.engine.info.eos_tokens)] = 60
    for _ in range(120):
        schema = random_schema(rng, rng.randrange(3))
        others = {
            "stop": rng.sample(['"', "}", ", ", "0", ".", "]", "a"], rng.randrange(3)),
            "stop_token_ids": [texts.index(text) for text in rng.sample('"}15,', rng.randrange(2))],
            "min_tokens": rng.choice([0, 0, 3]),
        } | {name: rng.random() < 0.4 for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens")}
        try:
            prompt = tokenizer.encode("a🦙", False)[: rng.choice([1, 3])]  # which may end within a character
            request = rig.request(
                prompt, structured_outputs=StructuredOutputsParams(json=schema), max_tokens=50, **others
            )
        except RequestError:
            continue
        for text, update in (walk(rig, request, rng, weights) for _ in range(5)):
            assert update.finish_reason != "error", (schema, text)
            if update.finish_reason == "stop":
                assert fault_of(text, schema) is None, (schema, others, text)
                endings.append(type(update.stop_reason))
    assert len(endings) > 300
    assert set(endings) == {type(None), str, int}


@pytest.mark.parametrize(
    "form",
    [
        {"type": "json_schema", "json_schema": FLAG},
        {"type": "json_schema", "json_schema": FLAG | {"name": "flag"}},
        {"type": "json_schema", "schema": FLAG},
        {"type": "json_object", "schema": FLAG},
        {"type": "json_object", "json_schema": {"schema": FLAG}},
    ],
)
def test_a_schema_is_enforced_wherever_clients_put_it(service, form):
    assert contents(service, response_format=form) == {'{"ok": true}'}


@pytest.mark.parametrize("fields", [{"json_schema": {"Schema": FLAG}}, {"json_schema": FLAG, "schema": {}}])
def test_a_schema_that_cannot_be_found_or_is_given_twice_is_refused(service, fields):
    assert chat(service, response_format={"type": "json_schema", **fields})["error"]["param"] == "response_format"


def test_the_responses_api_enforces_a_schema_beside_json_object(service):
    fields = {"input": "Hi", "text": {"format": {"type": "json_object", "schema": FLAG}}}
    assert service.client.responses.create(**fields).output_text == '{"ok": true}'


def test_an_exclusive_bound_is_never_reached(service):
    schema = {"type": "number", "exclusiveMinimum": 1, "maximum": 1.5}
    assert [allows(service, schema, text) for text in ("1", "1.0", "1.001", "1.5")] == [False, False, True, True]
    draft_4 = {"type": "number", "minimum": 1, "exclusiveMinimum": True, "maximum": 1.5}
    assert [allows(service, draft_4, text) for text in ("1", "1.2")] == [False, True]


def test_zods_optional_boolean_is_a_boolean(service):
    assert contents(service, guided_json={"anyOf": [{"not": {}}, {"type": "boolean"}]}) == {"true", "false"}


def test_one_of_allows_no_value_that_matches_twice(service):
    either = {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]}
    assert [allows(service, either, text) for text in ('{"a": 1}', '{"b": 1}', '{"a": 1, "b": 1}')] == [1, 1, 0]
    pets = {
        kind: {"type": "object", "properties": {"kind": {"const": kind}}, "required": ["kind"]}
        for kind in ("cat", "dog")
    }
    pet = {"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}, {"type": "null"}]}
    pair = {"type": "array", "prefixItems": [pet, {"$ref": "#/prefixItems/0/oneOf/1"}], "$defs": pets}
    assert allows(service, pair, '[null, {"kind": "dog"}]')
    assert not allows(service, pair, '[null, {"kind": "cat"}]')


@pytest.mark.parametrize(
    ("schema", "keyword"),
    [({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"), ({"minProperties": 2}, "minProperties")],
)
def test_what_cannot_be_enforced_is_refused_by_name(service, schema, keyword):
    assert keyword in chat(service, guided_json=schema)["error"]["message"]


def test_thousands_of_optional_properties_or_choices_work(service):
    properties = {f"p{number}": {"type": "null"} for number in range(2000)}
    schema = {"type": "object", "properties": properties, "additionalProperties": False}
    (choice,) = chat(service, guided_json=schema, max_tokens=400)["choices"]
    assert json.loads(choice["message"]["content"]).keys() <= properties.keys()
    choices = [f"v{number}" for number in range(20000)]
    assert contents(service, guided_choice=choices) <= set(choices)


def test_a_stop_string_ends_a_structured_reply_where_it_is_complete(service):
    assert contents(service, guided_regex="the fox is red|the", stop=[" "]) == {"the"}
    assert contents(service, guided_regex="the fox is red|th", stop=["e "]) == {"th"}
    assert contents(service, guided_regex="the fox", stop=[" "]) == {"the fox"}


@pytest.mark.parametrize(
    ("value", "is_valid"),
    [
        ({"type": "string", "pattern": "^(?!-)[a-z-]{2,8}$", "maxLength": 3}, lambda value: len(value) <= 3),
        ({"type": "string", "pattern": r"^(a)\1$", "maxLength": 3}, lambda value: len(value) <= 3),
        ({"type": "boolean", "$ref": "other.json"}, lambda value: isinstance(value, bool)),
        ({"type": "boolean", "allOf": [{"type": "null"}]}, lambda value: isinstance(value, bool)),
        ({"type": "null", "required": True, "enum": 3}, lambda value: value is None),
    ],
)
def test_a_tool_that_is_not_strict_is_never_refused_for_its_schema(service, value, is_valid):
    function = {"name": "f", "parameters": {"type": ["object", "null"], "properties": {"x": value}, "required": ["x"]}}
    closing = {str(service.rig.input_processor.encode("}", False)[0]): 30}
    fields = {"tool_choice": "required", "parallel_tool_calls": False, "logit_bias": closing, "max_tokens": 200}
    for _ in range(2):  # the second time without a trial
        (choice,) = chat(service, tools=[{"type": "function", "function": function}], **fields)["choices"]
        assert is_valid(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["x"])
    strict = [{"type": "function", "function": function | {"strict": True}}]
    assert chat(service, tools=strict, **fields)["error"]["param"] == "tools"


def test_a_marker_within_a_structured_answer_is_no_call(service):
    answer, tools = '<tool_call>{"name": "f"}', [{"type": "function", "function": {"name": "f"}}]
    no_call = {str(service.rig.input_processor.encode("[", False)[0]): 100}
    (choice,) = chat(service, tools=tools, guided_json={"const": [answer]}, logit_bias=no_call)["choices"]
    assert (json.loads(choice["message"]["content"]), choice["finish_reason"]) == ([answer], "stop")
    (choice,) = chat(service, tools=tools, guided_choice=[f"[{answer}"], logit_bias=no_call)["choices"]
    assert choice["message"]["content"] == f"[{answer}"


@pytest.mark.parametrize(
    ("fields", "content", "stop_reason"),
    [
        ({"stop": ["<s>"]}, "a", "<s>"),
        ({"stop": ["a<s>b"]}, "", "a<s>b"),
        ({"stop": ["<s>"], "include_stop_str_in_output": True}, "a<s>", "<s>"),
        ({"stop": ["<s>"], "skip_special_tokens": False}, "a", "<s>"),
        ({"stop": ["<s>c", "s"]}, "ab", None),
    ],
)
def test_a_special_token_can_be_a_stop_string(service, monkeypatch, fields, content, stop_reason):
    monkeypatch.setattr(service, "script", "a<s>b")
    (choice,) = chat(service, **fields)["choices"]
    assert (choice["message"]["content"], choice["stop_reason"]) == (content, stop_reason)
