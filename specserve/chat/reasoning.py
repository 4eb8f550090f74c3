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

    def after(self, prompt: str, prefill: str = "") -> Self | None:
        """For the reply to this prompt, which may have opened the reasoning, or closed it.

        `prefill` is the message that the prompt ends with, if the reply continues one.
        """
        ending, prefill = prompt.rstrip(), prefill.strip()
        if prefill:
            has_opened = prefill.startswith(self.opener) or ending.removesuffix(prefill).rstrip().endswith(self.opener)
            if has_opened and self.closer not in prefill:
                return replace(self, is_open=True)
            return self if self.next_message else None  # more messages may follow, with headers to remove
        if ending.endswith(self.closer):
            return None
        return replace(self, is_open=self.is_open or ending.endswith(self.opener))


THINK_TAGS = Reasoning()
GEMMA4 = Reasoning("<|channel>thought", "<channel|>")
CHANNELS = Reasoning(
    "<|channel|>analysis<|message|>",
    "<|end|>",
    next_message="<|start|>assistant",
    answer_headers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
)
REASONING_PARSERS = {
    # These differ in vLLM only in when the reasoning is open, which the end of the prompt shows.
    **dict.fromkeys(["qwen3", "deepseek_v3", "kimi_k2", "glm45", "glm47"], THINK_TAGS),
    "deepseek_r1": Reasoning(is_open=True),
    "mistral": Reasoning("[THINK]", "[/THINK]"),
    "gemma4": GEMMA4,
    "openai_gptoss": CHANNELS,
}


def reasoning_format(parser: str | None, detected: Reasoning | None) -> Reasoning | None:
    """The named one, or else the one that the chat template writes, if that cannot stay in the content."""
    if parser:
        return REASONING_PARSERS[parser]
    # Their markers are special tokens, so without a parser nothing in the text would show where the answer begins.
    return detected if detected in (GEMMA4, CHANNELS) else None
