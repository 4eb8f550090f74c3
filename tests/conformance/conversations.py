"""Conversations with tools, in each shape that clients send. A prompt must hold all of one, in a sensible order."""

import json
import re
from itertools import product

from specserve.errors import RequestError

_PLACE = {"type": "object", "properties": {"place": {"type": "string"}}, "required": ["place"]}
TOOLS = [
    {"type": "function", "function": {"name": "tool_one", "description": "Looks it up.", "parameters": _PLACE}},
    {"type": "function", "function": {"name": "tool_two"}},
]
_IDS = {
    "OpenAI's ids": lambda number: f"call_{number:032x}",
    "Anthropic's ids": lambda number: f"toolu_01A09q90qw90lq9178{number}",
    "Mistral's ids": lambda number: f"abcdefgh{number}",
    "no ids": lambda number: None,
}


def say(role, word):
    return {"role": role, "content": f"Word{word}"}


def _round(numbers, new_id, content=None, reasoning=None, is_reversed=False, arguments=None):
    functions = [
        {"name": f"WordName{number}", "arguments": arguments or json.dumps({"place": f"WordPlace{number}"})}
        for number in numbers
    ]
    calls = [
        {"id": new_id(number), "type": "function", "function": function}
        for number, function in zip(numbers, functions, strict=True)
    ]
    results = [say("tool", f"Result{number}") | {"tool_call_id": new_id(number)} for number in numbers]
    message = {"role": "assistant", "content": content, "reasoning": reasoning, "tool_calls": calls}
    return [message, *(reversed(results) if is_reversed else results)]


def _shapes(new_id):
    ask, answer, again = say("user", "Ask"), say("assistant", "Answer"), say("user", "Again")
    first, second = _round([1, 2], new_id, "WordText1"), _round([3, 4], new_id, "WordText3")
    yield "null content", [ask, *_round([1, 2], new_id)]
    yield "empty content", [ask, *_round([1, 2], new_id, "")]
    yield "text beside calls", [ask, *first]
    yield "reasoning", [ask, *_round([1, 2], new_id, reasoning="Hm.")]
    yield "reasoning and text", [ask, *_round([1, 2], new_id, "WordText1", reasoning="Hm.")]
    yield "two rounds", [ask, *first, *second]
    yield "two turns", [ask, *first, answer, again, *second]
    yield "a user after results", [ask, *first, again]
    yield "calls without results", [ask, first[0], again]
    yield "a result without a call", [ask, answer, first[1]]
    yield "an empty answer", [ask, *first, {"role": "assistant", "content": ""}, again]
    yield "text before calls", [ask, answer, *_round([1, 2], new_id)]
    yield "a later instruction", [ask, *first, answer, say("developer", "Later"), again]
    yield "a cut-off call", [ask, *_round([1], new_id, arguments='{"place": "WordPlace1'), again]
    yield "a list of arguments", [ask, *_round([1], new_id, arguments='["WordPlace1"]')]
    if new_id(1):
        yield "results in reverse", [ask, *_round([1, 2], new_id, is_reversed=True)]


def conversations():
    """Each with its description and its tools."""
    openings = {
        "no system message": [],
        "a system message": [say("system", "System")],
        "two instructions": [say("system", "System"), say("developer", "Developer")],
    }
    for (ids, new_id), (start, opening), tools in product(_IDS.items(), openings.items(), (TOOLS, None)):
        for shape, messages in _shapes(new_id):
            yield f"{shape}, {ids}, {start} and {'' if tools else 'no '}tools", opening + messages, tools


def check_conversations(input_processor):
    count = 0
    for description, messages, tools in conversations():
        sent = json.dumps(messages)
        try:
            prompt = input_processor.render_chat(messages, tools=tools, add_generation_prompt=True)
        except RequestError as error:
            raise AssertionError(f"with {description}: {error}") from error
        wanted = [*re.findall(r"Word\w+", sent), *(tool["function"]["name"] for tool in tools or ())]
        lost = [word for word in wanted if word not in prompt]
        assert not lost, f"with {description}, the prompt lacks {lost}"
        assert json.dumps(messages) == sent, f"with {description}, the caller's messages are changed"
        _check_order(prompt, description, has_ids=not input_processor.profile.needs.ordered_results)
        count += 1
    return f"{count} conversations with calls lose nothing"


def _check_order(prompt, description, has_ids):
    """Without ids in the prompt, only their order ties results to calls."""
    chains = [["Text1", "Place1", "Result1", "Text3", "Place3", "Result3"], ["Place1", "Place2", "Result2"]]
    for chain in [*chains, *([] if has_ids else [["Result1", "Result2"]])]:
        places = [place for word in chain if (place := prompt.find(f"Word{word}")) >= 0]
        assert places == sorted(places), f"with {description}, {chain} come in another order"
