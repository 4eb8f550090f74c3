"""Anthropic's /v1/messages, on scripted replies."""

import asyncio
import json
import re
from pathlib import Path

import anthropic
import pytest
from anthropic.types import Message, MessageStreamEvent
from anthropic.types.beta import message_create_params
from pydantic import BaseModel, TypeAdapter

from specserve.server.api import generation
from specserve.server.api.context_edits import ClearThinking
from specserve.server.api.message_schemas import MessagesBody
from specserve.server.api.messages import MessageCall
from specserve.server.http.bodies import MAX_BODY_BYTES
from specserve.server.http.errors import ApiError, too_many_connections
from tests.support.engines import HI
from tests.support.local_service import local_service
from tests.support.servers import MODEL_NAME
from tests.support.traffic import stored

PATH, COUNT = "/v1/messages", "/v1/messages/count_tokens"
LEAST = {"model": MODEL_NAME, "messages": HI, "max_tokens": 200}
WEATHER = {"name": "weather", "description": "Tells it.", "input_schema": {"type": "object"}}
USE = {"type": "tool_use", "id": "toolu_1", "name": "weather", "input": {"city": "Oslo"}}
KEEPING_TOKENS = {"type": "clear_tool_uses_20250919", "keep": {"type": "input_tokens", "value": 9}}


