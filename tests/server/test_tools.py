"""Tool calls and reasoning, through OpenAI's client."""

import json
import re

import jsonschema
import pytest
from openai.types.chat import ChatCompletion

from specserve.chat.tool_formats import (
    FORMATS,
    GEMMA4,
    HARMONY,
    HERMES,
    LLAMA,
    MISTRAL,
    MISTRAL_NAMED,
    PYTHONIC,
    QWEN_XML,
)
from tests.support.chat_templates import TEMPLATES
from tests.support.engines import HI, Rig
from tests.support.local_service import local_service
from tests.support.servers import MODEL_NAME
from tests.support.tiny_models import byte_level_tokenizer, save_tiny_model

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in TOOLS]
CALLS = [("weather", '{"city": "Oslo"}'), ("time", '{"city": "Lima"}')]
MARKERS = sorted({"<think>", "</think>", *(marker for style in FORMATS[:3] for marker in style.markers)})
STYLES = {style.name: style for style in (HERMES, LLAMA, MISTRAL, QWEN_XML, PYTHONIC)} | {"later": MISTRAL_NAMED}


@pytest.fixture(scope="module", params=["as text", "as special tokens"])
def rig(request, tmp_path_factory):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(MARKERS * (request.param != "as text"), special_tokens=True)
    return Rig(save_tiny_model(tmp_path_factory.mktemp("tools"), tokenizer=tokenizer, max_position_embeddings=2048))


def both_ways(service, **fields):
    """The choices of a whole reply, after checking that a stream joins up to the same."""

    def gist(choice):
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        assert len({call.id for call in choice.message.tool_calls or ()}) == len(calls)
        return getattr(choice.message, "reasoning", None), choice.message.content or "", calls, choice.finish_reason

    fields = {"model": MODEL_NAME, "messages": HI, "seed": 0, "max_tokens": 400} | fields
    whole = ChatCompletion.model_validate(service.http.post("/v1/chat/completions", json=fields).json(), strict=True)
    with service.client.chat.completions.stream(**fields) as stream:
        stream.until_done()
        assert [*map(gist, stream.current_completion_snapshot.choices)] == [*map(gist, whole.choices)]
    return [*map(gist, whole.choices)]


def allows(service, text):
    """Whether the last request's grammar does."""
    matcher = service.rig.engine.compiler.matcher(service.seen[-1].grammar).deep_copy()
    return matcher.consume_tokens(service.rig.input_processor.encode(text, False)) and matcher.is_accepting()


@pytest.mark.parametrize("style", STYLES)
def test_two_calls_come_out_the_same_in_every_chunk_size(rig, style):
    rig.input_processor.tool_format = STYLES[style]
    with local_service(rig, reasoning_parser="qwen3") as service:
        service.script = f"<think>\nHm. \n</think>\n\n{STYLES[style].write(CALLS)}"
        for service.chunk in (1, 2, 3, 7, 50, 1000):
            assert both_ways(service, tools=TOOLS, n=2) == [("Hm.", "", CALLS, "tool_calls")] * 2
        assert both_ways(service, tools=TOOLS, parallel_tool_calls=False)[0][2] == CALLS[:1]
        assert both_ways(service, tools=TOOLS, tool_choice="none")[0][2:] == ([], "stop")
        assert both_ways(service, tools=STRICT)[0][2] == CALLS
        assert allows(service, service.script)
        assert allows(service, "No call.")
        assert not allows(service, service.script.replace("Oslo", "Bonn"))
        usage = service.client.chat.completions.create(model=MODEL_NAME, messages=HI).usage
        assert usage.completion_tokens_details.reasoning_tokens == len(
            rig.input_processor.encode("<think>\nHm. \n</think>", False)
        )


@pytest.mark.parametrize("style", STYLES)
def test_a_random_model_is_held_to_a_required_or_named_call(rig, style):
    rig.input_processor.tool_format = STYLES[style]
    with local_service(rig) as service:
        for _, content, calls, ending in both_ways(
            service, tools=TOOLS, tool_choice="required", n=3, parallel_tool_calls=False
        ):
            assert (content, len(calls), ending) == ("", 1, "tool_calls")
            jsonschema.validate(json.loads(calls[0][1]), CITY)
        ((_, _, calls, _),) = both_ways(
            service, tools=TOOLS, tool_choice={"type": "function", "function": {"name": "time"}}
        )
        assert [name for name, _ in calls] == ["time"]
        assert both_ways(service, tools=TOOLS, tool_choice="required", max_tokens=8)[0][3] == "length"


def test_a_schema_applies_after_the_reasoning(rig):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": CITY}}
    with local_service(rig, reasoning_parser="deepseek_r1") as service:
        service.script = 'Any {text.</think>\n{"city": "Oslo"}'
        assert both_ways(service, response_format=form) == [("Any {text.", '{"city": "Oslo"}', [], "stop")]
        assert allows(service, service.script)
        assert not allows(service, "Hm.</think>Oslo")


