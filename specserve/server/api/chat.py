"""/v1/chat/completions."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from specserve.chat.messages import content_text
from specserve.chat.reasoning import reasoning_format
from specserve.chat.reply_form import ReplyForm
from specserve.chat.reply_parser import ReplyParser, ReplyPart
from specserve.engine.messages import Update
from specserve.files.traffic import SERVER_DEFAULTS
from specserve.server.api.calls import Call, Context, Json, finite
from specserve.server.api.chat_schemas import ChatBody, Conversation
from specserve.server.api.events import TEXT_SLOT, event_pieces
from specserve.server.api.recording import Recording
from specserve_kernels.sampling import TokenScore

_RECORDED_FIELDS = {
    *("messages", "tools", "tool_choice", "parallel_tool_calls", "documents", "include_reasoning"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
}


def _own_variables(body: Conversation, context: Context) -> Json:
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    return context.input_processor.profile.with_switches(effort | (body.chat_template_kwargs or {}))


def _template_variables(body: Conversation, context: Context) -> Json:
    return context.config.default_chat_template_kwargs | _own_variables(body, context)


def render(body: Conversation, context: Context) -> str:
    return context.input_processor.render_chat(
        [message.model_dump() for message in body.messages],
        _template_variables(body, context),
        may_call=body.tool_choice != "none",
        tools=body.tools or None,
        documents=body.documents or None,
        add_generation_prompt=body.add_generation_prompt,
        continue_final_message=body.continue_final_message,
    )


@dataclass
class _Choice:
    parser: ReplyParser
    calls_sent: int = 0
    tokens_to_closer: int = 0  # of its reasoning, if it has any
    last_bytes: bytes | None = b""  # None once the closer has come


class ChatCall(Call):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, context: Context) -> None:
        input_processor, (functions, must_call), text = context.input_processor, body.functions(), render(body, context)
        prompt = input_processor.encode(text, body.add_special_tokens, param="messages")
        reasoning = reasoning_format(context.config.reasoning_parser, input_processor.profile.reasoning)
        prefill = content_text(body.messages[-1].model_dump()) if body.continue_final_message else ""
        reasoning = reasoning.after(text, prefill) if reasoning else None
        super().__init__(
            body,
            context,
            ReplyForm(reasoning, functions, input_processor.tool_format, must_call, body.may_call_several),
        )
        if functions:
            self._stop_at(self._form.style.hand_over)
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        self._add_requests([prompt], "messages", body.max_completion_tokens or body.max_tokens, None, logprobs=logprobs)
        if reasoning:
            self.requests = [input_processor.with_thinking_budget(one, reasoning) for one in self.requests]
        last = body.messages[-1]
        self._echo = last.content if body.echo and last.role == "assistant" and isinstance(last.content, str) else ""
        self._repeats_prompt |= bool(self._echo)
        self._hides_reasoning = body.include_reasoning is False
        self._is_all_content = not self._form.markers
        self._choices = defaultdict[int, _Choice](lambda: _Choice(ReplyParser(self._form)))
        if context.traffic_slot:
            describe_prompt = partial(_recorded_prompt, body, context)
            describe_reply = partial(_recorded_reply, self._form, self._hides_reasoning)
            self.recording = Recording(context.traffic_slot, body, self.requests[0], describe_prompt, describe_reply)

    def _stop_at(self, marker: str) -> None:
        """Not every checkpoint lists it among its end tokens, and the model would go on to make up the results."""
        token = self._tokenizer.token_of(marker)
        if token is not None and token not in self._input_processor.info.eos_tokens:
            self._fields["stop_token_ids"] = [*self._fields.get("stop_token_ids", ()), token]

    def _whole_choice(self, update: Update) -> Json:
        texts, functions = _joined(self._read(update))
        calls = [self._new_call(function["name"]) | {"function": function} for function in functions]
        content = self._echo + texts["content"] or (None if calls or texts["reasoning"] else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        message |= (_reasoning(texts["reasoning"]) if texts["reasoning"] else {}) | (
            {"tool_calls": calls} if calls else {}
        )
        return {"message": message, "logprobs": self._logprobs(update), **self._ending(update)}

    def _chunk_choices(self, update: Update, is_first: bool, even_if_empty: bool) -> Iterator[Json]:
        if is_first:
            yield _unfinished({"role": "assistant", "content": self._echo})
        deltas = [self._delta(piece, self._choices[update.index]) for piece in self._read(update)]
        if not deltas and (update.scores or even_if_empty):
            deltas = [{"content": ""}]
        for number, delta in enumerate(deltas):
            yield _unfinished(delta, None if number else self._logprobs(update))
        if update.finish_reason:
            yield {"delta": {}, "logprobs": None, **self._ending(update)}

    def _text_events(self, update: Update, index: int) -> bytes:
        if self._is_all_content:
            return self._text_event(index, "content", update.text) if update.text else b""
        events = []
        for piece in self._read(update):
            if piece.kind in ("content", "reasoning"):
                events.append(self._text_event(index, piece.kind, piece.text))
            else:
                choice = _unfinished(self._delta(piece, self._choices[update.index]))
                events.append("".join(event_pieces([self._choice_chunk(index, choice)])).encode())
        return b"".join(events)

    def _template_choice(self, kind: str) -> Json:
        return _unfinished(_text_delta(kind, TEXT_SLOT))

    def _read(self, update: Update) -> list[ReplyPart]:
        choice = self._choices[update.index]
        if self._form.reasoning:
            closer = self._form.reasoning.closer.encode()
            for token in update.tokens:
                if choice.last_bytes is not None:
                    seen = choice.last_bytes + self._tokenizer.token_bytes(token)
                    choice.tokens_to_closer += 1
                    choice.last_bytes = None if closer in seen else seen[-len(closer) :]
        pieces = choice.parser.feed(update.text, is_last=update.finish_reason is not None)
        return [piece for piece in pieces if not (self._hides_reasoning and piece.kind == "reasoning")]

    def _delta(self, piece: ReplyPart, choice: _Choice) -> Json:
        if piece.kind in ("content", "reasoning"):
            return _text_delta(piece.kind, piece.text)
        if piece.kind == "name":
            choice.calls_sent += 1
            call = self._new_call(piece.text)
        else:
            call = {"function": {"arguments": piece.text}}
        return {"tool_calls": [{"index": choice.calls_sent - 1, **call}]}

    def _new_call(self, name: str) -> Json:
        unique = uuid.uuid4().hex
        call_id = unique[:9] if self._form.style.has_short_ids else f"call_{unique}"
        return {"id": call_id, "type": "function", "function": {"name": name, "arguments": ""}}

    def _ending(self, update: Update) -> Json:
        return super()._ending(update) | {"finish_reason": _finish_reason(update, self._choices[update.index].parser)}

    def _token_details(self) -> Json:
        count = sum(choice.tokens_to_closer for choice in self._choices.values() if choice.parser.has_reasoned)
        return super()._token_details() | ({"reasoning_tokens": count} if self._form.reasoning else {})

    def _logprobs(self, update: Update) -> Json | None:
        return {"content": self._token_logprobs(update.scores), "refusal": None} if update.scores else None

    def _token_logprobs(self, scores: Iterable[TokenScore]) -> Iterator[Json]:
        for score in scores:
            top = [self._token(*entry) for entry in score.top]
            yield self._token(score.token, score.logprob) | {"top_logprobs": top}

    def _token(self, token: int, logprob: float) -> Json:
        raw = self._tokenizer.token_bytes(token)
        return {"token": raw.decode(errors="backslashreplace"), "logprob": finite(logprob), "bytes": list(raw)}


def _joined(pieces: Iterable[ReplyPart]) -> tuple[dict[str, str], list[Json]]:
    """A whole reply's texts by their kind, and the name and the arguments of each of its calls."""
    texts, functions = {"content": "", "reasoning": ""}, list[Json]()
    for piece in pieces:
        if piece.kind == "name":
            functions.append({"name": piece.text, "arguments": ""})
        elif piece.kind == "arguments":
            functions[-1]["arguments"] += piece.text
        else:
            texts[piece.kind] += piece.text
    return texts, functions