def call(arguments, name="weather"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def text(words):
    return {"type": "text", "text": words}


def said(role, *blocks):
    return {"role": role, "content": list(blocks)}


@pytest.fixture
def service(smol):
    with local_service(smol, reasoning_parser="qwen3") as started:
        started.script = "Fine."
        yield started


def post(service, path=PATH, **fields):
    return service.http.post(path, json=LEAST | fields)


def prompt_of(service, **fields):
    assert (answer := post(service, **fields)).status_code == 200, answer.text
    return service.rig.engine.tokenizer.decode(service.seen[-1].prompt)


def events_of(answer):
    events = []
    for name, data in map(str.splitlines, answer.text.strip().split("\n\n")):
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events


def streamed(service, **fields):
    with service.anthropic.messages.stream(**LEAST | fields) as stream:
        return stream.get_final_message()


def gist(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


@pytest.mark.parametrize("chunk", [1, 3, 100])
def test_thinking_text_and_calls_are_blocks_in_any_split_and_can_be_sent_back(service, chunk):
    calls = call('{"city": "Tromsø"}') + call("{}")
    service.script, service.chunk = f"<think>Hm, 🦙.</think>Let me see.{calls}", chunk
    whole = Message.model_validate(post(service, tools=[WEATHER]).json())
    thinking, words, first, second = whole.content
    assert (thinking.thinking, words.text, first.input, second.input) == (
        "Hm, 🦙.",
        "Let me see.",
        {"city": "Tromsø"},
        {},
    )
    assert (whole.stop_reason, whole.id[:4], first.id != second.id) == ("tool_use", "msg_", True)
    assert 0 < whole.usage.output_tokens_details.thinking_tokens < whole.usage.output_tokens
    service.is_paced = True
    assert gist(streamed(service, tools=[WEATHER])) == gist(whole)

    events = [
        TypeAdapter(MessageStreamEvent).validate_python(one)
        for one in events_of(post(service, tools=[WEATHER], stream=True))
    ]
    order = " ".join(event.type.removeprefix("content_block_") for event in events)
    assert re.fullmatch(r"message_start (start (delta )+stop ){4}message_delta message_stop", order)

    service.is_paced = False
    results = [
        {"type": "tool_result", "tool_use_id": first.id, "content": [text("Rain"), text("and wind")]},
        {"type": "tool_result", "tool_use_id": second.id, "content": "No city", "is_error": True},
    ]
    messages = [*HI, said("assistant", *whole.model_dump()["content"]), said("user", text("Thanks"), *results)]
    prompt = prompt_of(service, messages=messages, tools=[WEATHER])
    assert re.search(r"Let me see.*Tromsø.*Rain\n\nand wind.*Error: No city.*Thanks", prompt, re.DOTALL)


def test_the_fast_path_writes_the_bytes_of_the_ordinary_one(service, monkeypatch):
    service.script = f'<think>a b c</think>d "e"\u2028 f{call(json.dumps({"city": "a b c"}))}'
    service.is_paced = True

    def stream():
        return re.sub("[0-9a-f]{32}", "", post(service, tools=[WEATHER], stream=True).text)

    ordinary, chunks = [], MessageCall.chunks
    monkeypatch.setattr(MessageCall, "chunks", lambda self, update: ordinary.append(update) or chunks(self, update))
    fast = stream()
    assert len(ordinary) == 2  # the first update and the last
    monkeypatch.setattr(MessageCall, "events_from_templates", lambda self, update: None)
    assert stream() == fast


@pytest.mark.parametrize("arguments", ['{"city": Oslo}', '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', "[1]"])
def test_input_that_is_no_json_object_never_reaches_the_client(service, arguments):
    service.script = call(arguments)
    for message in (service.anthropic.messages.create(**LEAST, tools=[WEATHER]), streamed(service, tools=[WEATHER])):
        assert [block.input for block in message.content] == [{}]


def test_input_that_is_too_deep_to_be_sent_back_never_reaches_the_client(service):
    service.script, service.chunk = call('{"a": ' + "[" * 197 + "]" * 197 + "}"), 100
    assert post(service, tools=[WEATHER], max_tokens=1000).json()["content"][0]["input"] == {}


def test_eager_input_is_streamed_as_it_is_written(service):
    service.script, service.is_paced = call('{"city": "Oslo"}'), True
    for is_eager in (False, True):
        events = events_of(post(service, tools=[WEATHER | {"eager_input_streaming": is_eager}], stream=True))
        parts = [*filter(None, (event.get("delta", {}).get("partial_json") for event in events))]
        assert ("".join(parts), len(parts) > 1) == ('{"city": "Oslo"}', is_eager)


def chat_of(**fields):
    return MessagesBody.of(LEAST | fields).as_chat()


def test_thinking_can_have_a_budget_be_off_or_be_hidden_and_still_come_back(service):
    service.script = "<think>Secret.</think>Fine."
    post(service, thinking={"type": "enabled", "budget_tokens": 50})
    assert service.seen[-1].params.thinking_token_budget == 50
    assert chat_of(thinking={"type": "adaptive"})["reasoning_effort"] == "high"
    assert chat_of(output_config={"effort": "low"})["reasoning_effort"] == "low"
    assert chat_of(thinking={"type": "disabled"})["reasoning_effort"] == "none"
    assert post(service, thinking={"type": "disabled"}).json()["content"] == [text("Fine.")]

    for display, shown in (("summarized", "Secret."), ("omitted", "")):
        message = streamed(service, thinking={"type": "adaptive", "display": display})
        assert message.content[0].thinking == shown
        again = [*HI, said("assistant", *message.model_dump()["content"]), *HI]
        assert chat_of(messages=again)["messages"][1] == {
            "role": "assistant",
            "content": "Fine.",
            "reasoning": "Secret.",
        }


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ("one two three", "end_turn", None)),
        ({"stop_sequences": ["x", " thr"]}, ("one two", "stop_sequence", " thr")),
        ({"max_tokens": 1}, ("one", "max_tokens", None)),
        ({"max_tokens": 10**6}, ("one two three", "end_turn", None)),
    ],
)
def test_stop_reasons(service, fields, ending):
    service.script = "one two three"
    message = streamed(service, **fields)
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ending


def test_a_reply_may_end_with_the_context_and_a_longer_prompt_is_refused_in_anthropics_words(service):
    service.script = "one two three"

    def of_length(length):
        filler = length - post(service, COUNT, messages=[said("user", text("a"))]).json()["input_tokens"]
        return [said("user", text("a" + " a" * filler))]

    full = post(service, messages=of_length(2047)).json()
    assert (full["stop_reason"], full["usage"]["output_tokens"]) == ("model_context_window_exceeded", 1)
    for length in (2048, 5000):
        assert post(service, COUNT, messages=of_length(length)).json() == {"input_tokens": length}
        error = post(service, messages=of_length(length)).json()["error"]
        assert error == {
            "type": "invalid_request_error",
            "message": f"prompt is too long: {length} tokens > 2047 maximum",
        }
    assert post(service, messages=of_length(10**6)).json()["error"]["message"].startswith("prompt is too long: ")


