"""Every list and map has a limit, and the work that a large request needs is done once."""

import gc
import json
import pickle
import random
import re
import tracemalloc
from array import array

import pytest

from specserve.errors import RequestError
from specserve.server.api.calls import Context
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.completions import CompletionCall
from specserve.server.api.message_schemas import MessagesBody
from specserve.server.api.response_schemas import ResponsesBody
from specserve.server.api.schemas import CompletionBody
from specserve.server.api.tokenizing import DetokenizeBody, TokenizeBody
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http import json_body
from specserve.server.http.json_body import parse_body
from specserve.server.http.json_writer import SLICE_BYTES, json_pieces, next_slice
from tests.support.engines import HI, Rig
from tests.support.local_service import local_service


@pytest.fixture(scope="module")
def rig(tiny):
    return Rig(tiny)


@pytest.fixture(scope="module")
def service(rig):
    with local_service(rig) as started:
        yield started


def encoded(value):
    return json.dumps(value, separators=(",", ":")).encode()


@pytest.mark.parametrize(
    ("field", "entry", "count", "limit"),
    [
        ("allowed_token_ids", 5, 500_000, 300_000),
        ("stop_token_ids", "bad", 500_000, 1024),
        ("stop_token_ids", -1, 1_000_000, 1024),
        ("bad_words", "word", 1025, 1024),
        ("messages", HI[0], 16385, 16384),
        ("tools", {}, 513, 512),
        ("a_field_of_the_future", 0, 65537, 65536),
    ],
)
def test_a_list_past_its_limit_is_refused_before_its_entries_are_looked_at(service, field, entry, count, limit):
    response = service.http.post("/v1/chat/completions", json={"messages": HI, "n": 128, field: [entry] * count})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, field)
    assert error["message"] == f"{field} may have at most {limit} entries, got {count}"
    assert not service.seen


def test_maps_and_inner_lists_have_limits_too():
    with pytest.raises(RequestError, match="logit_bias may have at most 131072"):
        parse_body(encoded({"logit_bias": dict.fromkeys(range(131073), 1)}))
    with pytest.raises(RequestError, match=re.escape("messages.*.content may have at most 65536")):
        parse_body(encoded({"messages": [{"content": [0] * 65537}]}))
    assert len(parse_body(encoded({"prompt": [[0] * 65537]}))["prompt"][0]) == 65537


@pytest.mark.parametrize("entry", [HI[0], [], ""])
def test_a_body_with_too_many_values_is_refused_before_it_is_parsed(entry, monkeypatch):
    content = encoded({"messages": [entry] * (250_000 if entry != "" else 600_000)})
    monkeypatch.setattr(json_body, "json", None)
    with pytest.raises(RequestError, match="at most 131072 lists and objects, and 524288 strings"):
        parse_body(content)


def test_brackets_and_quotes_inside_text_are_not_counted():
    rng = random.Random(0)
    texts = ["".join(rng.choices('[{"\\é', k=rng.randrange(200_000))) for _ in range(20)]
    assert parse_body(encoded({"prompt": texts})) == {"prompt": texts}


@pytest.mark.parametrize("content", [b'{"a":"\\udc00"}', b'{"\\ud800":1}', b'{"a":[["\\ud800"]]}', b'{"a":"\xff"}'])
def test_what_is_no_text_is_refused(content):
    with pytest.raises(RequestError, match="not UTF-8"):
        parse_body(content)


@pytest.mark.parametrize("depth", [200, 100_000])
def test_nesting_has_a_limit(depth):
    with pytest.raises(RequestError, match="nested more than 200"):
        parse_body(b'{"a":' + b"[" * depth + b"]" * depth + b"}")


def typed_containers(schema):
    """Those of a pydantic schema whose entries can be wrong."""
    if isinstance(schema, dict):
        entries = schema.get("items_schema") or schema.get("values_schema")
        if schema.get("type") in ("list", "dict") and entries["type"] != "any":
            yield schema
        schema = [value for name, value in schema.items() if name not in ("metadata", "default")]
    if isinstance(schema, list | tuple):
        for part in schema:
            yield from typed_containers(part)


