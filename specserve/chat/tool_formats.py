"""How each family of models writes tool calls."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class ToolFormat:
    """Calls read: start, head, arguments, tail, between, head, arguments, tail, end."""

    opener: str  # the marker that announces calls
    start: str
    head: str  # with %s for the function's name
    tail: str
    between: str
    end: str
    closer: str = ""
    has_bare_calls: bool = False  # whether a reply may open with a call, and no marker
    has_short_ids: bool = False  # Mistral's templates insist on nine letters and digits

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opener, self.closer, ARGUMENTS_MARKER) if marker]

    def write(self, calls: Sequence[tuple[str, str]]) -> str:
        written = (self.head % name + arguments + self.tail for name, arguments in calls)
        return self.start + self.between.join(written) + self.end


ARGUMENTS_MARKER = "[ARGS]"
_HEAD = '{"name": "%s", "arguments": '
HERMES = ToolFormat(
    "<tool_call>", "<tool_call>\n", _HEAD, "}", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>", "</tool_call>"
)
LLAMA = ToolFormat("<|python_tag|>", "", '{"name": "%s", "parameters": ', "}", "; ", "", has_bare_calls=True)
MISTRAL = ToolFormat("[TOOL_CALLS]", "[TOOL_CALLS][", _HEAD, "}", ", ", "]", has_short_ids=True)
_LATER_MISTRAL = replace(MISTRAL, start="[TOOL_CALLS]", head="%s[ARGS]", tail="", between="[TOOL_CALLS]", end="")
TOOL_PARSERS = {"hermes": HERMES, "llama3_json": LLAMA, "llama4_json": LLAMA, "mistral": MISTRAL}


def tool_format(parser: str | None, template: str) -> ToolFormat:
    """The named one, or else the one that the chat template writes."""
    found = MISTRAL if MISTRAL.opener in template else LLAMA if "ipython" in template else HERMES
    style = TOOL_PARSERS[parser] if parser else HERMES if HERMES.opener in template else found
    if style is MISTRAL and ARGUMENTS_MARKER in template:
        return _LATER_MISTRAL
    return replace(style, start="[TOOL_CALLS] [") if style is MISTRAL and "[TOOL_CALLS] [" in template else style