@pytest.mark.parametrize("parser", ["deepseek_r1", "qwen3"])
def test_a_continued_message_is_reasoning_only_if_it_has_left_that_open(rig, parser):
    with local_service(rig, reasoning_parser=parser) as service:

        def continued(prefill):
            messages = [{"role": "user", "content": "Is <think> a tag?"}, {"role": "assistant", "content": prefill}]
            fields = {"messages": messages, "continue_final_message": True, "add_generation_prompt": False}
            message = service.http.post("/v1/chat/completions", json=fields).json()["choices"][0]["message"]
            return message.get("reasoning"), message["content"]

        service.script = " is."
        assert continued("It") == continued("<think>Hm.</think>It") == (None, " is.")
        prefilled = [*HI, {"role": "assistant", "content": "It"}]
        (block,) = service.anthropic.messages.create(model=MODEL_NAME, messages=prefilled, max_tokens=9).content
        assert block.text == " is."
        service.script = "more.</think>Yes."
        assert continued("<think>\nSome ") == ("more.", "Yes.")


def test_llama_stops_where_it_asks_for_results(tmp_path):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<|eom_id|>"], special_tokens=True)
    rig = Rig(save_tiny_model(tmp_path, tokenizer=tokenizer, max_position_embeddings=2048))
    rig.input_processor.tool_format = LLAMA
    with local_service(rig) as service:
        service.script = f"{LLAMA.write(CALLS)}<|eom_id|>A made-up result."
        assert both_ways(service, tools=TOOLS) == [(None, "", CALLS, "tool_calls")]


THOUGHT = "<|channel>thought\nHm.\n<channel|>"
ANALYSIS, FINAL = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("style", "thought", "header"), [(GEMMA4, THOUGHT, ""), (HARMONY, ANALYSIS, FINAL)], ids=["gemma4", "gpt-oss"]
)
def test_reasoning_and_calls_in_channels_are_found_from_the_template(tmp_path, style, thought, header):
    tokenizer, answer = byte_level_tokenizer(), '{"city": "Oslo"}'
    tokenizer.add_tokens(sorted({*re.findall("<.*?>", thought), *style.markers, style.hand_over}), special_tokens=True)
    tokenizer.chat_template = TEMPLATES[style.name]
    with local_service(Rig(save_tiny_model(tmp_path, tokenizer=tokenizer, max_position_embeddings=2048))) as service:
        for service.script, reasoning in ((thought + header + answer, "Hm."), (header + answer, None)):
            for fields in (
                {},
                {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": CITY}}},
            ):
                assert both_ways(service, **fields) == [(reasoning, answer, [], "stop")]
            assert allows(service, service.script)
            assert not allows(service, service.script.replace("Oslo", "Bonn"))
        call = thought + style.write(CALLS[:1])
        for tools, service.script in ((TOOLS, f"{call}{style.hand_over}A made-up result."), (STRICT, call)):
            assert both_ways(service, tools=tools) == [("Hm.", "", CALLS[:1], "tool_calls")]
        assert allows(service, call)


def test_no_reasoning_effort_beats_the_servers_default_but_not_the_requests_own_switch(tiny):
    rig = Rig(tiny, chat_template=TEMPLATES["hermes"])
    with local_service(rig, default_chat_template_kwargs={"enable_thinking": True}) as service:

        def thinks(**fields):
            tokens = service.http.post("/tokenize", json={"messages": HI, **fields}).json()["tokens"]
            return not rig.engine.tokenizer.decode(tokens).endswith("</think>")

        assert thinks()
        assert thinks(reasoning_effort="low")
        assert not thinks(reasoning_effort="none")
        assert thinks(reasoning_effort="none", chat_template_kwargs={"enable_thinking": True})


def test_a_call_and_its_result_reach_a_template_that_knows_no_tools(smol):
    question = [{"role": "user", "content": "What is the weather in Lima?"}]
    with local_service(smol) as service:
        create = service.client.chat.completions.create
        (choice,) = create(
            model=MODEL_NAME,
            messages=question,
            tools=TOOLS[:1],
            tool_choice="required",
            parallel_tool_calls=False,
            temperature=0,
        ).choices
        (call,) = choice.message.tool_calls
        assert choice.message.content is None
        jsonschema.validate(json.loads(call.function.arguments), CITY)
        turns = [*question, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "42 degrees"}]
        create(model=MODEL_NAME, messages=turns, tools=TOOLS[:1], max_tokens=1)
        prompt = smol.engine.tokenizer.decode(service.seen[-1].prompt)
        assert all(part in prompt for part in ('"enum": ["Oslo", "Lima"]', call.function.arguments, "42 degrees"))
    assert smol.stats().accepted["grammar", 0] > 0
