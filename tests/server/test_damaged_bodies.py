"""Whatever value stands anywhere in an agent's request, the answer is a reply or a 4xx, and never a 500."""

import copy
import random

import pytest

from tests.server.test_messages import USE, WEATHER, said, text
from tests.server.test_response_tools import EDITS, FILES, SEARCH, with_grammar
from tests.support.engines import HI
from tests.support.local_service import local_service

RESULT = [
    {"type": "tool_reference", "tool_name": "late"},
    {"type": "document", "title": "a", "source": {"type": "content", "content": [text("b")]}},
    {"type": "search_result", "title": "a", "source": "b", "content": [text("c")]},
]
MESSAGE = {
    "max_tokens": 2,
    "system": [text("a")],
    "tools": [WEATHER | {"input_examples": [{}], "allowed_callers": ["direct"]}, WEATHER | {"name": "late"}],
    "tool_choice": {"type": "auto", "name": "weather"},
    "thinking": {"type": "enabled", "budget_tokens": 1},
    "stop_sequences": ["a"],
    "messages": [
        *HI,
        said("assistant", {"type": "thinking", "thinking": "", "signature": "specserve.YQ=="}, USE),
        said("user", {"type": "tool_result", "tool_use_id": USE["id"], "content": RESULT}),
        said("system", {"type": "tool_addition", "tool": {"definition": WEATHER | {"name": "new"}}}),
    ],
}
RESPONSE = {
    "max_output_tokens": 2,
    "store": True,
    "tools": [FILES, SEARCH, with_grammar("lark", EDITS)],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "namespace", "name": "files"}]},
    "input": [
        {"type": "message", "id": "1", "role": "user", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "content": [{"text": "a"}]},
        {"type": "custom_tool_call", "call_id": "1", "namespace": "files", "name": "note", "input": "a"},
        {"type": "tool_search_call", "call_id": "2", "arguments": {}},
        {"type": "custom_tool_call_output", "call_id": "1", "output": "a"},
        {"type": "tool_search_output", "call_id": "2", "tools": [FILES]},
    ],
}
ODD_VALUES = [None, True, -1, 10**30, 0.5, "", "specserve.!", [], [None], [[]], {}, {"type": []}, [{"type": {}}]]


def places(value, path=()):
    entries = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, entry in entries:
        yield (*path, key)
        yield from places(entry, (*path, key))


@pytest.mark.parametrize(("route", "body"), [("/v1/messages", MESSAGE), ("/v1/responses", RESPONSE)], ids=["m", "r"])
def test_no_value_causes_an_internal_error(smol, route, body):
    dice = random.Random(0)
    with local_service(smol) as service:
        service.script = "a"
        assert service.http.post(route, json=body).status_code == 200
        for *path, last in places(body):
            for value in dice.sample(ODD_VALUES, 3):
                holder = damaged = copy.deepcopy(body)
                for key in path:
                    holder = holder[key]
                holder[last] = value
                assert service.http.post(route, json=damaged).status_code in (200, 400), (path, last, value)
