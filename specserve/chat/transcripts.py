"""A user's sample as the tokens that a server would see, the same on any day."""

import logging
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from specserve.chat.probing import profile_of
from specserve.chat.rendering import render_conversation
from specserve.chat.tool_formats import tool_format
from specserve.errors import ConfigError, RequestError
from specserve.files.samples import Sample
from specserve.tokenizer.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Transcript(NamedTuple):
    prompt: list[int]
    reply: list[int]  # empty for a chat that has not been answered, and for a text without a completion


def transcribe(sample: Sample, tokenizer: Tokenizer, tool_parser: str | None = None) -> Transcript:
    try:
        if sample.messages:
            prompt, whole = (
                tokenizer.encode(text, add_special_tokens=False) for text in _chat_texts(sample, tokenizer, tool_parser)
            )
        else:
            prompt, whole = map(tokenizer.encode_with_one_bos, (sample.prompt, sample.text))
    except RequestError as error:
        raise ConfigError(f"{sample.place}: {error}") from error
    except TypeError as error:
        raise ConfigError(f"{sample.place} is not valid Unicode") from error
    # A token can span the border, and a template may write a finished turn differently from one that is to come.
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False)))
    return Transcript(whole[:shared], whole[shared:])


def transcribe_traffic(
    samples: Iterable[Sample], tokenizer: Tokenizer, tool_parser: str | None = None
) -> Iterator[Transcript]:
    """Leaves out what the chat template refuses, as that of another model may, since nobody can mend traffic."""
    has_warned = False
    for sample in samples:
        try:
            yield transcribe(sample, tokenizer, tool_parser)
        except ConfigError as error:
            if not has_warned:
                logger.warning("Leaving out requests that this model cannot take, such as %s", error)
            has_warned = True


def _chat_texts(sample: Sample, tokenizer: Tokenizer, tool_parser: str | None) -> tuple[str, str]:
    """Its prompt, and all of it."""
    style = tool_format(tool_parser, profile_of(tokenizer.template_for(has_tools=True)).tool_format)

    def render(messages: list[dict[str, Any]], is_prompt: bool) -> str:
        options: dict[str, Any] = {"tools": sample.tools, "add_generation_prompt": is_prompt, "fixes_date": True}
        return render_conversation(tokenizer, messages, sample.chat_template_kwargs or {}, style, **options)

    assert sample.messages
    *earlier, last = sample.messages
    if last["role"] != "assistant":
        prompt = render(sample.messages, is_prompt=True)
        return prompt, prompt
    prompt = render(earlier, is_prompt=True) if earlier else ""
    if sample.written_reply is not None:  # many templates drop the reasoning of a finished turn
        return prompt, prompt + sample.written_reply
    return prompt, render(sample.messages, is_prompt=False)
