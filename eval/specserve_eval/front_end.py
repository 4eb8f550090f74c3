"""The server's own code for making prompts and parsing replies, without HTTP and without a loaded model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from specserve.config.limits import Limits
from specserve.engine.input_processor import InputProcessor
from specserve.engine.messages import EngineInfo, Request, Update
from specserve.models.checkpoint import Checkpoint
from specserve.server.api.calls import Call, Context
from specserve.server.api.chat import ChatCall
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.completions import CompletionCall
from specserve.server.api.schemas import CompletionBody
from specserve.server.settings import ChatSettings, ServerConfig
from specserve_eval.replies import ReasoningFilter, Reply

_GREEDY = {"temperature": 0.0, "seed": 0}
_PROMPT_END_TOKENS = 16


class FrontEnd:
    def __init__(self, checkpoint: Checkpoint, chat: ChatSettings, context: int) -> None:
        """It has no sampling defaults, since a verdict does not depend on them."""
        tokenizer = checkpoint.tokenizer
        info = EngineInfo(
            folder=checkpoint.folder,
            tokenizer=tokenizer.source,
            device="",
            limits=Limits(context, max_num_seqs=1, max_num_batched_tokens=1, block_size=1, num_blocks=context),
            num_tokens=checkpoint.num_tokens,
            eos_tokens=frozenset(checkpoint.eos_tokens()),
            sampling_defaults={},
            prefix_caching=False,
            max_draft_tokens=0,
        )
        # Two models must get the same prompts, even if midnight passes between their turns.
        self._input_processor = InputProcessor(info, tokenizer, tool_parser=chat.tool_call_parser, fixes_date=True)
        self._variables = chat.default_chat_template_kwargs
        self._context = Context(self._input_processor, checkpoint.name, ServerConfig(**vars(chat)))
        self._filter = ReasoningFilter.of(chat.reasoning_parser, tokenizer.template_text)

    def render_chat(self, messages: list[dict[str, Any]], add_generation_prompt: bool = True) -> str:
        return self._input_processor.render_chat(
            messages,
            self._variables,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )

    def exchange(self, body: Mapping[str, Any], max_tokens: int) -> "Exchange":
        """The body is that of a chat or of a completion. Raises RequestError where the server would refuse it."""
        call: Call
        if is_chat := "messages" in body:
            call = ChatCall(ChatBody.of({**body, **_GREEDY}), self._context)
        else:
            call = CompletionCall(CompletionBody.of({**body, **_GREEDY}), self._context)
        (request,), processor = call.requests, self._input_processor
        reasoning = self._filter.after(processor.tokenizer.decode(list(request.prompt[-_PROMPT_END_TOKENS:])), is_chat)
        if is_chat and call.parses_reasoning:
            reasoning = ReasoningFilter(replace(reasoning.reasoning, is_open=False), is_expected=False)
        room = processor.info.limits.max_model_len - len(request.prompt)
        call.requests[0] = replace(
            request,
            params=replace(request.params, max_tokens=min(max_tokens, room)),
            shown_tokens=request.shown_tokens | {*processor.marker_tokens(reasoning.reasoning.markers).values()},
        )
        return Exchange(call, reasoning)


class Exchange:
    """One request, and the reading of its reply."""

    def __init__(self, call: Call, reasoning: ReasoningFilter) -> None:
        self._call, self._reasoning = call, reasoning
        self.prompt = list(call.requests[0].prompt)

    def request(self) -> Request:
        """The first with each grammar may take seconds."""
        self._call.try_grammar()
        return self._call.requests[0]

    def reply(self, whole: Update) -> Reply:
        (choice,) = self._call.whole([whole])["choices"]
        message = choice.get("message") or {"content": choice["text"]}
        calls = [[call["function"]["name"], call["function"]["arguments"]] for call in message.get("tool_calls", ())]
        # A grammar leaves no room for reasoning that the server does not parse.
        text, is_free = message["content"] or "", self._call.may_write_prose
        return Reply(
            self._reasoning.answer(text) if is_free else text, whole.finish_reason == "length", calls, whole.tokens
        )
