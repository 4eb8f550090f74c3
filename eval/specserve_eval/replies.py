"""A model's reply as the gate scores it: without its reasoning."""

from dataclasses import dataclass, field, replace
from typing import Self

from specserve.chat.probing import profile_of
from specserve.chat.reasoning import REASONING_PARSERS, Reasoning
from specserve.chat.reply_form import ReplyForm
from specserve.chat.reply_parser import ReplyParser


@dataclass(frozen=True)
class Reply:
    text: str
    is_cut_off: bool = False  # by max_tokens
    calls: list[list[str]] = field(default_factory=list)  # the name and the arguments of each
    tokens: list[int] = field(default_factory=list)  # all that the model wrote


@dataclass(frozen=True)
class ReasoningFilter:
    """Without a parser the server leaves reasoning in the content. It is still no answer, so its tags are assumed."""

    reasoning: Reasoning
    is_expected: bool  # whether the settings or the template say that the model reasons
    is_certain: bool = False  # then it is expected outside chats too

    @classmethod
    def of(cls, parser: str | None, template: str) -> Self:
        found = REASONING_PARSERS[parser] if parser else profile_of(template).reasoning
        return cls(found or Reasoning(), found is not None)

    def ending_with(self, closer: str) -> Self:
        return replace(self, reasoning=replace(self.reasoning, closer=closer), is_expected=True, is_certain=True)

    def after(self, prompt: str, is_chat: bool) -> Self:
        """For the reply to this prompt. Only in a chat does a model start to reason without a tag."""
        untagged = replace(self.reasoning, is_open=False)
        reasoning = (self.reasoning if is_chat else untagged).after(prompt)
        if reasoning is None:
            return replace(self, reasoning=untagged, is_expected=False)
        return replace(
            self,
            reasoning=reasoning,
            is_expected=reasoning.is_open or self.is_certain or (self.is_expected and is_chat),
        )

    def answer(self, text: str) -> str:
        parser = ReplyParser(ReplyForm(self.reasoning))
        content = "".join(part.text for part in parser.feed(text, is_last=True) if part.kind == "content")
        if self.is_expected and not parser.has_reasoned and self.reasoning.closer in content:  # it left out the opener
            return content.partition(self.reasoning.closer)[2].lstrip()
        return content

    def is_in(self, text: str) -> bool:
        return text.lstrip().startswith(self.reasoning.opener)
