"""Calls as a chat template writes them must be parsed to the same calls, however the text is cut."""

import json
import random
import re
from itertools import pairwise
from os.path import commonprefix

from specserve.chat.reasoning import THINK_TAGS
from specserve.chat.reply_form import Function, ReplyForm
from specserve.chat.reply_parser import ReplyParser

_TYPES = {"path": "string", "text": "string", "digits": "string", "line": "integer", "share": "number"}
_TYPES |= {"force": "boolean", "edits": "array", "options": "object", "owner": ["string", "null"]}
PARAMETERS = {"type": "object", "properties": {name: {"type": kind} for name, kind in _TYPES.items()}}
CALLS = [
    (
        "write_file",
        {
            "path": "a b/é.py",
            "text": "  if a < b:\n\tprint(\"}]\\n\", 'x')  # 你好 </parameter> 👩‍💻\n",
            "digits": "123",
            "line": -7,
            "share": 0.25,
            "force": True,
            "edits": [{"old": "a,b", "new": ""}, [1, False]],
            "options": {"deep": {"key": "v: w"}},
            "owner": None,
        },
    ),
    ("files.list-all", {}),
]
_TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name, _ in CALLS]
_ASK = {"role": "user", "content": "Please."}


def parse(form, text, cuts=()):
    """The kind and the text of each part, with those joined that belong together."""
    parser, joined = ReplyParser(form), []
    chunks = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
    for piece in [*(piece for chunk in chunks for piece in parser.feed(chunk, False)), *parser.feed("", True)]:
        is_more = joined and joined[-1][0] == piece.kind != "name"
        joined.append((piece.kind, (joined.pop()[1] if is_more else "") + piece.text))
    return joined


def _render(input_processor, calls, content=None):
    tool_calls = [
        {"id": f"abcdefgh{number}", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls)
    ]
    messages = [_ASK, {"role": "assistant", "content": content, "tool_calls": tool_calls}]
    return input_processor.render_chat(messages, tools=_TOOLS, add_generation_prompt=False)


def _reply_in(whole, plain, style):
    """What the model would write of `whole`. A plain answer shows where that begins, and which token ends it."""
    end_token = re.search(r"<[^<>]+>|$", plain.rpartition("Answer")[2])[0]
    reply = whole[len(commonprefix([whole, plain])) :]  # noqa: RUF071  (these are no paths)
    for end in filter(None, (end_token, style.hand_over)):
        reply = reply.partition(end)[0]
    return reply


def check_calls(input_processor):
    style, generator = input_processor.tool_format, random.Random(0)
    functions = [Function(name, PARAMETERS) for name, _ in CALLS]
    form = ReplyForm(input_processor.profile.reasoning or THINK_TAGS, functions, style)
    plain = _render(input_processor, [], "Answer")
    together = [] if input_processor.profile.needs.one_call_per_message else [CALLS]
    for calls in [*([call] for call in CALLS), *together]:
        whole = _render(input_processor, [(name, json.dumps(arguments)) for name, arguments in calls])
        reply = _reply_in(whole, plain, style)
        parts = parse(form, reply)
        assert [kind for kind, _ in parts] == ["name", "arguments"] * len(calls), f"{reply!r} is read as {parts}"
        read = [(name, arguments) for (_, name), (_, arguments) in zip(parts[::2], parts[1::2], strict=True)]
        assert [(name, json.loads(text)) for name, text in read] == calls, f"{reply!r} is read as {read}"
        assert _render(input_processor, read) == whole, f"{read} gives another prompt when it is sent back"

        places = range(len(reply))
        random_cuts = (sorted(generator.sample(places, len(reply) // 4)) for _ in range(20))
        for cuts in (places, *([place] for place in places), *random_cuts):
            assert parse(form, reply, cuts) == parts, f"{reply!r} is read differently when cut at {cuts}"
    origin = "as text" if input_processor.profile.needs.calls_as_text else "by the template"
    return f"calls written {origin} are parsed as {style.name}, whole and in any split"
