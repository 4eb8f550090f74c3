"""How models set their reasoning apart from their answer."""

import re
from dataclasses import dataclass, replace
from typing import Self

_TAG = re.compile(r"<[^<>]+>")


@dataclass(frozen=True)
class Reasoning:
    opener: str = "<think>"
    closer: str = "</think>"
    is_open: bool = False  # whether a reply starts inside it
    # gpt-oss writes its answer as a message of its own, which starts after the reasoning and always has a header.
    next_message: str = ""
    answer_headers: tuple[str, ...] = ()  # a grammar allows the first

    @property
    def markers(self) -> list[str]:
        """Each may be a special token."""
        text = "".join([self.opener, self.closer, self.next_message, *self.answer_headers])
        return [*dict.fromkeys([self.closer, *(_TAG.findall(text) or [self.opener])])]

    def after(self, prompt: str) -> Self | None:
        """For the reply to this prompt, whose template may have opened the reasoning, or closed it."""
        ending = prompt.rstrip()
        if ending.endswith(self.closer):
            return None
        return replace(self, is_open=self.is_open or ending.endswith(self.opener))


REASONING_PARSERS = {
    "qwen3": Reasoning(),
    "deepseek_r1": Reasoning(is_open=True),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "gemma4": Reasoning("<|channel>thought", "<channel|>"),
    "openai_gptoss": Reasoning(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        next_message="<|start|>assistant",
        answer_headers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    ),
}
# Their markers are special tokens, so without a parser nothing in the text would show where the answer begins.
_FOUND_IN_TEMPLATES = [REASONING_PARSERS[name] for name in ("gemma4", "openai_gptoss")]


def reasoning_format(parser: str | None, template: str) -> Reasoning | None:
    """The named one, or else one that the chat template writes and that cannot stay in the content."""
    if parser:
        return REASONING_PARSERS[parser]
    return next((reasoning for reasoning in _FOUND_IN_TEMPLATES if reasoning.opener in template), None)
