"""Renders conversations with a model's own tokenizer and chat template."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from specserve.chat.messages import Message
from specserve.chat.probing import profile_of, reads_documents
from specserve.chat.prompts import Tools, prompt_for
from specserve.chat.tool_formats import ToolFormat
from specserve.errors import RequestError
from specserve.tokenizer.tokenizer import Tokenizer


def render_conversation(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    variables: Mapping[str, Any],
    style: ToolFormat,
    *,
    tools: Tools = None,
    may_call: bool = True,
    fixes_date: bool = False,
    **options: Any,
) -> str:
    """`variables` are a request's own, for the template to read; `options` are for transformers."""
    template = tokenizer.template_for(bool(tools), options.get("chat_template"))
    profile = profile_of(template)
    needs, variables = profile.needs, profile.with_switches(variables)
    if options.get("documents") and not reads_documents(template, variables):
        raise RequestError("this model's chat template does not read documents; put them in a message", "documents")
    render_chat = tokenizer.render_chat_repeatably if fixes_date else tokenizer.render_chat

    def render(flat: list[Message], shown: Tools) -> str:
        return render_chat(flat, variables, keeps_nulls=needs.null_content, tools=shown, **options)

    try:
        return prompt_for(messages, tools, needs, style, render, may_call)
    except RequestError:
        if not tools or needs.tools_as_text:
            raise
    # Templates that translate schemas fail on some valid ones. The tools are then described in the text.
    options["chat_template"], as_text = template or None, replace(needs, tools_as_text=True)
    return prompt_for(messages, tools, as_text, style, lambda flat, _: render(flat, None), may_call)
