"""/v1/responses: a chat that is told in items and events."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Self

from specserve.chat.reply_parser import ReplyPart
from specserve.engine.messages import Update
from specserve.errors import RequestError
from specserve.scheduler.score_table import ScoreTable
from specserve.server.api.arguments import InputReader, arguments_object
from specserve.server.api.calls import Context, Json
from specserve.server.api.chat import ChatCall
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.response_history import OpenTurn, item_id, read_history
from specserve.server.api.response_items import loaded_tools
from specserve.server.api.response_schemas import ResponsesBody
from specserve.server.api.response_tools import Toolbox
from specserve.server.api.token_counts import count_tokens
from specserve.server.api.truncation import truncated
from specserve.server.http.errors import ApiError
from specserve.server.response_store import ResponseStore, Turn
from specserve.structured_outputs import check_size
from specserve_kernels.sampling import TokenScore

_OWN_NAMES = {"messages": "input", "max_tokens": "max_output_tokens", "response_format": "text"}
_FUNCTION_DEFAULTS = {"parameters": None, "strict": None}
_TEXT_ITEMS = {"reasoning": "reasoning", "content": "message"}


@contextmanager
def _own_names() -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        error.param = _OWN_NAMES.get(error.param or "", error.param)
        raise


class _ChatWithToolbox(ChatBody):
    """Its grammar follows other schemas than its prompt shows."""

    _enforced_tools: list[Json]

    def functions(self) -> Any:
        return ChatBody.functions(self.model_copy(update={"tools": self._enforced_tools}))


def _prepare(body: ResponsesBody, context: Context, store: ResponseStore) -> tuple[ChatBody, Turn | None, Toolbox]:
    check_size(body.tool_choice, "tool_choice")
    items, turn = read_history(store, context.scope, body)
    toolbox = Toolbox(body.tools or [], loaded_tools(items))
    chat = _ChatWithToolbox.of(body.as_chat(items, toolbox))
    chat._enforced_tools = toolbox.enforced_tools
    return truncated(chat, context) if body.truncation == "auto" else chat, turn, toolbox


def count_input_tokens(store: ResponseStore, body: ResponsesBody, context: Context) -> Json:
    with _own_names():
        chat, _, _ = _prepare(body, context, store)
        return {"object": "response.input_tokens", "input_tokens": count_tokens(chat, context, "input")}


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
    def of(cls, store: ResponseStore, body: ResponsesBody, context: Context) -> Self:
        with _own_names():
            return cls(store, body, context)

    def __init__(self, store: ResponseStore, body: ResponsesBody, context: Context) -> None:
        chat, turn, self._toolbox = _prepare(body, context, store)
        super().__init__(chat, context)
        self._turn = OpenTurn(store, context.scope, turn)
        params, self._grammar_param = self.requests[0].params, _OWN_NAMES.get(self._grammar_param, self._grammar_param)
        self._fits_templates = False  # each event has a sequence number
        self._output: list[Json] = []
        self._input_reader = InputReader()  # for the open call, if it is a custom tool's
        self._pending_scores = ScoreTable()
        self._sequence_numbers = count()
        self._response: Json = {
            **{"id": self._header["id"], "object": "response", "created_at": self._header["created"]},
            **{"model": context.model_name, "status": "in_progress", "error": None, "incomplete_details": None},
            **{"output": self._output, "instructions": body.instructions, "metadata": body.metadata or {}},
            **{"temperature": params.temperature, "top_p": params.top_p, "max_output_tokens": body.max_output_tokens},
            "tools": [_FUNCTION_DEFAULTS | tool if tool["type"] == "function" else tool for tool in body.tools or ()],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "previous_response_id": body.previous_response_id or None,
            "store": False,
            "truncation": body.truncation or "disabled",
        }

    def running(self) -> AbstractContextManager[None]:
        return self._turn.counted()

    def answered_by(self, fingerprint: str | None) -> None:
        if fingerprint:
            self._response["system_fingerprint"] = fingerprint

    def whole(self, updates: list[Update]) -> Json:
        *_, last = self._chunks_of_all(updates)
        response: Json = last["response"]
        return response

    def is_quick_to_write(self, update: Update) -> bool:
        """The first and the last events repeat the request's tools and instructions."""
        return bool(self._begun) and not update.finish_reason and super().is_quick_to_write(update)

    def chunks(self, update: Update) -> Iterator[Json]:
        if self._take(update)[1]:
            yield from self._start()
        self._pending_scores.extend(update.scores)
        for piece in self._read(update):
            yield from self._add(piece)
        if update.finish_reason:
            yield from self._finish(is_cut=update.finish_reason == "length")

    def last_chunks(self) -> Iterator[Json]:
        return iter(())

    def failure_chunks(self, error: ApiError) -> Iterator[Json]:
        if not self._begun:  # OpenAI's SDK takes no other event first
            yield from self._start()
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        yield self._event("failed", response=self._response | {"status": "failed", "error": fault, "store": False})

    def _start(self) -> Iterator[Json]:
        self._response["store"] = self._turn.is_kept
        yield self._event("created", response=self._response)
        yield self._event("in_progress", response=self._response)

    def _add(self, piece: ReplyPart) -> Iterator[Json]:
        is_open = bool(self._output) and self._output[-1]["type"] == _TEXT_ITEMS.get(piece.kind)
        if not (is_open or piece.kind == "arguments"):
            yield from self._close("completed")
            yield from self._open(piece)
        item = self._output[-1]
        if piece.kind == "arguments":
            yield from self._add_arguments(item, piece.text)
        elif piece.kind != "name":
            (part,), logprobs = item["content"], {}
            part["text"] += piece.text
            if "logprobs" in part:
                part["logprobs"].scores.extend(self._pending_scores)
                logprobs["logprobs"] = self._token_logprobs(self._pending_scores)
            yield self._item_event(f"{part['type']}.delta", content_index=0, delta=piece.text, **logprobs)
        self._pending_scores = ScoreTable()

    def _add_arguments(self, item: Json, text: str) -> Iterator[Json]:
        if item["type"] == "custom_tool_call":
            yield from self._add_input(item, self._input_reader.feed(text))
            return
        item["arguments"] += text
        if item["type"] == "function_call":
            yield self._item_event("function_call_arguments.delta", delta=text)

    def _add_input(self, item: Json, text: str) -> Iterator[Json]:
        if text:
            item["input"] += text
            yield self._item_event("custom_tool_call_input.delta", delta=text)

    def _call_item(self, function: str) -> Json:
        kind, name, namespace = self._toolbox.callee(function)
        item = {"type": kind, "call_id": self._new_call(function)["id"]}
        if kind == "tool_search_call":
            return item | {"execution": "client", "arguments": ""}
        self._input_reader = InputReader()
        item |= {"name": name, "input" if kind == "custom_tool_call" else "arguments": ""}
        return item | ({"namespace": namespace} if namespace else {})

    def _open(self, piece: ReplyPart) -> Iterator[Json]:
        item: Json = {"id": item_id(self._header["id"], len(self._output)), "status": "in_progress"}
        self._output.append(item)
        if piece.kind == "name":
            item |= self._call_item(piece.text)
        else:
            own: Json = {"summary": []} if piece.kind == "reasoning" else {"role": "assistant"}
            item |= {"type": _TEXT_ITEMS[piece.kind], "content": [], **own}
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
        if item["type"] == "custom_tool_call":
            yield from self._add_input(item, self._input_reader.finish())
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        elif item["type"] == "tool_search_call":
            item["arguments"] = arguments_object(item["arguments"])
        elif item["type"] == "function_call":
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
        # Before the client hears of the end, since it may continue at once.
        self._response["store"] = self._turn.store(self._response)
        yield self._event(status, response=self._response)

    def _item_event(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._sequence_numbers), **fields}
