"""Anthropic's /v1/messages: a chat that is told in content blocks."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from specserve.chat.reply_parser import ReplyPart
from specserve.engine.messages import Update
from specserve.errors import ContextError, RequestError
from specserve.server.api.arguments import arguments_object
from specserve.server.api.calls import Context, Json
from specserve.server.api.chat import ChatCall
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.events import TEXT_SLOT, EventTemplate, event_pieces
from specserve.server.api.message_blocks import signature
from specserve.server.api.message_schemas import CountTokensBody, MessagesBody
from specserve.server.api.token_counts import count_tokens, count_up_to
from specserve.server.http import anthropic_errors
from specserve.server.http.errors import ApiError

_BLOCK_TYPES = {"reasoning": "thinking", "content": "text", "name": "tool_use", "arguments": "tool_use"}
# The type of a block's deltas, and their field.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}


def _edited_chat(body: CountTokensBody, context: Context) -> tuple[ChatBody, list[Json]]:
    """With the reports of the edits that `context_management` has made."""
    fields, applied = body.as_chat(), list[Json]()

    def count(messages: list[Json]) -> int:
        return count_tokens(ChatBody.of(fields | {"messages": messages}), context, "messages")

    if body.context_management:
        fields["messages"], applied = body.context_management.apply(fields["messages"], count)
    return ChatBody.of(fields), applied


def count_message_tokens(body: CountTokensBody, context: Context) -> Json:
    chat, applied = _edited_chat(body, context)
    count = count_tokens(chat, context, "messages")
    original = count + sum(edit["cleared_input_tokens"] for edit in applied)
    unedited = {"context_management": {"original_input_tokens": original}} if body.context_management else {}
    return {"input_tokens": count, **unedited}


@dataclass
class _Block:
    start: Json  # as its first event shows it
    is_held: bool  # whether its text is sent only at its end
    texts: list[str] = field(default_factory=list)
    template: EventTemplate | None = None

    def take(self, text: str) -> str:
        """Returns what to send now. An empty delta still shows the client that the reply goes on."""
        self.texts.append(text)
        return "" if self.is_held else text

    def whole(self) -> Json:
        kind, text = self.start["type"], "".join(self.texts)
        if kind == "tool_use":
            return self.start | {"input": arguments_object(text)}
        if kind == "text":
            return self.start | {"text": text}
        if self.is_held:
            return self.start | {"signature": signature(text)}
        return self.start | {"thinking": text, "signature": signature()}


class MessageCall(ChatCall):
    ID_PREFIX, STREAM_END, KEEP_ALIVE = "msg_", b"", b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, body: MessagesBody, context: Context) -> None:
        self._max_tokens, self._context_length = body.max_tokens, context.input_processor.info.limits.max_model_len
        chat, applied = _edited_chat(body, context)
        try:
            super().__init__(chat, context)
        except ContextError as error:
            if error.param != "messages":
                raise
            count, most = count_up_to(chat, context, 2 * self._context_length), self._context_length - 1
            if count <= most:
                raise
            # Agents compact their conversation when they read these words.
            message = f"prompt is too long: {count} tokens > {most} maximum"
            raise ApiError(400, message, "messages", "context_length_exceeded") from error
        except RequestError as error:
            raise RequestError(str(error).replace("response_format", "output_config.format"), error.param) from error
        self._grammar_param = "tools" if self._grammar_param == "tools" else "output_config.format"
        self._omits_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._eager_tools = {tool["name"] for tool in body.tools or () if tool.get("eager_input_streaming")}
        self._edits: Json = {"context_management": {"applied_edits": applied}} if body.context_management else {}
        self._blocks: list[_Block] = []

    def whole(self, updates: list[Update]) -> Json:
        *_, ending, _ = self._chunks_of_all(updates)
        content = [block.whole() for block in self._blocks]
        return {**self._message(), **ending["delta"], "content": content, **self._edits}

    def is_quick_to_write(self, update: Update) -> bool:
        """The last events may hold a whole file, as the input of a call."""
        ends_held_block = update.finish_reason and self._blocks and self._blocks[-1].is_held
        return not ends_held_block and super().is_quick_to_write(update)

    def chunks(self, update: Update) -> Iterator[Json]:
        if self._take(update)[1]:
            yield {"type": "message_start", "message": self._message()}
        for piece in self._read(update):
            yield from self._add(piece)
        if update.finish_reason:
            yield from self._close()
            yield {"type": "message_delta", "delta": self._stop(update), "usage": self._message_usage(), **self._edits}
            yield {"type": "message_stop"}

    def last_chunks(self) -> Iterator[Json]:
        return iter(())

    def failure_chunks(self, error: ApiError) -> Iterator[Json]:
        yield anthropic_errors.body(error)

    def _add_requests(self, prompts: Iterable[list[int]], param: str, *_: Any, **fields: Any) -> None:
        """Agents ask for more tokens than many models have, so the reply may end with the context, as at Anthropic."""
        (prompt,) = prompts
        room = max(1, self._context_length - len(prompt))
        super()._add_requests([prompt], param, min(self._max_tokens, room), None, **fields)

    def _text_events(self, update: Update, index: int) -> bytes:
        events = []
        for piece in self._read(update):
            if self._continues_block(piece):
                block = self._blocks[-1]
                block.template = block.template or EventTemplate(self._delta_event(TEXT_SLOT))
                events.append(block.template.fill(block.take(piece.text)))
            else:
                events.append("".join(event_pieces(self._add(piece))).encode())
        return b"".join(events)

    def _continues_block(self, piece: ReplyPart) -> bool:
        return (
            piece.kind != "name" and bool(self._blocks) and self._blocks[-1].start["type"] == _BLOCK_TYPES[piece.kind]
        )

    def _add(self, piece: ReplyPart) -> Iterator[Json]:
        if not self._continues_block(piece):
            yield from self._close()
            self._blocks.append(self._new_block(piece))
            yield self._block_event("start", content_block=self._blocks[-1].start)
        if piece.kind != "name":
            yield self._delta_event(self._blocks[-1].take(piece.text))

    def _new_block(self, piece: ReplyPart) -> _Block:
        if piece.kind == "content":
            return _Block({"type": "text", "text": ""}, is_held=False)
        if piece.kind == "reasoning":
            return _Block({"type": "thinking", "thinking": "", "signature": ""}, is_held=self._omits_thinking)
        # Clients fail on input that is not JSON, so it is checked before it is sent, unless they ask for it at once.
        start = {"type": "tool_use", "id": self._new_call(piece.text)["id"], "name": piece.text, "input": {}}
        return _Block(start, is_held=piece.text not in self._eager_tools)

    def _close(self) -> Iterator[Json]:
        if not self._blocks:
            return
        block = self._blocks[-1]
        if block.start["type"] == "thinking":
            yield self._block_event("delta", delta={"type": "signature_delta", "signature": block.whole()["signature"]})
        elif block.is_held:
            yield self._delta_event(json.dumps(block.whole()["input"], ensure_ascii=False))
        yield self._block_event("stop")

    def _delta_event(self, text: str) -> Json:
        kind, name = _DELTAS[self._blocks[-1].start["type"]]
        return self._block_event("delta", delta={"type": kind, name: text})

    def _block_event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._blocks) - 1, **fields}

    def _stop(self, update: Update) -> Json:
        if update.finish_reason == "length":
            is_full = self._generated < self._max_tokens
            return {"stop_reason": "model_context_window_exceeded" if is_full else "max_tokens", "stop_sequence": None}
        if self._ending(update)["finish_reason"] == "tool_calls":
            return {"stop_reason": "tool_use", "stop_sequence": None}
        sequence = update.stop_reason if isinstance(update.stop_reason, str) else None
        return {"stop_reason": "stop_sequence" if sequence else "end_turn", "stop_sequence": sequence}

    def _message(self) -> Json:
        return {
            **{"id": self._header["id"].replace("-", ""), "type": "message", "role": "assistant"},
            **{name: self._header[name] for name in ("model", "system_fingerprint") if name in self._header},
            **{"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._message_usage()},
        }

    def _message_usage(self) -> Json:
        """The three kinds of input tokens add up to the prompt."""
        thinking = self._token_details().get("reasoning_tokens")
        return {
            "input_tokens": self._usage_prompt_tokens - self._cached,
            "cache_read_input_tokens": self._cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self._generated,
        } | ({"output_tokens_details": {"thinking_tokens": thinking}} if thinking else {})
