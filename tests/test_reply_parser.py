"""Replies as models really write them, which is not always as their format says."""

import random
from itertools import pairwise

import pytest

from specserve.chat.reasoning import REASONING_PARSERS, Reasoning
from specserve.chat.reply_form import Function, ReplyForm
from specserve.chat.reply_parser import ReplyParser
from specserve.chat.tool_formats import HERMES, LLAMA, MISTRAL, tool_format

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
]


def parse(style, text, cuts=()):
    parser, joined = ReplyParser(ReplyForm(Reasoning(), [Function("f")], style)), []
    chunks = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    for piece in [*(piece for chunk in chunks for piece in parser.feed(chunk, False)), *parser.feed("", True)]:
        is_more = joined and joined[-1][0] == piece.kind != "name"
        joined.append((piece.kind, (joined.pop()[1] if is_more else "") + piece.text))
    return joined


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


def test_the_format_follows_the_template_and_reasoning_the_prompt():
    found = [tool_format(None, template) for template in ("", "ipython", "[TOOL_CALLS][", "<tool_call> ipython")]
    assert found == [HERMES, LLAMA, MISTRAL, HERMES]
    qwen = REASONING_PARSERS["qwen3"]
    assert [qwen.after(prompt) for prompt in ("a:", "<think>\n", "<think></think>\n")] == [
        qwen,
        Reasoning(is_open=True),
        None,
    ]
