"""A bad request gets a 400 with an error object, before any stream, and disturbs nobody."""

import json
import socket
from functools import reduce

import pytest

from specserve.server.http.bodies import MAX_BODY_BYTES
from tests.support.engines import HI, LOOP
from tests.support.servers import MODEL_NAME, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
VALID = {CHAT: {"model": MODEL_NAME, "messages": HI}, COMPLETIONS: {"model": MODEL_NAME, "prompt": LOOP}}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {}}}

BAD_SCHEMAS = [
    {"type": "strng"},
    {"type": "string", "pattern": "("},
    {"$ref": "#"},
    {"$ref": "http://127.0.0.1:1/schema"},
    {"type": "array", "uniqueItems": True},
    {"const": float("nan")},
    {"description": "x" * 300_000},
    reduce(lambda inner, _: {"items": inner}, range(70), {}),
]

BAD_ANYWHERE = {
    "temperature": [-1, 2.5, "hot", float("nan")],
    "top_p": [1.5, -0.1, float("nan")],
    "top_k": [-2, 1.5],
    "min_p": [2],
    "n": [0, 129, True],
    "seed": [2**70, "x"],
    "presence_penalty": [3],
    "frequency_penalty": [-3],
    "repetition_penalty": [0, float("inf")],
    "logit_bias": [{"x": 1}, {"49152": 1}, {"-1": 1}, {"1": 101}, [1]],
    "stop": ["", [""], [1], ["a"] * 33, "a" * 257],
    "stop_token_ids": [[49152], [-1]],
    "max_tokens": [-1, 1.5, 10**4299 - 1],
    "min_tokens": [-1],
    "prompt_logprobs": [21, -1],
    "best_of": [3],
    "response_format": [
        {"type": "json_schema"},
        {"type": "structural_tag"},
        *({"type": "json_schema", "json_schema": {"schema": schema}} for schema in BAD_SCHEMAS),
    ],
    "structured_outputs": [{}, {"regex": "a", "choice": ["a"]}, {"choice": []}, {"grammar": "root ::= ("}, {"x": 1}],
    "guided_regex": ["("],
    "allowed_token_ids": [[], [49152]],
    "bad_words": [[""], ["a"] * 1025],
    "priority": ["high", 2**63],
    "thinking_token_budget": [-2, 1.5],
}
BAD = {
    CHAT: BAD_ANYWHERE
    | {
        "messages": [
            [],
            None,
            "Hi",
            [{"content": "Hi"}],
            [{"role": "wizard", "content": "Hi"}],
            [{"role": "user"}],
            [{"role": "user", "content": 5}],
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}],
            [{"role": "assistant", "tool_calls": [{"id": "1"}]}],
            [{"role": "assistant", "tool_calls": 7}],
        ],
        "max_completion_tokens": [0],
        "top_logprobs": [2, 21],
        "tools": [
            [TOOL, TOOL],
            [{"type": "web_search"}],
            [{"type": "function", "function": {"name": 'a"b'}}],
            [{"type": "function", "function": {"name": "f", "parameters": {"type": "string"}}}],
            [{"type": "function", "function": {"name": "f", "strict": True, "parameters": {"required": 5}}}],
        ],
        "tool_choice": ["required", "always", TOOL, {"type": "custom"}],
        "chat_template": ["{{ 1 }}"],
        "chat_template_kwargs": [{"chat_template": "{{ 1 }}"}, {"tokenize": True}],
    },
    COMPLETIONS: BAD_ANYWHERE
    | {
        "prompt": ["", [""], [], [[]], None, 5, [LOOP, ""], [49152], [-1], [1, "a"], [[1.5]], [True], ["a"] * 2049],
        "logprobs": [21, True],
        "suffix": ["end"],
    },
}


def refusal(response, status=400):
    assert (response.status_code, response.headers["content-type"]) == (status, "application/json"), response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    assert error["type"] == "invalid_request_error"
    return error


def post(server, path, **fields):
    return server.http.post(path, content=json.dumps(VALID[path] | fields))