@pytest.mark.parametrize("body", [ChatBody, CompletionBody, MessagesBody, ResponsesBody, TokenizeBody, DetokenizeBody])
def test_every_list_and_map_of_a_body_is_checked_only_up_to_its_first_bad_entry(body):
    containers = list(typed_containers(body.__pydantic_core_schema__))
    assert containers
    assert [schema for schema in containers if not schema.get("fail_fast")] == []


def test_what_the_prompts_of_a_call_share_is_prepared_and_sent_once(rig, monkeypatch):
    shared = {
        "logit_bias": {str(token): 1 for token in range(290)},
        "allowed_token_ids": [5] * 10_000,
        "bad_words": [f"{number} " * 50 for number in range(100)],
        "prediction": {"type": "content", "content": "the fox " * 50},
    }
    encode, texts = rig.engine.tokenizer.encode, []
    monkeypatch.setattr(rig.engine.tokenizer, "encode", lambda text, add: texts.append(text) or encode(text, add))

    def bytes_sent(num_prompts, **fields):
        body = CompletionBody.of({"prompt": [[5]] * num_prompts, "n": 8, **fields})
        return len(
            pickle.dumps(RequestState(CompletionCall(body, Context(rig.input_processor, "m")).requests, 0).remaining())
        )

    for_a_hundred = bytes_sent(100, **shared) - bytes_sent(100)
    assert len(texts) == 2 * 100 + 1
    assert for_a_hundred < 1.1 * (bytes_sent(1, **shared) - bytes_sent(1))


def test_json_in_pieces_is_the_json_of_the_plain_value():
    def value(depth):
        """The same value twice: plain, and with parts that are read later."""
        kind = rng.randrange(5) if depth else 0
        if kind == 0:
            return (rng.choice([None, 1.5, 7, 'é"\u2028', "x" * 9000]),) * 2
        parts = [value(depth - 1) for _ in range(rng.randrange(6))]
        plain, deferred = [part for part, _ in parts], [part for _, part in parts]
        if kind == 1:
            return dict(enumerate(plain)), dict(enumerate(deferred))
        return plain, [deferred, iter(deferred), lambda: deferred][kind - 2]

    rng = random.Random(0)
    for _ in range(200):
        plain, deferred = value(4)
        assert "".join(json_pieces(deferred)).encode() == encoded(plain)
    assert "".join(json_pieces(array("i", range(50_000)))).encode() == encoded(list(range(50_000)))


def test_a_large_reply_is_never_held_whole():
    pieces, size = json_pieces({"choices": iter([{"text": ("x" * 200 for _ in range(100_000))}])}), 0
    tracemalloc.start()
    while content := next_slice(pieces):
        size += len(content)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size > 20e6
    assert peak < 6 * SLICE_BYTES


@pytest.mark.parametrize("stream", [False, True])
def test_a_reply_of_many_slices_arrives_whole(service, stream):
    prompt = [5 + number % 200 for number in range(400)]
    fields = {"prompt": prompt, "n": 3, "echo": True, "logprobs": 20, "prompt_logprobs": 20, "max_tokens": 1}
    response = service.http.post("/v1/completions", json=fields | {"stream": stream})
    events = response.text.split("data: ")[1:-1] if stream else [response.text]
    choices = [choice for event in events for choice in json.loads(event)["choices"]]
    assert len(response.content) > 4 * SLICE_BYTES
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [401] * 3
    assert [[int(next(iter(one))) for one in choice["prompt_logprobs"][1:]] for choice in choices] == [prompt[1:]] * 3
    service.seen.clear()


def test_numbers_have_a_limit_outside_the_fields_that_list_tokens():
    many = [[0.5] * 50_000, [5] * 50_000, dict.fromkeys(range(50_000), 5)]
    for field in ("tools", "prompt"):
        with pytest.raises(RequestError, match="at most 131072 numbers"):
            parse_body(encoded({field: [many]}))
    parse_body(encoded({"prompt": [[5] * 140_000], "allowed_token_ids": [5] * 140_000, "tools": many[:2]}))


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/responses"])
def test_a_refused_body_does_not_wait_for_the_garbage_collector(service, path):
    too_long = [{"role": "user", "content": "the fox " * 2000}]
    content = encoded({"messages": too_long, "input": too_long, "max_tokens": 1, "unknown": [[]] * 50_000})
    gc.collect()
    gc.disable()
    try:
        assert service.http.post(path, content=content).status_code == 400
        assert gc.collect() < 25_000
    finally:
        gc.enable()
