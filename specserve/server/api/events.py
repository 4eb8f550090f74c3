"""Server-sent events: the ordinary writer, and templates for the events that differ only in their text."""

import secrets
from collections.abc import Iterable, Iterator
from json.encoder import encode_basestring_ascii
from typing import Any

from specserve.server.http.json_writer import json_pieces

TEXT_SLOT = secrets.token_hex(16)  # no client can know it, so no other part of an event holds it


def event_pieces(values: Iterable[dict[str, Any]]) -> Iterator[str]:
    for value in values:
        yield f"event: {value['type']}\ndata: " if "type" in value else "data: "
        yield from json_pieces(value)
        yield "\n\n"


class EventTemplate:
    """An event that the ordinary writer has written once, with `TEXT_SLOT` wherever its text goes."""

    def __init__(self, value: dict[str, Any]) -> None:
        self._parts = "".join(event_pieces([value])).split(f'"{TEXT_SLOT}"')

    def fill(self, text: str) -> bytes:
        return encode_basestring_ascii(text).join(self._parts).encode()
