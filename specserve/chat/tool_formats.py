"""How each family of models writes tool calls. The parser, the grammar and the detection all read these entries."""

# ruff: noqa: RUF001  (DeepSeek's markers have wide bars)

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from specserve.chat.argument_syntax import PYTHON, Literals, Tags

FUNCTION_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_MARKER = re.compile(r"<[^<>%]+>|\[[A-Z_]+\]")
_OBJECT_HEAD = '{"name": "%s", "arguments": '


@dataclass(frozen=True)
class ToolFormat:
    """Calls read: start, head, arguments, tail, between, head, arguments, tail, end."""

    name: str  # vLLM's, which the variants of one format share
    opener: str  # the marker that announces calls
    start: str = ""
    head: str = _OBJECT_HEAD  # with %s for the function's name
    tail: str = "}"
    between: str = ""
    end: str = ""
    syntax: Tags | Literals | None = None  # None for JSON
    before_id: str = ""  # if the model writes an id of its own after the name
    id_pattern: str = ""
    other_heads: tuple[str, ...] = ()  # what a grammar allows too
    has_bare_calls: bool = False  # whether a reply may open with a call, and no marker
    is_opener_optional: bool = False  # whether a head is a call even in the middle of a text
    has_short_ids: bool = False  # Mistral's templates insist on nine letters and digits
    is_in_channels: bool = False  # each call is a message of its own, and the last of its reply
    hand_over: str = ""  # the marker with which the model asks for the results

    @property
    def has_call_objects(self) -> bool:
        """Whether a call is one JSON object that holds its name."""
        return self.head.startswith("{")

    @cached_property
    def markers(self) -> list[str]:
        """Each may be a special token, which the parser has to see."""
        texts = [self.opener, self.start, self.head, *self.other_heads, self.before_id, self.tail, self.between]
        texts += [self.end, *(vars(self.syntax).values() if self.syntax else ())]
        texts += ["[ARGS][CALL_ID]"] if self.name == "mistral" else []  # a model may write a later generation's calls
        return [*dict.fromkeys([self.opener, *_MARKER.findall(" ".join(texts))])]

    def opening(self, name: str, arguments: str, call_id: str) -> str:
        """One call up to the end of its arguments, which are given as JSON."""
        if self.syntax:
            arguments = self.syntax.write(json.loads(arguments))
        return self.head % (name + self.before_id + call_id if self.before_id else name) + arguments

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        digits = 9 if self.has_short_ids else 1
        written = (self.opening(*call, f"{number:0{digits}}") + self.tail for number, call in enumerate(calls))
        return self.start + self.between.join(written) + self.end


HERMES = ToolFormat(
    "hermes", "<tool_call>", start="<tool_call>\n", between="\n</tool_call>\n<tool_call>\n", end="\n</tool_call>"
)
QWEN_XML = replace(
    HERMES,
    name="qwen3_coder",
    head="<function=%s>\n",
    tail="</function>",
    syntax=Tags("<parameter=", ">\n", "\n</parameter>\n"),
    is_opener_optional=True,
)
GLM = ToolFormat(
    "glm47",
    "<tool_call>",
    start="<tool_call>",
    head="%s",
    tail="</tool_call>",
    between="<tool_call>",
    syntax=Tags("<arg_key>", "</arg_key><arg_value>", "</arg_value>"),
)
_GLM_IN_LINES = replace(
    GLM, head="%s\n", between="\n<tool_call>", syntax=Tags("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")
)

LLAMA = ToolFormat(
    "llama3_json",
    "<|python_tag|>",
    head='{"name": "%s", "parameters": ',
    between="; ",
    has_bare_calls=True,
    hand_over="<|eom_id|>",
)
PYTHONIC = replace(LLAMA, name="pythonic", start="[", head="%s", tail="", between=", ", end="]", syntax=PYTHON)
PHI4_MINI = ToolFormat("phi4_mini_json", "functools[", start="functools[", between=", ", end="]")

MISTRAL = ToolFormat("mistral", "[TOOL_CALLS]", start="[TOOL_CALLS][", between=", ", end="]", has_short_ids=True)
_MISTRAL_SPACED = replace(MISTRAL, start="[TOOL_CALLS] [")
MISTRAL_NAMED = replace(MISTRAL, start="[TOOL_CALLS]", head="%s[ARGS]", tail="", between="[TOOL_CALLS]", end="")
MISTRAL_WITH_IDS = replace(MISTRAL_NAMED, before_id="[CALL_ID]", id_pattern="[a-zA-Z0-9]{9}")

GEMMA4 = ToolFormat(
    "gemma4",
    "<|tool_call>",
    start="<|tool_call>",
    head="call:%s",
    tail="<tool_call|>",
    between="<|tool_call>",
    syntax=Literals("{}", ":", ",", raw_quote='<|"|>'),
    hand_over="<|tool_response>",
)
HARMONY = ToolFormat(
    "openai",
    "<|channel|>",
    head=" to=functions.%s<|channel|>commentary json<|message|>",
    other_heads=(
        "<|channel|>commentary to=functions.%s <|constrain|>json<|message|>",
        " to=functions.%s<|channel|>commentary <|constrain|>json<|message|>",
    ),
    tail="",
    between="<|call|><|start|>assistant",
    is_in_channels=True,
    hand_over="<|call|>",
)

DEEPSEEK_V31 = ToolFormat(
    "deepseek_v31",
    "<｜tool▁calls▁begin｜>",
    start="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>%s<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    end="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    name="deepseek_v3",
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>%s\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)
KIMI = ToolFormat(
    "kimi_k2",
    "<|tool_calls_section_begin|>",
    start="<|tool_calls_section_begin|>",
    head="<|tool_call_begin|>functions.%s<|tool_call_argument_begin|>",
    before_id=":",
    id_pattern="[0-9]{1,6}",
    tail="<|tool_call_end|>",
    end="<|tool_calls_section_end|>",
)

_MAIN_FORMATS = (
    *(HERMES, LLAMA, MISTRAL, QWEN_XML, GEMMA4, HARMONY),
    *(DEEPSEEK_V3, DEEPSEEK_V31, KIMI, GLM, PYTHONIC, PHI4_MINI),
)
FORMATS = (*_MAIN_FORMATS, _MISTRAL_SPACED, MISTRAL_NAMED, MISTRAL_WITH_IDS, _GLM_IN_LINES)
TOOL_PARSERS = {style.name: style for style in _MAIN_FORMATS} | {
    "llama4_json": LLAMA,
    "qwen3_xml": QWEN_XML,
    "glm45": _GLM_IN_LINES,
}


def tool_format(parser: str | None, detected: ToolFormat | None) -> ToolFormat:
    """The named one, in the variant that the chat template writes. Without a name, the template's."""
    if parser is None:
        return detected or HERMES
    named = TOOL_PARSERS[parser]
    return detected if detected and detected.name == named.name else named
