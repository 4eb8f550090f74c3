"""/v1/responses, and vLLM's smaller routes."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

import specserve
from specserve.chat.tool_formats import HERMES
from tests.support.engines import HI
from tests.support.local_service import local_service
from tests.support.servers import MODEL_NAME

TOOL = {"type": "function", "name": "f", "parameters": {"type": "object"}}


@pytest.fixture
def service(smol):
    with local_service(smol, reasoning_parser="qwen3") as started:
        yield started


def post(service, path, **body):
    return service.http.post(path, json=body).json()


def test_a_response_is_the_chat_in_other_words(service):
    common = {"model": MODEL_NAME, "temperature": 0, "top_logprobs": 1}
    messages = [{"role": "system", "content": "Be brief."}, *HI]
    chat = service.client.chat.completions.create(messages=messages, max_tokens=4, logprobs=True, **common)
    body = post(service, "/v1/responses", input="Hi", instructions="Be brief.", max_output_tokens=4, **common)
    response = Response.model_validate(body)
    assert (response.output_text, response.usage.total_tokens) == (
        chat.choices[0].message.content,
        chat.usage.total_tokens,
    )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert body["output"][0]["content"][0]["logprobs"] == chat.choices[0].logprobs.model_dump()["content"]


def test_reasoning_text_and_calls_stream_as_items_and_can_be_sent_back(service):
    service.script = f"<think>Hm.</think>Sure.{HERMES.write([('f', '{}'), ('f', json.dumps({'a': 1}))])}"
    fields = {"model": MODEL_NAME, "input": HI, "tools": [TOOL]}
    events = service.http.post("/v1/responses", json=fields | {"stream": True}).text.strip().split("\n\n")
    for number, (name, data) in enumerate(map(str.splitlines, events)):
        event = TypeAdapter(ResponseStreamEvent).validate_json(data.removeprefix("data: "))
        assert (name, event.sequence_number) == (f"event: {event.type}", number)
    with service.client.responses.stream(**fields) as stream:
        deltas = "".join(event.delta for event in stream if event.type.endswith(".delta"))
        response = stream.get_final_response()
    assert deltas == 'Hm.Sure.{}{"a": 1}'
    assert [item.type for item in response.output] == ["reasoning", "message", "function_call", "function_call"]
    result = {"type": "function_call_output", "call_id": response.output[-1].call_id, "output": "42"}
    service.client.responses.create(**fields | {"input": [*HI, *response.output, result]})
    prompt = service.rig.engine.tokenizer.decode(service.seen[-1].prompt)
    assert f"assistant\nSure.\n{service.script.partition('Sure.')[2]}<|im_end|>" in prompt
    assert "<tool_response>\n42" in prompt


def test_the_clients_parse_helpers_get_their_types(smol):
    class Verdict(BaseModel):
        is_true: bool

    with local_service(smol) as service:
        chat = service.client.chat.completions.parse(model=MODEL_NAME, messages=HI, response_format=Verdict)
        response = service.client.responses.parse(model=MODEL_NAME, input="Hi", text_format=Verdict)
    assert type(chat.choices[0].message.parsed) is type(response.output_parsed) is Verdict


@pytest.mark.parametrize(
    "field",
    [
        {"previous_response_id": "resp_1"},
        {"input": []},
        {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
        {"input": [{"type": "item_reference", "id": "1"}]},
        {"tools": [{"type": "web_search"}]},
        {"text": {"format": {"type": "json_schema", "schema": {"type": "strng"}}}},
    ],
    ids=range(6),
)
def test_a_bad_field_of_a_response_is_named(service, field):
    assert post(service, "/v1/responses", **{"input": "Hi"} | field)["error"]["param"] in field


def test_tokenize_and_detokenize(service):
    prompt = post(service, "/invocations", messages=HI, max_tokens=1, return_token_ids=True)["choices"][0][
        "prompt_token_ids"
    ]
    assert post(service, "/tokenize", messages=HI)["tokens"] == prompt
    made = post(service, "/tokenize", prompt="Hi 🦙" * 3000, return_token_strs=True)
    assert (made["count"], made["max_model_len"], made["token_strs"][0]) == (len(made["tokens"]), 2048, "Hi")
    assert post(service, "/detokenize", tokens=made["tokens"]) == {"prompt": "Hi 🦙" * 3000}
    assert post(service, "/detokenize", tokens=[-1])["error"]["param"] == "tokens"
    assert post(service, "/tokenize")["error"]["param"] == "prompt"


def test_echo_and_continuous_usage_in_a_chat(service):
    service.script = " blue sky"
    options = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"echo": True, "continue_final_message": True, "add_generation_prompt": False}
    messages = [*HI, {"role": "assistant", "content": "The"}]
    *chunks, _ = service.client.chat.completions.create(
        model=MODEL_NAME, messages=messages, stream=True, stream_options=options, extra_body=extra
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "The blue sky"
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert (counts[0], counts[-1], sorted(counts)) == (1, 3, counts)


def test_a_reply_that_cannot_go_on_is_an_error(service):
    fields = {"prompt": "a", "guided_regex": "red blue", "bad_words": ["blue"], "temperature": 0}
    assert post(service, "/v1/completions", **fields)["error"]["code"] == "constraint_failed"


def test_version_ping_and_the_openapi_document(service):
    assert service.http.get("/version").json() == {"version": specserve.__version__}
    assert service.http.post("/ping").status_code == 200
    document = service.http.get("/openapi.json")
    references = {part.partition('"')[0] for part in document.text.split("#/components/schemas/")[1:]}
    assert {"Message", "ErrorDetail"} < references <= document.json()["components"]["schemas"].keys()
