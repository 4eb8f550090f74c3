"""Writes JSON in pieces, so that a reply with a million logprobs is never held whole, as objects or as text.

Beside the usual values it takes any other iterable, which becomes a list, and a function, which becomes its result.
Either is read only when its turn comes.
"""

import json
import secrets
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

_PLACEHOLDER = secrets.token_hex(16)  # no client can know it, so no text holds it
_PIECE_CHARACTERS = 1 << 14
SLICE_BYTES = 1 << 18


def json_pieces(value: Any) -> Iterator[str]:
    yield from _fill(*_with_placeholders(value))


def next_slice(pieces: Iterator[str]) -> bytes:
    """It has less than `SLICE_BYTES` only if the pieces have run out."""
    content = bytearray()
    for piece in pieces:
        content += piece.encode()
        if len(content) >= SLICE_BYTES:
            break
    return bytes(content)


def _with_placeholders(value: Any) -> tuple[str, list[Any]]:
    deferred = []

    def defer(part: Any) -> str:
        deferred.append(part)
        return _PLACEHOLDER

    # ASCII only: some clients split events at every Unicode line break, such as U+2028 in a reply.
    return json.dumps(value, separators=(",", ":"), default=defer), deferred


def _fill(text: str, deferred: list[Any]) -> Iterator[str]:
    first, *rest = text.split(f'"{_PLACEHOLDER}"') if deferred else [text]
    yield first
    for part, following in zip(deferred, rest, strict=True):
        yield from json_pieces(part()) if callable(part) else _list_pieces(part)
        yield following


def _list_pieces(values: Iterable[Any]) -> Iterator[str]:
    remaining, count, separator = iter(values), 1, ""
    yield "["
    while some := list(islice(remaining, count)):
        text, deferred = _with_placeholders(some)
        yield from _fill(separator + text[1:-1], deferred)
        separator = ","
        count = count * 2 if len(text) < _PIECE_CHARACTERS else max(1, count // 2)
    yield "]"
