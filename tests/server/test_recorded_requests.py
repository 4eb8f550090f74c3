"""What `--record-traffic` stores of each kind of request, and what it never stores."""

import json
import threading

import pytest

from specserve import ConfigError
from specserve.chat.transcripts import transcribe
from specserve.files.samples import read_samples
from specserve.server.http.errors import ApiError
from specserve.server.http.keys import KeyRing
from specserve.server.settings import ServerConfig
from tests.server.test_tools import TOOLS
from tests.support.engines import HI, Rig
from tests.support.local_service import local_service
from tests.support.servers import MODEL_NAME
from tests.support.tiny_models import save_tiny_model
from tests.support.traffic import stored

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
SHORT = {"messages": HI, "max_tokens": 4}
CALLING = '<think>hm</think>Wait.<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    return Rig(save_tiny_model(tmp_path_factory.mktemp("recorded"), max_position_embeddings=2048))


@pytest.fixture
def record(rig, tmp_path):
    """Sends one request to a server that records. Returns the response, and all that is stored afterwards."""

    def send(path, body, script=None, key="sk-unused", **settings):
        with local_service(rig, record_traffic=str(tmp_path / "traffic"), **settings) as service:
            service.script = script
            response = service.http.post(path, json=body, headers={"Authorization": f"Bearer {key}"})
        assert response.status_code == 200, response.text
        return response, stored(tmp_path / "traffic")

    return send


def test_it_is_off_by_default(rig):
    with local_service(rig) as service:
        assert service.recorders.draw(MODEL_NAME, 1) is None
        assert "traffic-recorder" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES, "/invocations"])
def test_a_chat_is_stored_with_its_reasoning_and_calls(record, tmp_path, path, stream, caplog):
    body = {"messages": [{"role": "user", "content": [{"type": "text", "text": "Rain?"}]}], "tools": TOOLS}
    if path == RESPONSES:
        body = {"input": "Rain?", "tools": [{"type": "function", **tool["function"]} for tool in TOOLS]}
    body |= {"stream": stream, "temperature": 0.25, "chat_template_kwargs": {"own": 2}}
    _, (one,) = record(path, body, CALLING, reasoning_parser="qwen3", default_chat_template_kwargs={"usual": 1})
    call = {"name": "weather", "arguments": '{"city": "Oslo"}'}
    parsed = {"content": "Wait.", "reasoning": "hm", "tool_calls": [call], "finish_reason": "tool_calls"}
    assert one["reply"] == parsed | {"text": CALLING}
    assert (one["version"], one["model"]) == (1, MODEL_NAME)
    assert caplog.text.count("Storing users' prompts and replies in") == 1

    (sample,) = read_samples(str(tmp_path / "traffic"))
    question, answer = sample.messages
    assert question == {"role": "user", "content": "Rain?"}
    assert (answer["content"], answer["reasoning"], answer["tool_calls"][0]["function"]) == ("Wait.", "hm", call)
    assert (sample.tools, sample.chat_template_kwargs, sample.temperature) == (TOOLS, {"usual": 1, "own": 2}, 0.25)
    assert sample.written_reply == CALLING


def test_a_transcript_has_the_tokens_that_the_engine_saw(rig, tmp_path):
    body = {"messages": HI, "tools": TOOLS, "chat_template_kwargs": {"speaker": "owl"}}
    with local_service(rig, record_traffic=str(tmp_path), reasoning_parser="qwen3") as service:
        service.script = CALLING
        service.http.post(CHAT, json=body)
    (sample,), tokenizer = read_samples(str(tmp_path)), rig.input_processor.tokenizer
    assert transcribe(sample, tokenizer) == (list(service.seen[0].prompt), tokenizer.encode(CALLING, False))


