"""How models set their reasoning apart from their answer."""

from dataclasses import dataclass, replace
from typing import Self


@dataclass(frozen=True)
class Reasoning:
    opener: str = "<think>"
    closer: str = "</think>"
    is_open: bool = False  # whether a reply starts inside it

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
}
