"""The API as the official client and a raw HTTP client see it."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.engines import HI, LOOP, Rig
from tests.support.servers import MODEL_NAME

GREEDY = {"model": MODEL_NAME, "temperature": 0}


def chat(server, **fields):
    return server.client.chat.completions.create(**{"messages": HI, **GREEDY, **fields})


def complete(server, **fields):
    return server.client.completions.create(**{"prompt": LOOP, **GREEDY, **fields})


def events(server, path, **body):
    response = server.http.post(path, json={**GREEDY, "stream": True, **body})
    assert response.headers["content-type"].startswith("text/event-stream")
    *data, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in data]


def test_a_chat_is_the_reply_of_the_plain_engine(server, smol_135m):
    expected = Rig(smol_135m, spec_method="none").one(HI, max_tokens=None, logprobs=2)
    body = server.http.post(
        "/v1/chat/completions", json={**GREEDY, "messages": HI, "logprobs": True, "top_logprobs": 2}
    )
    reply = ChatCompletion.model_validate(body.json(), strict=True)
    (choice,) = reply.choices
    assert (choice.message.role, choice.message.content, choice.finish_reason) == ("assistant", expected.text, "stop")
    assert [entry.logprob for entry in choice.logprobs.content] == [score.logprob for score in expected.scores]
    assert all(len(entry.top_logprobs) == 2 for entry in choice.logprobs.content)
    assert bytes(byte for entry in choice.logprobs.content[:-1] for byte in entry.bytes).decode() == expected.text
    assert reply.usage.completion_tokens == len(expected.tokens) == reply.usage.total_tokens - reply.usage.prompt_tokens
    assert reply.model == MODEL_NAME


def test_a_streamed_chat_joins_up_to_the_whole_reply(server):
    fields = {"n": 3, "temperature": 2, "seed": 4, "max_tokens": 12, "logprobs": True, "top_logprobs": 1}
    whole = chat(server, **fields)
    with server.client.chat.completions.stream(model=MODEL_NAME, messages=HI, **fields) as stream:
        stream.until_done()
        joined = stream.current_completion_snapshot
    assert len({choice.message.content for choice in whole.choices}) > 1
    for ours, theirs in zip(whole.choices, joined.choices, strict=True):
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert ours.logprobs.content == theirs.logprobs.content


@pytest.mark.parametrize("asked", [False, True])
def test_usage_comes_in_a_last_chunk_of_its_own_only_if_asked(server, asked):
    chunks = events(server, "/v1/chat/completions", messages=HI, n=2, stream_options={"include_usage": asked})
    for chunk in chunks:
        ChatCompletionChunk.model_validate(chunk, strict=True)
    assert len({chunk["id"] for chunk in chunks}) == 1
    if asked:
        last = chunks.pop()
        assert last["choices"] == []
        assert last["usage"]["total_tokens"] == chat(server, n=2).usage.total_tokens
    assert all(chunk["choices"] and chunk.get("usage", "absent") == (None if asked else "absent") for chunk in chunks)
    for index in range(2):
        own = [choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert own[0]["delta"] == {"role": "assistant", "content": ""}
        assert [choice["finish_reason"] for choice in own] == [None] * (len(own) - 1) + ["stop"]


@pytest.mark.parametrize(("stop", "text"), [("blue pink", " green "), ("blue sky", " green blue pink gray")])
def test_stop_strings_read_the_same_streamed(server, stop, text):
    fields = {"stop": [stop], "max_tokens": 4}
    assert complete(server, **fields).choices[0].text == text
    assert "".join(chunk.choices[0].text for chunk in complete(server, stream=True, **fields)) == text


def test_max_completion_tokens_caps_the_reply(server):
    reply = chat(server, max_completion_tokens=1, max_tokens=9)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (1, "length")


def test_prompts_as_text_ids_and_batches_of_either(server):
    body = server.http.post("/v1/completions", json={**GREEDY, "prompt": LOOP, "return_token_ids": True}).json()
    (choice,) = Completion.model_validate(body, strict=True).choices
    assert body["usage"]["completion_tokens"] == len(choice.token_ids) == 16
    assert complete(server, prompt=choice.prompt_token_ids).choices[0].text == choice.text
    other = complete(server, prompt="One, two,").choices[0].text
    batch = complete(server, prompt=[LOOP, "One, two,"], n=2)
    assert [(c.index, c.text) for c in batch.choices] == list(enumerate([choice.text] * 2 + [other] * 2))
    assert (batch.usage.prompt_tokens, batch.usage.completion_tokens) == (11 + 4, 4 * 16)
    assert [c.text for c in complete(server, prompt=[choice.prompt_token_ids] * 2).choices] == [choice.text] * 2


def test_a_score_only_request_returns_the_prompt_alone_also_on_a_cache_hit(server):
    text = f"{LOOP} {LOOP}"
    ids = complete(server, prompt=text, max_tokens=1, extra_body={"return_token_ids": True}).choices[0].prompt_token_ids
    replies = [complete(server, prompt=prompt, echo=True, max_tokens=0, logprobs=1) for prompt in (text, text, ids)]
    for reply in replies:
        assert reply.choices == replies[0].choices
        assert reply.usage.completion_tokens == 0
    (choice,) = replies[0].choices
    assert (choice.text, "".join(choice.logprobs.tokens), choice.finish_reason) == (text, text, "length")
    assert choice.logprobs.token_logprobs[0] is None is choice.logprobs.top_logprobs[0]
    assert all(logprob < 0 for logprob in choice.logprobs.token_logprobs[1:])


def test_echoed_logprobs_stream_as_they_read_whole_and_offsets_point_at_their_tokens(server):
    fields = {"prompt": f"é 🦙 {LOOP}", "echo": True, "logprobs": 2, "max_tokens": 9}
    (whole,) = complete(server, **fields).choices
    chunks = [chunk.choices[0] for chunk in complete(server, stream=True, **fields)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    for name in ("tokens", "token_logprobs", "top_logprobs", "text_offset"):
        assert [entry for chunk in chunks for entry in getattr(chunk.logprobs, name)] == getattr(whole.logprobs, name)
    placed = list(zip(whole.logprobs.tokens, whole.logprobs.text_offset, strict=True))
    assert any(token.startswith("bytes:\\x") for token, _ in placed)
    assert all(whole.text.startswith(token, offset) for token, offset in placed if not token.startswith("bytes:"))


def test_prompt_logprobs_as_in_vllm(server):
    (choice,) = complete(server, max_tokens=1, extra_body={"prompt_logprobs": 0}).choices
    first, *rest = choice.prompt_logprobs
    assert first is None
    assert "red" + "".join(entry["decoded_token"] for scores in rest for entry in scores.values()) == LOOP


@pytest.mark.parametrize("role", ["system", "developer", "user", "assistant", "tool"])
def test_text_parts_make_the_same_prompt_as_a_string(server, role):
    def prompt(content):
        messages = [*HI, {"role": role, "content": content, "tool_call_id": "1"}]
        return (
            chat(server, messages=messages, max_tokens=1, extra_body={"return_token_ids": True})
            .choices[0]
            .prompt_token_ids
        )

    assert prompt([{"type": "text", "text": "42"}]) == prompt("42") != prompt("")


def test_null_fields_and_unknown_ones_are_taken_as_absent(server):
    nulls = dict.fromkeys(
        ["n", "stop", "seed", "top_p", "logprobs", "logit_bias", "stream", "tools", "response_format"]
    )
    reply = chat(server, extra_body={**nulls, "user": "me", "store": False, "cache_prompt": True})
    assert reply.choices == chat(server).choices


def test_concurrent_requests_get_what_they_get_alone(server):
    def ask(seed):
        return complete(server, prompt="Once upon a time", temperature=1, seed=seed, max_tokens=8, logprobs=1).choices

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(ask, range(6))) == [ask(seed) for seed in range(6)]


def test_models(server):
    assert [(model.id, model.max_model_len) for model in server.client.models.list()] == [(MODEL_NAME, 4096)]
    assert server.client.models.retrieve(MODEL_NAME).object == "model"
    with pytest.raises(openai.NotFoundError) as refusal:
        chat(server, model="gpt-4")
    assert refusal.value.code == "model_not_found"


def test_cached_tokens_are_reported_until_the_cache_is_reset(server):
    chat(server, max_tokens=1)
    assert chat(server, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 16
    assert server.http.post("/reset_prefix_cache").status_code == 200
    assert chat(server, max_tokens=1).usage.prompt_tokens_details.cached_tokens == 0


def test_metrics_count_a_request_under_vllms_names(server):
    counters = {
        "prompt_tokens_total": 11,
        "generation_tokens_total": 16,
        "request_success_total": 1,
        "request_generation_tokens_sum": 16,
        "time_to_first_token_seconds_count": 1,
        "e2e_request_latency_seconds_count": 1,
        # One token from the prompt, then three steps that each accept four drafted tokens and add one.
        "spec_decode_num_drafts_total": 3,
        "spec_decode_num_draft_tokens_total": 12,
        "spec_decode_num_accepted_tokens_total": 12,
        "spec_decode_num_accepted_tokens_per_pos_total": 12,
        "inter_token_latency_seconds_count": 3,
        "iteration_tokens_total_sum": 11 + 15,
    }
    before = {name: server.metric(name) for name in counters}
    complete(server)
    assert {name: server.metric(name) - before[name] for name in counters} == counters
    assert server.is_idle()
    assert {(sample.labels["model_name"], sample.labels["engine"]) for sample in server.samples()} == {
        (MODEL_NAME, "0")
    }
