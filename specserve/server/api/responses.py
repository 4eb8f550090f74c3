"""/v1/responses, without state: a chat that is told in items and events."""

import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

from specserve.chat.reply_parser import ReplyPart
from specserve.engine.messages import Update
from specserve.errors import RequestError
from specserve.scheduler.score_table import ScoreTable
from specserve.server.api.calls import Context, Json
from specserve.server.api.chat import ChatCall
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.response_schemas import ResponsesBody
from specserve.server.api.truncation import truncated
from specserve.server.http.errors import ApiError
from specserve.structured_outputs import check_size
from specserve_kernels.sampling import TokenScore

_OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
_ITEM_TYPES = {"reasoning": "reasoning", "content": "message", "name": "function_call", "arguments": "function_call"}


@dataclass
class _Logprobs:
    """Several events repeat those of a whole reply, so they are kept compactly and described each time."""

    describe: Callable[[Iterable[TokenScore]], Iterator[Json]]
    scores: ScoreTable = field(default_factory=ScoreTable)

    def __iter__(self) -> Iterator[Json]:
        return self.describe(self.scores)


class ResponseCall(ChatCall):
    """An event refers to the response as it stands, so each must be written out before the next is asked for."""

    ID_PREFIX, STREAM_END = "resp", b""

    @classmethod
    def of(cls, body: ResponsesBody, context: Context) -> Self:
        try:
            return cls(body, context)
        except RequestError as error:
            error.param = _OWN_NAMES.get(error.param or "", error.param)
            raise

    def __init__(self, body: ResponsesBody, context: Context) -> None:
        chat = ChatBody.of(body.as_chat())
        super().__init__(truncated(chat, context) if body.truncation == "auto" else chat, context)
        params, self._grammar_param = self.requests[0].params, _OWN_NAMES.get(self._grammar_param, self._grammar_param)
        check_size(body.tool_choice, "tool_choice")
        self._fits_templates = False  # each event has a sequence number
        self._output: list[Json] = []
        self._pending_scores = ScoreTable()
        self._sequence_numbers = count()
        self._response: Json = {
            **{"id": self._header["id"], "object": "response", "created_at": self._header["created"]},
            **{"model": context.model_name, "status": "in_progress", "error": None, "incomplete_details": None},
            **{"output": self._output, "instructions": body.instructions, "metadata": body.metadata or {}},
            **{"temperature": params.temperature, "top_p": params.top_p, "max_output_tokens": body.max_output_tokens},
            "tools": [{"parameters": None, "strict": None, **tool} for tool in body.tools or ()],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
            "truncation": body.truncation or "disabled",
        }

    def answered_by(self, fingerprint: str | None) -> None:
        if fingerprint:
            self._response["system_fingerprint"] = fingerprint

    def whole(self, updates: list[Update]) -> Json:
        first, *later = updates
        for update in later:
            first.absorb(update)
        *_, last = self.chunks(first)
        response: Json = last["response"]
        return response

    def is_quick_to_write(self, update: Update) -> bool:
        """The first and the last events repeat the request's tools and instructions."""
        return bool(self._begun) and not update.finish_reason and super().is_quick_to_write(update)

    def chunks(self, update: Update) -> Iterator[Json]:
        if self._take(update)[1]:
            yield self._event("created", response=self._response)
            yield self._event("in_progress", response=self._response)
        self._pending_scores.extend(update.scores)
        for piece in self._read(update):
            yield from self._add(piece)
        if update.finish_reason:
            yield from self._finish(is_cut=update.finish_reason == "length")

    def last_chunks(self) -> Iterator[Json]:
        return iter(())

    def failure(self, error: ApiError) -> Json:
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._response | {"status": "failed", "error": fault})

    def _add(self, piece: ReplyPart) -> Iterator[Json]:
        if piece.kind == "name" or not self._output or self._output[-1]["type"] != _ITEM_TYPES[piece.kind]:
            yield from self._close("completed")
            yield from self._open(piece)
        item = self._output[-1]
        if piece.kind == "arguments":
            item["arguments"] += piece.text
            yield self._item_event("function_call_arguments.delta", delta=piece.text)
        elif piece.kind != "name":
            (part,), logprobs = item["content"], {}
            part["text"] += piece.text
            if "logprobs" in part:
                part["logprobs"].scores.extend(self._pending_scores)
                logprobs["logprobs"] = self._token_logprobs(self._pending_scores)
            yield self._item_event(f"{part['type']}.delta", content_index=0, delta=piece.text, **logprobs)
        self._pending_scores = ScoreTable()

    def _open(self, piece: ReplyPart) -> Iterator[Json]:
        item: Json = {"id": f"item_{uuid.uuid4().hex}", "type": _ITEM_TYPES[piece.kind], "status": "in_progress"}
        self._output.append(item)
        if piece.kind == "name":
            item.update(call_id=self._new_call(piece.text)["id"], name=piece.text, arguments="")
        else:
            item |= (
                {"content": [], "summary": []} if piece.kind == "reasoning" else {"content": [], "role": "assistant"}
            )
        yield self._event("output_item.added", output_index=len(self._output) - 1, item=item)
        if piece.kind != "name":
            text: Json = {"type": "output_text", "annotations": [], "logprobs": _Logprobs(self._token_logprobs)}
            item["content"].append(({"type": "reasoning_text"} if piece.kind == "reasoning" else text) | {"text": ""})
            yield self._item_event("content_part.added", content_index=0, part=item["content"][0])

    def _close(self, status: str) -> Iterator[Json]:
        if not self._output:
            return
        item = self._output[-1]
        item["status"] = status
        for part in item.get("content", ()):
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **whole)
            yield self._item_event("content_part.done", content_index=0, part=part)
        if "arguments" in item:
            yield self._item_event("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _finish(self, is_cut: bool) -> Iterator[Json]:
        status, usage = "incomplete" if is_cut else "completed", self._usage()
        if not self._output:
            yield from self._open(ReplyPart("content", ""))
        yield from self._close(status)
        self._response.update(
            status=status,
            completed_at=None if is_cut else int(time.time()),
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            usage={
                "input_tokens": usage["prompt_tokens"],
                "input_tokens_details": {"cached_tokens": self._cached, "cache_write_tokens": 0},
                "output_tokens": usage["completion_tokens"],
                "output_tokens_details": {"reasoning_tokens": self._token_details().get("reasoning_tokens", 0)},
                "total_tokens": usage["total_tokens"],
            },
        )
        yield self._event(status, response=self._response)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}
