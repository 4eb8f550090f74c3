"""The official SDKs complete a streamed tool loop with a real model behind a real server.

The first call is forced, since SmolLM2-135M does not choose to make one.
"""

import json

import anthropic

from tests.support.servers import MODEL_NAME

QUESTION = {"role": "user", "content": "What is the weather in Oslo?"}
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
ABOUT = {"name": "weather", "description": "Tells the weather in a city."}
SCHEMA = CITY | {"additionalProperties": False}


def weather(city):
    return f"It is snowing in {city}."


def test_anthropics_messages(server):
    def turn(messages, **fields):
        tools = [ABOUT | {"input_schema": SCHEMA}]
        with client.messages.stream(
            model=MODEL_NAME, messages=messages, tools=tools, max_tokens=40, extra_body={"temperature": 0}, **fields
        ) as stream:
            return "".join(stream.text_stream), stream.get_final_message()

    with anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0) as client:
        _, first = turn([QUESTION], tool_choice={"type": "tool", "name": "weather"})
        (use,) = first.content
        assert (first.stop_reason, use.name, use.input) == ("tool_use", "weather", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": use.id, "content": weather(**use.input)}
        answer, second = turn(
            [QUESTION, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        )
    assert "snow" in answer and answer == second.content[0].text
    assert second.usage.cache_read_input_tokens > first.usage.input_tokens - 16


def test_openais_responses(server):
    def turn(items, **fields):
        tools = [{"type": "function", **ABOUT, "parameters": SCHEMA}]
        with server.client.responses.stream(
            model=MODEL_NAME, input=items, tools=tools, max_output_tokens=40, temperature=0, **fields
        ) as stream:
            return stream.get_final_response()

    first = turn([QUESTION], tool_choice={"type": "function", "name": "weather"})
    (call,) = first.output
    output = {"type": "function_call_output", "call_id": call.call_id, "output": weather(**json.loads(call.arguments))}
    assert "snow" in turn([output], previous_response_id=first.id).output_text


def test_openais_chat(server):
    def turn(messages, **fields):
        tools = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA, "strict": True}}]
        with server.client.chat.completions.stream(
            model=MODEL_NAME, messages=messages, tools=tools, max_tokens=40, temperature=0, **fields
        ) as stream:
            return stream.get_final_completion().choices[0].message

    first = turn([QUESTION], tool_choice={"type": "function", "function": {"name": "weather"}})
    (call,) = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**call.function.parsed_arguments)}
    assert "snow" in turn([QUESTION, first, result]).content