def _finish_reason(update: Update, parser: ReplyParser) -> str | None:
    has_called = update.finish_reason == "stop" and parser.num_calls and not parser.is_call_open
    return "tool_calls" if has_called else update.finish_reason


def _recorded_prompt(body: ChatBody, context: Context) -> Json:
    fields = body.model_dump(include=_RECORDED_FIELDS, exclude_none=True, exclude_defaults=True)
    fields["messages"] = [message | {"content": content_text(message)} for message in fields["messages"]]
    variables = _template_variables(body, context)
    # So that the gate can judge other defaults on the same requests.
    own = _own_variables(body, context).keys()
    added = {"chat_template_kwargs": variables, SERVER_DEFAULTS: sorted(variables.keys() - own)}
    return fields | {name: value for name, value in added.items() if value}


def _recorded_reply(form: ReplyForm, hides_reasoning: bool, whole: Update) -> Json:
    """It is parsed again, off the path of the stream. How a reply is cut into chunks changes nothing for the parser."""
    parser = ReplyParser(form)
    texts, functions = _joined(parser.feed(whole.text, is_last=True))
    reply: Json = {"content": texts["content"]}
    if texts["reasoning"] and not hides_reasoning:
        reply["reasoning"] = texts["reasoning"]
    if functions:
        reply["tool_calls"] = functions
    if whole.text != texts["content"] and not hides_reasoning:
        reply["text"] = whole.text
    return reply | {"finish_reason": _finish_reason(whole, parser)}


def _unfinished(delta: Json, logprobs: Json | None = None) -> Json:
    return {"delta": delta, "logprobs": logprobs, "finish_reason": None}


def _text_delta(kind: str, text: str) -> Json:
    return {"content": text} if kind == "content" else _reasoning(text)


def _reasoning(text: str) -> Json:
    """Under both of the names that clients look for."""
    return {"reasoning": text, "reasoning_content": text}
