"""A request's view of the stored responses: the conversation that it continues, and the turn that it adds."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import msgspec

from specserve.errors import RequestError
from specserve.process.abandonment import stop_if_abandoned
from specserve.server.api.response_items import is_reference
from specserve.server.api.response_schemas import ResponsesBody
from specserve.server.http.bodies import MAX_BODY_BYTES
from specserve.server.http.errors import ApiError
from specserve.server.http.json_body import parse_body, written_again
from specserve.server.http.json_writer import json_pieces
from specserve.server.response_store import ResponseStore, Turn

Json = dict[str, Any]


def item_id(response_id: str, number: int) -> str:
    """It names its response, so that an `item_reference` is found without an index."""
    return f"item_{response_id.removeprefix('resp-')}_{number}"


def not_stored(response_id: str) -> str:
    return f"Response with id {response_id[:100]!r} not found. It may have expired, or was not stored for this key."


class _Output(msgspec.Struct):
    output: list[msgspec.Raw]


def read_history(store: ResponseStore, scope: str, body: ResponsesBody) -> tuple[list[Json], Turn | None]:
    """The items of the whole conversation, within a body's limits, and the request's turn if it is to be stored."""
    items, previous_id = body.items, body.previous_response_id
    is_stored = body.may_be_recorded and store.max_bytes > 0
    if not (is_stored or body.reads_store):
        return items, None
    previous = _previous_turn(store, scope, previous_id) if previous_id else None
    earlier = previous.conversation() if previous else []
    num_bytes = sum(map(len, earlier))
    _check_length(num_bytes)
    references = _References(store, scope)
    own: list[Json | bytes] = []
    for item in items:
        if is_reference(item):
            own.append(written := references.find(item.get("id")))
            num_bytes += len(written)
            _check_length(num_bytes)
        else:
            own.append(item)
    turn = Turn(_listed(own), previous)
    if body.reads_store:
        items = parse_body(b'{"input":[%b]}' % _joined([*earlier, turn.items]))["input"]
    return items, turn if is_stored else None


def _previous_turn(store: ResponseStore, scope: str, response_id: str) -> Turn:
    if entry := store.get(scope, response_id):
        return entry.turn
    raise ApiError(400, not_stored(response_id), "previous_response_id", "previous_response_not_found")


def _check_length(num_bytes: int) -> None:
    if num_bytes > MAX_BODY_BYTES:
        raise RequestError(f"the stored conversation is larger than {MAX_BODY_BYTES} bytes; start anew", "input")


class _References:
    """Splits each stored response once, however many of its items a request names."""

    def __init__(self, store: ResponseStore, scope: str) -> None:
        self._store, self._scope = store, scope
        self._outputs: dict[str, list[msgspec.Raw]] = {}

    def find(self, reference: object) -> bytes:
        stop_if_abandoned()
        if not isinstance(reference, str):
            raise RequestError("an item_reference needs an id", "input")
        if parts := re.fullmatch(r"item_(\w{32})_(\d{1,6})", reference, re.ASCII):
            response_id, number = f"resp-{parts[1]}", int(parts[2])
            if response_id not in self._outputs and (entry := self._store.get(self._scope, response_id)):
                self._outputs[response_id] = msgspec.json.decode(entry.response, type=_Output).output
            if number < len(output := self._outputs.get(response_id, [])):
                return bytes(output[number])
        raise RequestError(f"Item with id {reference[:100]!r} not found. Send the item itself.", "input")


class OpenTurn:
    """The input of a response that is to be stored, until its output is known."""

    def __init__(self, store: ResponseStore, scope: str, turn: Turn | None) -> None:
        self._store, self._scope, self._turn = store, scope, turn

    @property
    def is_kept(self) -> bool:
        return self._turn is not None

    @contextmanager
    def counted(self) -> Iterator[None]:
        """An input may be far larger than its prompt, so the limits on the queue do not bound these."""
        with self._store.reserving(self._scope, self._turn.chain_bytes if self._turn else 0) as fits:
            if not fits:
                self._turn = None
            try:
                yield
            finally:
                self._turn = None

    def store(self, response: Json) -> bool:
        """False if it is not to be kept, or too large."""
        if (turn := self._turn) is None:
            return False
        written = bytearray()
        for piece in json_pieces(response):  # with its logprobs it may be far larger than any share
            written += piece.encode()
            if len(written) > min(self._store.max_bytes, MAX_BODY_BYTES):
                return False
        output = _listed([*map(_without_logprobs, response["output"])])
        whole = Turn(_joined([turn.items, output]), turn.previous)
        return self._store.put(self._scope, response["id"], bytes(written), whole)


def _joined(parts: list[bytes]) -> bytes:
    return b",".join(filter(None, parts))


def _listed(items: list[Any]) -> bytes:
    """Those that are bytes have been written already."""
    parts: list[bytes] = []
    for is_written, run in groupby(items, lambda item: isinstance(item, bytes)):
        if is_written:
            parts += run
        else:
            parts.append(written_again(list(run), "input", MAX_BODY_BYTES)[1:-1].encode())
    return _joined(parts)


def _without_logprobs(item: Json) -> Json:
    if "content" not in item:
        return item
    return item | {"content": [{"type": part["type"], "text": part["text"]} for part in item["content"]]}