@pytest.mark.parametrize(("path", "field"), [(path, field) for path, fields in BAD.items() for field in fields])
def test_a_bad_field_is_named(server, path, field):
    for value in BAD[path][field]:
        for stream in (False, True):
            assert refusal(post(server, path, stream=stream, **{field: value}))["param"] == field, value


@pytest.mark.parametrize(
    "content",
    [b"", b"{", b"[]", b"\xff\xfe{}", b"[" * 100_000, b'{"prompt": "\\ud800"}', b" " * (MAX_BODY_BYTES + 1)],
    ids=len,
)
def test_a_bad_body(server, content):
    assert "body" in refusal(server.http.post(COMPLETIONS, content=content))["message"]


def test_a_body_saved_with_a_bom_is_read(server):
    content = json.dumps(VALID[COMPLETIONS] | {"max_tokens": 1}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")
    assert server.http.post(COMPLETIONS, content=content).status_code == 200


def test_fields_that_contradict_each_other(server):
    assert refusal(post(server, CHAT, stream_options={"include_usage": True}))["param"] == "stream_options"
    assert refusal(post(server, CHAT, min_tokens=5, max_tokens=4))["param"] == "min_tokens"


def test_an_over_long_request_is_refused_with_both_lengths(server):
    error = refusal(post(server, COMPLETIONS, prompt=[5] * 4000, max_tokens=97, stream=True))
    assert error["code"] == "context_length_exceeded"
    assert all(number in error["message"] for number in ("4096", "4097", "4000", "97"))
    for words in (5000, 10**6):
        error = refusal(post(server, CHAT, messages=[{"role": "user", "content": "red " * words}]))
        assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")


def test_a_small_body_cannot_ask_for_a_huge_reply(server):
    error = refusal(post(server, COMPLETIONS, prompt=[5] * 500, n=128, max_tokens=0, prompt_logprobs=20))
    assert "1048576 prompt logprobs" in error["message"]
    assert "4194304" in refusal(post(server, COMPLETIONS, prompt=[[5] * 4000] * 9, n=128))["message"]


def test_an_unknown_route_or_method(server):
    for path, feature in [("embeddings", "embeddings"), ("load_lora_adapter", "LoRA"), ("images/edits", "images")]:
        assert feature in refusal(server.http.post(f"/v1/{path}"), 404)["message"]
    refusal(server.http.get(CHAT), 405)


def test_bad_requests_leave_a_live_stream_alone(server):
    fields = {"model": MODEL_NAME, "prompt": LOOP, "temperature": 0, "max_tokens": 60}
    stream = server.client.completions.create(stream=True, **fields)
    text = next(stream).choices[0].text
    for prompt in BAD[COMPLETIONS]["prompt"]:
        refusal(post(server, COMPLETIONS, prompt=prompt))
    refusal(post(server, COMPLETIONS, guided_json={"type": "strng"}))
    text += "".join(chunk.choices[0].text for chunk in stream)
    assert text == server.client.completions.create(**fields).choices[0].text


def open_request(server, **fields):
    body = json.dumps(VALID[COMPLETIONS] | {"max_tokens": 3000, "ignore_eos": True} | fields)
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"POST {COMPLETIONS} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
    return connection


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefilling", "decoding"])
def test_hanging_up_cancels_the_request_and_frees_its_blocks(server, phase, stream):
    generated, finished = server.metric("generation_tokens_total"), server.metric("request_success_total")
    if phase == "queued":
        with open_request(server, n=4):
            wait_until(lambda: server.metric("num_requests_running") == 4)
            with open_request(server, stream=stream):
                wait_until(lambda: server.metric("num_requests_waiting") == 1)
            wait_until(lambda: server.metric("num_requests_waiting") == 0, 20)
            assert server.metric("num_requests_running") == 4
    elif phase == "prefilling":
        with open_request(server, stream=stream, prompt=[5 + stream] * 4000, max_tokens=90):
            wait_until(lambda: server.metric("num_requests_running") == 1)
    else:
        with open_request(server, stream=stream):
            wait_until(lambda: server.metric("generation_tokens_total") > generated)
    wait_until(server.is_idle, 20)
    assert server.metric("request_success_total") == finished
    assert server.metric("generation_tokens_total") - generated < (1 if phase == "prefilling" else 500)
    assert "Traceback" not in server.log()