def test_reasoning_that_the_client_did_not_get_is_not_stored(record):
    _, (one,) = record(
        CHAT, {"messages": HI, "include_reasoning": False}, "<think>hm</think>Yes", reasoning_parser="qwen3"
    )
    assert one["reply"] == {"content": "Yes", "finish_reason": "stop"}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, {"messages": HI, "n": 3, "top_k": 40, "stop": ["z"], "logit_bias": {"70": 2}}),
        (CHAT, {"messages": HI, "stream": True, "frequency_penalty": 1.0}),
        (CHAT, {"messages": HI, "response_format": {"type": "json_schema", "schema": {"enum": ["abc", None, "de"]}}}),
        (CHAT, {"messages": HI, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}),
        (CHAT, {"messages": [*HI, {"role": "assistant", "content": "So"}], "continue_final_message": True,
                "add_generation_prompt": False}),
        (RESPONSES, {"input": "Hi", "instructions": "Be brief.", "text": {"format": {"type": "json_object"}}}),
        (COMPLETIONS, {"prompt": "the fox", "stream": True, "structured_outputs": {"regex": "[a-f]{9}"}}),
        (COMPLETIONS, {"prompt": ["the fox", "a dog", "red"], "n": 2, "echo": True}),
        (COMPLETIONS, {"prompt": [1, 70, 71]}),
    ],
)  # fmt: skip
def test_a_stored_request_asks_for_the_stored_reply_again(record, path, body):
    """No seed was sent, so this holds only if all that shapes a reply is stored."""
    _, (one,) = record(path, body | {"max_output_tokens" if path == RESPONSES else "max_tokens": 12})
    again, _ = record(COMPLETIONS if path == COMPLETIONS else CHAT, one["request"])
    (choice,) = again.json()["choices"]
    message = choice.get("message") or {"content": choice["text"]}
    assert (message["content"] or "", choice["finish_reason"]) == (
        one["reply"]["content"],
        one["reply"]["finish_reason"],
    )


def test_of_many_prompts_and_choices_one_pair_is_stored(record, tmp_path):
    prompts = ["the fox", "a dog", "red"]
    response, _ = record(COMPLETIONS, {"prompt": prompts, "n": 2, "max_tokens": 8, "ignore_eos": True})
    (sample,) = read_samples(str(tmp_path / "traffic"))
    assert sample.completion == response.json()["choices"][2 * prompts.index(sample.prompt)]["text"]
    assert (sample.messages, sample.is_raw_prompt, sample.temperature) == (None, True, 1.0)


def test_a_continued_message_is_one_message_of_the_sample(record, tmp_path):
    messages = [*HI, {"role": "assistant", "content": "So"}]
    record(CHAT, {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}, " long")
    (sample,) = read_samples(str(tmp_path / "traffic"))
    assert sample.messages == [*HI, {"role": "assistant", "content": "So long"}]


def test_nothing_that_names_the_caller_is_stored(record, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("keys: [{key: sk-secret, name: secret-team}]")
    others = {"user": "secret", "metadata": {"a": "secret"}, "cache_salt": "secret", "unknown": "secret"}
    _, records = record(CHAT, SHORT | others, key="sk-secret", api_key_file=str(keys))
    assert len(records) == 1 and "secret" not in json.dumps(records)


def test_a_key_can_be_left_out(record, tmp_path):
    (keys := tmp_path / "keys.yaml").write_text("keys: [{key: sk-private, record-traffic: false}, sk-other]")
    assert record(CHAT, SHORT, key="sk-private", api_key_file=str(keys))[1] == []
    assert len(record(CHAT, SHORT, key="sk-other", api_key_file=str(keys))[1]) == 1


@pytest.mark.parametrize(("value", "message"), [("", "record-traffic is blank"), ("never", "must be true or false")])
def test_an_unclear_choice_for_a_key_is_refused(tmp_path, value, message):
    (keys := tmp_path / "keys.yaml").write_text(f"keys:\n  - key: sk-private\n    record-traffic: {value}\n")
    with pytest.raises(ConfigError, match=message):
        KeyRing(ServerConfig(api_key_file=str(keys)))


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, SHORT | {"store": False}),
        ("/invocations", SHORT | {"store": False}),
        (RESPONSES, {"input": "Hi", "max_output_tokens": 4, "store": False}),
        (COMPLETIONS, {"prompt": "the fox", "max_tokens": 0, "echo": True, "logprobs": 1}),
        ("/tokenize", {"prompt": "the fox"}),
    ],
)
def test_requests_that_are_never_stored(record, path, body):
    assert record(path, body)[1] == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_fails_is_not_stored(rig, tmp_path, stream):
    with local_service(rig, record_traffic=str(tmp_path)) as service:

        def failing(request):
            yield rig.reply(request, 0).commit([70], [])
            service.request_states()[0].fail(ApiError(500, "the engine broke"))

        service._stepped = failing
        assert "the engine broke" in service.http.post(CHAT, json=SHORT | {"stream": stream}).text
        assert service.http.post(CHAT, json=SHORT | {"max_tokens": 10**6}).status_code == 400
    assert stored(tmp_path) == []
