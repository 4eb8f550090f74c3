"""Replies as models really write them, which is not always as their format says."""

import json
import random
import time

import pytest

from specserve.chat.reasoning import CHANNELS, REASONING_PARSERS, Reasoning
from specserve.chat.reply_form import Function, ReplyForm
from specserve.chat.reply_parser import ReplyParser
from specserve.chat.tool_formats import (
    DEEPSEEK_V3,
    FORMATS,
    GEMMA4,
    HARMONY,
    HERMES,
    KIMI,
    LLAMA,
    MISTRAL,
    PHI4_MINI,
    PYTHONIC,
    QWEN_XML,
)
from tests.conformance import replies

TYPES = {"s": "string", "n": "integer", "b": "boolean", "list": "array", "maybe": ["string", "null"]}
PARAMETERS = {
    "properties": {name: {"type": kind} for name, kind in TYPES.items()} | {"ref": {"anyOf": [{"$ref": "#/$defs/s"}]}},
    "$defs": {"s": {"enum": ["1"]}},
}


def xml(**texts):
    parameters = "".join(f"<parameter={name}>\n{text}\n</parameter>\n" for name, text in texts.items())
    return f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"


def called(**arguments):
    return [("name", "f"), ("arguments", json.dumps(arguments))]


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
CALL = '{"name": "f", "arguments": {"a": "}\\"<"}}'
CALLED = [("name", "f"), ("arguments", '{"a": "}\\"<"}')]
CASES = [
    (HERMES, f"Sure. \n<tool_call>\n{CALL}\n</tool_call>\n", [("content", "Sure."), *CALLED]),
    (HERMES, f"<tool_call>{CALL}<tool_call>{CALL}</tool_call> Done. ", [*CALLED, *CALLED, ("content", "Done. ")]),
    (HERMES, '<tool_call>{"arguments": {"a": 1}, "name": "g"}', [("name", "g"), ("arguments", '{"a": 1}')]),
    (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', [("name", "f"), ("arguments", '{"a": 1}')]),
    (HERMES, '<tool_call>{"id": 7, "name": "f"}</tool_call>', [("name", "f"), ("arguments", "{}")]),
    (HERMES, '<tool_call>{"name": "f", "arguments": {"a": [1</tool_call>', [("name", "f"), ("arguments", '{"a": [1')]),
    (HERMES, f"<tool_call>{CALL}\n</tool_", CALLED),
    (HERMES, f"<tool_call>{CALL}</b>", [*CALLED, ("content", "</b>")]),
    (HERMES, "Write <tool_call> or <tool_", None),
    (HERMES, CALL, None),
    (LLAMA, f" {CALL}; {CALL.replace('arguments', 'parameters')}", CALLED * 2),
    (LLAMA, f"<|python_tag|>{CALL}", CALLED),
    (LLAMA, '{"name": "Bob", "age": 7}', None),
    (LLAMA, "<|python_tag|>print(1)", None),
    (MISTRAL, f"Well[TOOL_CALLS] [{CALL}, {CALL}]", [("content", "Well"), *CALLED, *CALLED]),
    (MISTRAL, "[TOOL_CALLS]f[ARGS]{}[TOOL_CALLS]f{}", [("name", "f"), ("arguments", "{}")] * 2),
    (HERMES, f"\n<think>\n<tool_call>{CALL}\n</think>\n\nNo", [("reasoning", f"<tool_call>{CALL}"), ("content", "No")]),
    (HERMES, "<think>Cut </thi", [("reasoning", "Cut </thi")]),
    (HERMES, " <thin", None),
    (MISTRAL, "[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{}", called()),
    (QWEN_XML, xml(s="1", n="1", b="True", maybe="None", ref="1"), called(s="1", n=1, b=True, maybe=None, ref="1")),
    (QWEN_XML, xml(n="many", list="['a', True]", other="[1]"), called(n="many", list=["a", True], other=[1])),
    (QWEN_XML, xml(s="\n a </parameter> b\n", maybe="nullable"), called(s="\n a </parameter> b\n", maybe="nullable")),
    (QWEN_XML, "So.\n<function=f><parameter=s>a</parameter></function>", [("content", "So."), *called(s="a")]),
    (QWEN_XML, f"<tool_call>{CALL}</tool_call>", CALLED),
    (QWEN_XML, "<tool_call>\n<function=f>\n<parameter=s>\nCut", [("name", "f"), ("arguments", '{"s": "Cut')]),
    (QWEN_XML, "A <function=g></function> or <tool_call> here", None),
    (GEMMA4, '<|tool_call>call:f{s:<|"|>a\\n}<|"|>, o:{k:None}}<tool_call|>', called(s="a\\n}", o={"k": None})),
    (PYTHONIC, r"""[f(s='it\'s\x41\d', t=(1, .5)), f()]""", [*called(s="it'sA\\d", t=[1, 0.5]), *called()]),
    (PYTHONIC, '<|python_tag|>[f(s="""a"b""")]', called(s='a"b')),
    (PYTHONIC, "[g(1)] is a list", None),
    (PYTHONIC, "[f] is one too", None),
    (PHI4_MINI, f"functools[{CALL}]", CALLED),
    (PHI4_MINI, "import functools; functools[0]", None),
    (KIMI, KIMI.write([("f", "{}")]).replace(":0", ":12"), called()),
    (DEEPSEEK_V3, DEEPSEEK_V3.write([("f", "{}")])[:-5], called()),
    (
        HARMONY,
        f"{ANALYSIS}<|channel|>commentary<|message|>So.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}",
        [("reasoning", "Hm."), ("content", "So."), *called()],
    ),
    (HARMONY, f"{ANALYSIS}<|channel|>final<|message|>to=f", [("reasoning", "Hm."), ("content", "to=f")]),
    (HARMONY, " the rest of an answer", None),
    (HARMONY, "<|channel|>commentary to=functions.f<|message|><|call|>", called()),
    (HARMONY, "<|channel|>final to=assistant<|message|>So.", [("content", "So.")]),
    (
        HARMONY,
        f"{ANALYSIS * 2}<|channel|>commentary<|message|>So.<|end|><|start|>assistant<|channel|>final<|message|>Yes.",
        [("reasoning", "Hm.\nHm."), ("content", "So.\nYes.")],
    ),
    (HERMES, f"<tool_call>{CALL}}}\n</tool_call>", CALLED),
    (HERMES, '<tool_call>{"name": "f", "arguments": null}<tool_call>{"name": "f", "arguments": ""}', called() * 2),
    (QWEN_XML, f"<think>Hm.\n{xml(n='1')}\n", [("reasoning", "Hm."), *called(n=1)]),
    (QWEN_XML, f"<think>A <tool_call>? {xml()} Or", [("reasoning", f"A <tool_call>? {xml()} Or")]),
    (QWEN_XML, xml(maybe="none", n="none"), called(maybe="none", n=None)),
    (QWEN_XML, xml(n="1", list="[1]", s="a").replace("\n</parameter>", ""), called(n=1, list=[1], s="a")),
    (
        QWEN_XML,
        xml(s="a\n</function>\n</tool_call>\n<parameter=n>"),
        called(s="a\n</function>\n</tool_call>\n<parameter=n>"),
    ),
]


def form_of(style, parameters=PARAMETERS, names=("f",)):
    return ReplyForm(CHANNELS if style is HARMONY else Reasoning(), [Function(n, parameters) for n in names], style)


def parse(style, text, cuts=()):
    return replies.parse(form_of(style), text, cuts)


@pytest.mark.parametrize(("style", "text", "expected"), CASES, ids=range(len(CASES)))
def test_a_reply_is_split_alike_wherever_it_is_cut(style, text, expected):
    for cuts in (range(len(text)), *([cut] for cut in range(len(text)))):
        assert parse(style, text, cuts) == (expected or [("content", text)])


def test_garbled_replies_do_not_depend_on_chunks_either():
    rng = random.Random(0)
    for _ in range(1500):
        style, text, _ = rng.choice(CASES)
        text = "".join(
            part[rng.choice([0, 0, 3, 12]) : rng.choice([None, -2, -9])] for part in (text, rng.choice(CASES)[1])
        )
        assert parse(style, text, sorted(rng.choices(range(len(text) + 1), k=9))) == parse(style, text)


@pytest.mark.parametrize("style", FORMATS, ids=lambda style: style.name)
def test_every_format_reads_what_it_writes(style):
    form = form_of(style, replies.PARAMETERS, [name for name, _ in replies.CALLS])
    text = style.write([(name, json.dumps(arguments)) for name, arguments in replies.CALLS])
    for cuts in ((), range(len(text))):
        read = [part if kind == "name" else json.loads(part) for kind, part in replies.parse(form, text, cuts)]
        assert read == [part for call in replies.CALLS for part in call]


@pytest.mark.parametrize("style", [HERMES, QWEN_XML, GEMMA4, PYTHONIC, HARMONY], ids=lambda style: style.name)
@pytest.mark.parametrize("name", ["s", "maybe", "list"])
def test_a_long_argument_is_sent_while_it_is_written(style, name):
    value = "if a < b: c\n" * 50
    text = style.write([("f", json.dumps({name: [value] if name == "list" else value}))])
    sent = "".join(part.text for part in ReplyParser(form_of(style)).feed(text[: len(text) - 100], False))
    assert sent.count("if a < b") > 40


@pytest.mark.parametrize("style", [HERMES, QWEN_XML, GEMMA4], ids=lambda style: style.name)
def test_a_chunk_costs_no_more_after_megabytes(style):
    def seconds(length):
        parser = ReplyParser(form_of(style))
        parser.feed(style.write([("f", '{"s": "@"}')]).partition("@")[0] + "a" * length, False)
        start = time.process_time()
        for _ in range(3000):
            parser.feed("word", False)
        return time.process_time() - start

    assert seconds(1 << 22) < 10 * seconds(1) + 0.05


@pytest.mark.parametrize(
    "reply",
    [
        lambda size: '<tool_call>{"":[\\"' * (size // 20),
        lambda size: HERMES.write([("f", json.dumps({"s": ("a" * 99 + "\n") * (size // 10)}))]),
    ],
    ids=["calls that begin inside each other", "a file of many lines"],
)
def test_a_whole_reply_costs_in_proportion_to_its_length(reply):
    def seconds(size):
        text, start = reply(size), time.process_time()
        parse(HERMES, text)
        return time.process_time() - start

    assert seconds(200_000) < 30 * seconds(20_000) + 0.1


def test_whole_arguments_complete_a_call_that_lacks_its_last_brace():
    parser = ReplyParser(form_of(HERMES))
    parser.feed(f"<tool_call>{CALL[:-1]}</tool_call>", True)
    assert (parser.num_calls, parser.is_call_open) == (1, False)


def test_nesting_without_end_leaves_the_call_open():
    parser = ReplyParser(form_of(PYTHONIC))
    parser.feed("[f(a=" + "[" * 5000, True)
    assert parser.is_call_open


def test_reasoning_follows_the_prompt():
    qwen = REASONING_PARSERS["qwen3"]
    assert [qwen.after(prompt) for prompt in ("a:", "<think>\n", "<think></think>\n")] == [
        qwen,
        Reasoning(is_open=True),
        None,
    ]
