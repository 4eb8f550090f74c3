"""The Responses API's namespaces, custom tools and tool search."""

import itertools
import json
import random
import re
import time

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from specserve.errors import RequestError
from specserve.server.api.arguments import InputReader
from specserve.server.api.lark_patterns import lark_pattern
from specserve.server.api.response_items import as_messages
from specserve.server.api.response_tools import Toolbox
from tests.support.engines import HI
from tests.support.local_service import local_service
from tests.support.servers import MODEL_NAME

FUNCTION = {"type": "function", "name": "open", "parameters": {"type": "object"}}
NOTE = {"type": "custom", "name": "note", "description": "Takes any text."}
FILES = {"type": "namespace", "name": "files", "description": "On disk.", "tools": [FUNCTION, NOTE]}
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
EDITS = r"""
start: "*** Begin" LF edit~1..2 "*** End" LF?  // a comment
?edit: "+" /[a-c"\\]{1,3}/ LF -> added
     | "-" DIGIT ["." DIGIT] LF
%import common (LF, DIGIT)
"""


def with_grammar(syntax, definition):
    return NOTE | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}


def call(name, arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def service(smol):
    with local_service(smol) as started:
        yield started


def post(service, **fields):
    return service.http.post("/v1/responses", json={"model": MODEL_NAME, "input": HI} | fields)


def last_prompt(service):
    return service.rig.engine.tokenizer.decode(service.seen[-1].prompt)


@pytest.mark.parametrize("chunk", [1, 200])
def test_calls_in_a_namespace_stream_under_their_own_names_and_can_be_sent_back(service, chunk):
    note = 'Say "hi"\n🦙'
    service.script, service.chunk = call("files__open", {"a": 1}) + call("note", {"input": note}), chunk
    service.is_paced = True
    lines = post(service, tools=[FILES], stream=True).text.splitlines()
    service.is_paced = False
    events = [TypeAdapter(ResponseStreamEvent).validate_json(line[6:]) for line in lines if line.startswith("data: ")]
    opened, noted = events[-1].response.output
    assert (opened.type, opened.namespace, opened.name, opened.arguments) == (
        "function_call",
        "files",
        "open",
        '{"a": 1}',
    )
    assert (noted.type, noted.namespace, noted.name, noted.input) == ("custom_tool_call", "files", "note", note)
    *deltas, done = (event for event in events if "custom_tool_call_input" in event.type)
    assert ("".join(event.delta for event in deltas), done.input, len(deltas) > 1) == (note, note, chunk == 1)
    assert "On disk." in last_prompt(service)

    outputs = [
        {"type": "function_call_output", "call_id": opened.call_id, "output": "Opened."},
        {
            "type": "custom_tool_call_output",
            "call_id": noted.call_id,
            "output": [{"type": "input_text", "text": "Kept."}],
        },
    ]
    post(service, tools=[FILES], input=[*HI, opened.model_dump(), noted.model_dump(), *outputs])
    assert re.search(r"Hi.*files__open.*files__note.*🦙.*Opened.*Kept", last_prompt(service), re.DOTALL)
    post(service, tools=[FILES], input=outputs, previous_response_id=events[-1].response.id)
    assert service.seen[-1].prompt == service.seen[-2].prompt


def test_tools_that_a_search_finds_can_be_called(service):
    service.script = call("tool_search", {"query": "files"})
    (search,) = Response.model_validate(post(service, tools=[SEARCH]).json()).output
    assert (search.type, search.execution, search.arguments) == ("tool_search_call", "client", {"query": "files"})
    found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [FILES]}
    service.script = call("files__open", {})
    answer = post(service, tools=[SEARCH], input=[*HI, *[search.model_dump(), found] * 2]).json()
    assert (answer["output"][0]["namespace"], last_prompt(service).count("On disk.")) == ("files", 1)


def test_of_tools_with_one_name_the_given_one_or_else_the_last_is_both_shown_and_enforced():
    given = Toolbox([FUNCTION | {"name": "note"}], [with_grammar("regex", "old")])
    assert given.enforced_tools == given.chat_tools
    loaded = Toolbox(
        [], [with_grammar("regex", "old") | {"description": "x" * 1000}] * 600 + [with_grammar("regex", "new")]
    )
    assert "new" in str(loaded.chat_tools) and "new" in str(loaded.enforced_tools)