def test_a_final_assistant_message_is_continued(service):
    assert prompt_of(service, messages=[*HI, said("assistant", text("The answer is"))]).endswith("\nThe answer is")
    assert prompt_of(service, messages=[*HI, {"role": "assistant", "content": ""}]) == prompt_of(service)


def test_what_claude_code_sends_hits_the_prefix_cache_and_the_usage_adds_up(smol):
    def ask(stamp, max_tokens):
        system = [text(f"x-anthropic-billing-header: cch={stamp};"), text("Be brief. " * 20)]
        system[1]["cache_control"] = {"type": "ephemeral"}
        fields = {"model": MODEL_NAME, "system": system, "messages": [*HI, said("system", text("It is late."))]}
        fields |= {"context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}
        fields |= {"betas": ["interleaved-thinking-2025-05-14"], "thinking": {"type": "enabled", "budget_tokens": 1024}}
        message = service.anthropic.beta.messages.create(**fields, max_tokens=max_tokens, metadata={"user_id": "me"})
        assert message.context_management.applied_edits == []
        return message.usage, service.anthropic.beta.messages.count_tokens(**fields).input_tokens

    with local_service(smol) as service:
        (cold, count), (warm, _) = ask(1, max_tokens=0), ask(2, max_tokens=1)
    assert (cold.input_tokens, cold.cache_read_input_tokens, cold.output_tokens) == (count, 0, 0)
    assert warm.input_tokens + warm.cache_read_input_tokens + warm.cache_creation_input_tokens == count
    assert warm.input_tokens <= 16


def test_an_output_format_is_enforced(smol):
    class Verdict(BaseModel):
        is_true: bool

    with local_service(smol) as service:
        assert type(service.anthropic.messages.parse(**LEAST, output_format=Verdict).parsed_output) is Verdict


def test_tool_choices():
    def choice(**given):
        chat = chat_of(tools=[WEATHER], tool_choice=given)
        return chat["tool_choice"], chat["parallel_tool_calls"]

    assert [choice(type=kind) for kind in ("auto", "none")] == [("auto", True), ("none", True)]
    assert choice(type="any", disable_parallel_tool_use=True) == ("required", False)
    assert choice(type="tool", name="weather")[0] == {"type": "function", "function": {"name": "weather"}}


def test_a_deferred_tool_is_offered_once_the_conversation_loads_it():
    def offered(*messages):
        tools = [WEATHER, WEATHER | {"name": "late", "defer_loading": True}]
        return [tool["function"]["name"] for tool in chat_of(tools=tools, messages=[*HI, *messages])["tools"]]

    def change(kind, **tool):
        return said("system", {"type": kind, "tool": {"type": "tool_reference"} | tool})

    found = {
        "type": "tool_result",
        "tool_use_id": "toolu_1",
        "content": [{"type": "tool_reference", "tool_name": "late"}],
    }
    assert offered() == ["weather"]
    assert offered(said("assistant", USE), said("user", found)) == ["weather", "late"]
    assert offered(change("tool_addition", name="late"), change("tool_removal", name="weather")) == ["late"]
    assert offered(change("tool_addition", type="tool_definition", definition=WEATHER | {"name": "new"}))[1] == "new"


def test_text_in_any_block_reaches_the_prompt_unless_it_is_cleared(service):
    document = {"type": "document", "title": "Otters", "source": {"type": "text", "data": "They float."}}
    found = {"type": "search_result", "title": "Seals", "source": "wiki", "content": [text("They dive.")]}
    once = said("system", text("Only now.")) | {"clear_at": "next_user_message"}
    messages = [said("user", document), said("user", found), once]
    prompt = prompt_of(service, messages=messages, tools=[WEATHER | {"input_examples": [{"city": "Lima"}]}])
    assert re.search(r"Lima.*Otters\n\nThey float.\n\nSeals \(wiki\)\n\nThey dive.*Only now", prompt, re.DOTALL)
    assert "Only now" not in prompt_of(service, messages=[*messages, said("assistant", text("Oh.")), *HI])


def test_context_management_clears_old_thinking_and_results_when_it_pays(service):
    def turn(number):
        use = USE | {"id": str(number), "name": "kept" if number == 0 else "weather", "input": {"day": f"day{number}"}}
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": f"result{number} " + "rain " * 30}
        return [*HI, said("assistant", {"type": "thinking", "thinking": f"thought{number}"}, use), said("user", result)]

    def edited(**edit):
        fields = {"messages": messages, "context_management": {"edits": [edit]}}
        applied = service.anthropic.beta.messages.create(**LEAST | fields).context_management.applied_edits
        prompt, count = service.seen[-1].prompt, post(service, COUNT, **fields).json()
        saved = sum(edit.cleared_input_tokens for edit in applied)
        assert count == {"input_tokens": len(prompt), "context_management": {"original_input_tokens": whole}}
        assert len(prompt) + saved == whole
        return applied, re.findall(r"(?:day|result)\d", service.rig.engine.tokenizer.decode(prompt))

    messages = [message for number in range(4) for message in turn(number)]
    whole = post(service, COUNT, messages=messages).json()["input_tokens"]
    clear = {"type": "clear_tool_uses_20250919", "keep": {"type": "tool_uses", "value": 1}, "exclude_tools": ["kept"]}
    assert edited(**clear)[0] == edited(**clear, trigger={"type": "tool_uses", "value": 4})[0] == []
    clear["trigger"] = {"type": "input_tokens", "value": whole - 1}
    assert edited(**clear, clear_at_least={"type": "input_tokens", "value": 999})[0] == []
    (report,), left = edited(**clear)
    assert (report.cleared_tool_uses, left) == (2, ["day0", "result0", "day1", "day2", "day3", "result3"])
    assert edited(**clear, clear_tool_inputs=True)[1] == ["day0", "result0", "day3", "result3"]

    assert edited(type="clear_thinking_20251015")[0][0].cleared_thinking_turns == 3
    keep_two = ClearThinking(type="clear_thinking_20251015", keep={"type": "thinking_turns", "value": 2})
    left, _ = keep_two.apply(chat_of(messages=messages)["messages"], len)
    assert [message["reasoning"] for message in left if "reasoning" in message] == ["thought2", "thought3"]


def test_every_field_of_the_sdk_is_declared_or_refused_or_documented_as_without_effect():
    manual = (Path(__file__).parents[2] / "docs/agents.md").read_text()
    refused, idle = (
        set(re.findall(r"`([\w.]+)`", manual[manual.index(opening) :].partition("\n\n")[0]))
        for opening in ("These get a 400 that names them", "These cannot change a reply")
    )
    fields = message_create_params.MessageCreateParamsStreaming.__annotations__.keys()
    assert fields - MessagesBody.model_fields.keys() - idle <= MessagesBody.REFUSED.keys() & refused
    assert not idle & MessagesBody.REFUSED.keys()


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": 1}]}, "messages.0.content must be"),
        ({"messages": [said("user", text("a"), {"type": "image"})]}, "messages.0.content.1: this image"),
        ({"messages": [said("user", {"type": "document", "citations": {"enabled": True}})]}, "citations"),
        ({"messages": [said("user", USE)]}, "'tool_use' block"),
        ({"messages": [said("user", None)]}, "must be a block"),
        ({"messages": [*HI, said("assistant", USE)]}, "no tool_result follows"),
        ({"messages": [*HI, said("assistant", text("a"))], "tool_choice": {"type": "any"}}, "cannot be combined"),
        ({"messages": HI * 16385}, "at most 16384"),
        ({"system": [{"type": "image"}]}, "system.0"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"tools": [{"name": ["f"], "input_schema": {}}]}, "tools.0 needs"),
        ({"tools": [WEATHER, WEATHER]}, "same name"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "other"}}, "no tool 'other'"),
        ({"thinking": {"type": "enabled"}}, "budget_tokens"),
        ({"stop_sequences": ["a"] * 33}, "stop_sequences"),
        ({"output_config": {"format": {"type": "json_schema", "schema": {"type": "strng"}}}}, "output_config.format"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"messages": [said("assistant", USE | {"input": {"a": "b" * 2**20}})]}, "content.0.input may have at most"),
        ({"messages": [said("assistant", *[USE] * 16385)]}, "at most 16384 tool_use"),
        ({"context_management": {"edits": [KEEPING_TOKENS]}}, "keep.type"),
        ({"stop": "a", "stop_sequences": ["b"]}, "only one of stop"),
        ({"structured_outputs": {"regex": "a"}}, "structured_outputs is not supported"),
        ({"response_format": {"type": "json_object"}}, "response_format is not supported"),
        ({"mcp_servers": [{}]}, "mcp_servers is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_named(service, fields, words):
    answer = post(service, **fields)
    assert (answer.status_code, answer.json()["error"]["type"]) == (400, "invalid_request_error")
    assert words in answer.json()["error"]["message"]


def shape(answer):
    body = answer.json()
    assert (body["type"], body["request_id"]) == ("error", answer.headers["request-id"])
    return answer.status_code, body["error"]["type"]


def test_errors_have_anthropics_shapes_and_statuses(service, monkeypatch):
    assert shape(post(service, model="claude")) == shape(post(service, f"{PATH}/batches")) == (404, "not_found_error")
    assert shape(service.http.get(PATH)) == (405, "invalid_request_error")
    assert shape(service.http.post(COUNT, content=b" " * (MAX_BODY_BYTES + 1))) == (413, "request_too_large")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        service.anthropic.models.retrieve("claude")
    assert [model.display_name for model in service.anthropic.models.list()] == [MODEL_NAME]
    for fault, expected in ((too_many_connections(), (529, "overloaded_error")), (KeyError(), (500, "api_error"))):
        monkeypatch.setattr(service, "submit", lambda state, fault=fault: (_ for _ in ()).throw(fault))
        assert shape(post(service)) == expected
    service.is_draining = True
    assert (shape(answer := post(service)), answer.headers["retry-after"]) == ((503, "overloaded_error"), "1")


def test_a_stream_pings_during_a_long_prefill_and_ends_with_an_error_event(service, monkeypatch):
    async def stall_and_fail(state):
        state.start()
        await asyncio.sleep(0.1)
        state.fail(ApiError(500, "the engine failed", code="engine_failed"))

    monkeypatch.setattr(generation, "KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(service, "_deliver", stall_and_fail)
    ping, *_, last = events_of(post(service, stream=True))
    assert (ping, last["error"]) == ({"type": "ping"}, {"type": "api_error", "message": "the engine failed"})
    with pytest.raises(anthropic.APIStatusError, match="the engine failed"):
        streamed(service)


def test_keys_rate_limits_metrics_and_recording_apply(smol, tmp_path):
    (keys := tmp_path / "keys.json").write_text(json.dumps({"keys": [{"key": "sk-a", "requests-per-minute": 2}]}))
    with local_service(smol, api_key_file=str(keys), record_traffic=str(tmp_path / "traffic")) as service:
        service.script = "Fine."
        assert shape(post(service)) == shape(post(service, COUNT)) == (401, "authentication_error")
        service.http.headers.update({"x-api-key": "sk-a", "authorization": "Bearer placeholder"})
        assert (
            post(service, system="Be brief.", metadata={"user_id": "me"}).is_success and post(service, COUNT).is_success
        )
        assert shape(post(service)) == (429, "rate_limit_error")
        assert re.search(r'handler="/v1/messages",.*status="2xx"} 1.0', service.http.get("/metrics").text)
    (one,) = stored(tmp_path / "traffic")
    assert one["request"]["messages"] == [{"role": "system", "content": "Be brief."}, *HI]
    assert (one["reply"]["content"], one["request"]["max_tokens"], "user" in one["request"]) == ("Fine.", 200, False)
