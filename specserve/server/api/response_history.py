"""A request's view of the stored responses: the conversation that it continues, and the turn that it adds."""

import re
from typing import Any

import msgspec

from specserve.errors import RequestError
from specserve.server.api.response_items import is_reference
from specserve.server.http.bodies import MAX_BODY_BYTES
from specserve.server.http.errors import ApiError
from specserve.server.http.json_body import parse_body, written_again
from specserve.server.http.json_writer import json_pieces
from specserve.server.response_store import Entry, ResponseStore, Turn

Json = dict[str, Any]


def item_id(response_id: str, number: int) -> str:
    """It names its response, so that an `item_reference` is found without an index."""
    return f"item_{response_id.removeprefix('resp-')}_{number}"


def not_stored(response_id: str) -> str:
    return f"Response with id {response_id[:100]!r} not found. It may have expired, or was not stored for this key."


class _Output(msgspec.Struct):
    output: list[msgspec.Raw]


class History:
    """With the stored turns and items written out, the input must keep to the limits of a body."""

    def __init__(self, store: ResponseStore, scope: str, previous_id: str | None, items: list[Json]) -> None:
        self._store, self._scope = store, scope
        self._previous = self._entry(previous_id).turn if previous_id else None
        earlier = self._previous.conversation() if self._previous else []
        self._num_bytes = 0
        self._count(sum(map(len, earlier)))
        self._outputs: dict[str, list[msgspec.Raw]] = {}
        self._own = [self._referred(item.get("id")) if is_reference(item) else item for item in items]
        self.items: list[Json] = items
        if earlier or self._outputs:
            self.items = parse_body(b'{"input":[%b]}' % b",".join(filter(None, [*earlier, _listed(self._own)])))[
                "input"
            ]

    def store(self, response: Json) -> bool:
        """False if it is too large."""
        written = bytearray()
        for piece in json_pieces(response):  # with its logprobs it may be far larger than any share
            written += piece.encode()
            if len(written) > min(self._store.max_bytes, MAX_BODY_BYTES):
                return False
        try:
            turn = Turn(_listed([*self._own, *map(_without_logprobs, response["output"])]), self._previous)
        except RequestError:
            return False
        return self._store.put(self._scope, response["id"], bytes(written), turn)

    def _entry(self, response_id: str) -> Entry:
        if entry := self._store.get(self._scope, response_id):
            return entry
        raise ApiError(400, not_stored(response_id), "previous_response_id", "previous_response_not_found")

    def _referred(self, reference: object) -> msgspec.Raw:
        if parts := re.fullmatch(r"item_(\w{32})_(\d{1,6})", str(reference), re.ASCII):
            response_id, number = f"resp-{parts[1]}", int(parts[2])
            if response_id not in self._outputs and (entry := self._store.get(self._scope, response_id)):
                self._outputs[response_id] = msgspec.json.decode(entry.response, type=_Output).output
            if number < len(output := self._outputs.get(response_id, [])):
                self._count(len(output[number]))
                return output[number]
        raise RequestError(f"Item with id {str(reference)[:100]!r} not found. Send the item itself.", "input")

    def _count(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > MAX_BODY_BYTES:
            raise RequestError(f"the stored conversation is larger than {MAX_BODY_BYTES} bytes; start anew", "input")


def _listed(items: list[Any]) -> bytes:
    return b",".join(
        bytes(item) if isinstance(item, msgspec.Raw) else written_again(item, "input", MAX_BODY_BYTES).encode()
        for item in items
    )


def _without_logprobs(item: Json) -> Json:
    if "content" not in item:
        return item
    return item | {"content": [{"type": part["type"], "text": part["text"]} for part in item["content"]]}