def test_all_of_a_reply_stays_in_one_turn_ahead_of_its_results():
    def thought(*texts):
        return {"type": "reasoning", "content": [{"type": "reasoning_text", "text": text} for text in texts]}

    before, after = ({"type": None, "role": "assistant", "content": text} for text in ("Before.", "After."))
    opened = {"type": "function_call", "call_id": "1", "name": "open", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": "Opened."}
    turn, result = as_messages(None, [thought("a", "b"), before, thought("c"), opened, after, output])
    assert (turn["reasoning"], [part["text"] for part in turn["content"]]) == ("a\nb\nc", ["Before.", "After."])
    assert turn["tool_calls"][0]["id"] == result["tool_call_id"]


@pytest.mark.parametrize(
    ("syntax", "definition", "expected"),
    [
        ("regex", r'^"\d{2}"\n(yes|no)$', r'"\d{2}"\n(yes|no)'),
        ("lark", EDITS, r"\*\*\* Begin\n(.{2,4}\n){1,2}\*\*\* End\n?"),
    ],
    ids=["regex", "lark"],
)
def test_a_custom_tools_grammar_is_enforced_and_its_pattern_stays_out_of_the_prompt(
    service, syntax, definition, expected
):
    tools = [FUNCTION, with_grammar(syntax, definition)]
    answer = post(service, tools=tools, tool_choice={"type": "custom", "name": "note"}, seed=0).json()
    assert re.fullmatch(expected, answer["output"][0]["input"]), answer
    assert "(?:" not in last_prompt(service)


def words(letters, longest):
    return ("".join(word) for length in range(longest + 1) for word in itertools.product(letters, repeat=length))


def is_balanced(word):
    depths = [0, *itertools.accumulate(1 if letter == "(" else -1 for letter in word)]
    return min(depths) == depths[-1] == 0


@pytest.mark.parametrize(
    ("grammar", "letters", "belongs"),
    [
        ('start: ("(" start ")")*', "()", is_balanced),
        ('start: start "+" N | N\nN: "0".."1"', "01+", re.compile(r"[01](\+[01])*").fullmatch),
        ('start: A "b"i+\nA: "a" "a"\n%ignore " "', "abB ", re.compile(" *aa *([bB] *)+").fullmatch),
        ('start: two-as-> alias\ntwo-as: "aa"', "ab", re.compile("aa").fullmatch),
        ('start: start "c" | "a" start | "b" | start', "abc", re.compile("a*bc*").fullmatch),
        ('start.2: /a|b/ "."{2} ["a" | "b" "b"] ""', "ab.", re.compile(r"[ab]\.\.(a|bb)?").fullmatch),
    ],
)
def test_a_lark_grammar_and_its_pattern_agree_on_all_short_texts(grammar, letters, belongs):
    pattern = re.compile(lark_pattern(grammar))
    assert [word for word in words(letters, 6) if bool(pattern.fullmatch(word)) != bool(belongs(word))] == []


def test_lists_and_operators_that_are_written_as_recursion_have_no_limit():
    grammar = """
    start: sum
    sum: product | sum "+" product | sum "-" product
    product: atom | product "*" atom | product "/" atom
    atom: INT | "-" atom | "(" sum ")"
    %import common.INT
    """
    pattern = re.compile(lark_pattern(grammar))
    assert pattern.fullmatch("1+2*3-" * 20 + "-" * 20 + "(4+5)*6")
    assert not any(map(pattern.fullmatch, ("1+", "(1", "1**2")))


DOUBLING = "start: r0\n" + "".join(f"r{n}: r{n + 1} r{n + 1}\n" for n in range(60)) + 'r60: "a"'


@pytest.mark.parametrize(
    "grammar",
    [
        "",
        "start: other",
        'start: "a" start',
        'start: ("a"',
        "start: %json {}",
        'start: "a"\nstart: "b"',
        DOUBLING,
        "start: " + "(" * 9000,
        '\\"' * 60_000,
    ],
    ids=range(9),
)
def test_a_grammar_without_a_pattern_is_refused_quickly(grammar):
    started = time.process_time()
    with pytest.raises(RequestError, match="Lark grammar"):
        lark_pattern(grammar)
    assert time.process_time() - started < 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (json.dumps({"input": 'a\\"\n🦙é', "more": "x"}), 'a\\"\n🦙é'),
        ('{ "input" : "raw\nline \\d \\ud800 end"}', "raw\nline \\d \\ud800 end"),
        ('{"input": "cut off', "cut off"),
        ('{"patch": "under another name"}', "under another name"),
        ('{"a": 1, "input": "second"}', "second"),
        ('{"a": 1}', '{"a": 1}'),
    ],
)
def test_a_custom_tools_input_is_the_same_in_any_split(arguments, expected):
    dice = random.Random(0)
    for _ in range(30):
        cuts = [0, *sorted(dice.sample(range(len(arguments)), dice.randrange(len(arguments)))), len(arguments)]
        reader = InputReader()
        assert "".join(reader.feed(arguments[a:b]) for a, b in itertools.pairwise(cuts)) + reader.finish() == expected


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": [FILES | {"tools": [FILES]}]},
        {"tools": [FILES | {"tools": [None]}]},
        {"tools": [FILES, FUNCTION | {"name": "files__open"}]},
        {"tools": [FILES | {"tools": [FUNCTION | {"name": f"f{n}"} for n in range(513)]}]},
        {"tools": [with_grammar("regex", "a") | {"name": f"f{n}"} for n in range(17)]},
        {"tools": [with_grammar("regex", "(?=a)b")]},
        {"tools": [with_grammar("gbnf", "a")]},
        {"tools": [SEARCH | {"execution": "server"}]},
        {"tool_choice": {"type": "custom", "name": "absent"}},
        {"input": [{"type": "custom_tool_call", "call_id": "1", "name": "note"}]},
    ],
    ids=range(10),
)
def test_a_bad_tool_is_named(service, fields):
    assert post(service, **fields).json()["error"]["param"] in fields
