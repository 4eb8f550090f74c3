"""Parses a request's body, and checks the size of every list and map in it before anything else looks at them."""

import json
from typing import Any

from specserve.errors import RequestError
from specserve.process.abandonment import stop_if_abandoned
from specserve.sampling_params import (
    MAX_ALLOWED_TOKENS,
    MAX_BAD_WORDS,
    MAX_BIASED_TOKENS,
    MAX_STOP_STRINGS,
    MAX_STOP_TOKENS,
)

MAX_CONTAINERS = 1 << 17  # lists and objects in a body
MAX_STRINGS = 1 << 19
MAX_NUMBERS = 1 << 17  # outside the fields that list tokens. Writing them out again is slow, and holds the GIL
MAX_DEPTH = 200
MAX_MESSAGES = 16384
MAX_TOOLS = 512
MAX_PROMPT_TOKENS = 1 << 22
MAX_TOKENIZED = 1 << 20
MAX_OTHER_ENTRIES = 65536
MAX_ARGUMENT_CHARACTERS = 1 << 20  # of a call that is sent back as an object

# By path, with "*" for any place in a list.
_MAX_ENTRIES = {
    "messages": MAX_MESSAGES,
    "input": MAX_MESSAGES,
    "tools": MAX_TOOLS,
    "prompt": MAX_PROMPT_TOKENS,
    "prompt.*": MAX_PROMPT_TOKENS,
    "tokens": MAX_TOKENIZED,
    "allowed_token_ids": MAX_ALLOWED_TOKENS,
    "logit_bias": MAX_BIASED_TOKENS,
    "bad_words": MAX_BAD_WORDS,
    "stop": MAX_STOP_STRINGS,
    "stop_token_ids": MAX_STOP_TOKENS,
}
_NUMBER_TYPES = (int, float)
_LISTING_TOKENS = ("prompt", "prompt.*", "tokens", "allowed_token_ids", "logit_bias", "stop_token_ids")
_BYTES_AT_ONCE = 1 << 17  # a call into C holds the GIL, and so every stream, until it returns


def parse_body(content: bytes) -> Any:
    _count_values(content)
    try:
        # With hooks in Python the parser gives up the GIL as it goes, and can be stopped.
        body = json.loads(content.decode("utf-8-sig"), parse_int=_int, parse_float=_float, object_hook=_object)
        num_numbers = _check_sizes(body, ())
    except UnicodeError as error:
        raise RequestError(f"the body is not UTF-8: {error}") from error
    except RecursionError:
        raise _too_deep(None) from None
    except RequestError:
        raise
    except ValueError as error:
        raise RequestError(f"the body: Invalid JSON: {error}") from error
    if num_numbers > MAX_NUMBERS:
        raise RequestError(f"a body may hold at most {MAX_NUMBERS} numbers, beside its token ids and logit_bias")
    return body


def written_again(value: Any, param: str, limit: int) -> str:
    """A part of a body as JSON. Unlike `json.dumps`, this gives up the GIL as it goes, and can be stopped."""
    pieces, size = [], 0
    for piece in json.JSONEncoder(ensure_ascii=False, check_circular=False).iterencode(value):
        stop_if_abandoned()
        pieces.append(piece)
        size += len(piece)
        if size > limit:
            raise RequestError(f"{param} may have at most {limit} characters as JSON", param.partition(".")[0])
    return "".join(pieces)


def _int(text: str) -> int:
    stop_if_abandoned()
    return int(text)


def _float(text: str) -> float:
    stop_if_abandoned()
    return float(text)


def _object(fields: dict[str, Any]) -> dict[str, Any]:
    stop_if_abandoned()
    return fields


def _count_values(content: bytes) -> None:
    """Before parsing, which would take 60 bytes for each `[]` of a body that holds millions."""
    if len(content) <= 2 * MAX_CONTAINERS:
        return
    without_escapes = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    quotes = containers = 0
    for start in range(0, len(without_escapes), _BYTES_AT_ONCE):
        parts = without_escapes[start : start + _BYTES_AT_ONCE].split(b'"')
        outside_strings = b"".join(parts[quotes % 2 :: 2])
        quotes += len(parts) - 1
        containers += outside_strings.count(b"[") + outside_strings.count(b"{")
        if containers > MAX_CONTAINERS or quotes > 2 * MAX_STRINGS:
            raise RequestError(f"a body may hold at most {MAX_CONTAINERS} lists and objects, and {MAX_STRINGS} strings")


def _check_sizes(value: object, path: tuple[str, ...]) -> int:
    """Returns how many of its numbers count against `MAX_NUMBERS`."""
    if isinstance(value, str) and not value.isascii():
        value.encode()  # an escape can spell half of a surrogate pair, which is no text
    if not isinstance(value, list | dict):
        return 0
    stop_if_abandoned()
    field, place = path[0] if path else None, ".".join(path[:3])
    if len(path) >= MAX_DEPTH:
        raise _too_deep(field)
    limit = _MAX_ENTRIES.get(place, MAX_OTHER_ENTRIES)
    if len(value) > limit:
        raise RequestError(f"{'.'.join(path) or 'the body'} may have at most {limit} entries, got {len(value)}", field)
    own = nested = 0
    if isinstance(value, dict):
        "".join(value).encode()
        for name, entry in value.items():
            if type(entry) in _NUMBER_TYPES:
                own += 1
            else:
                nested += _check_sizes(entry, (*path, name[:64]))
    else:
        inner = (*path, "*")
        for entry in value:
            if type(entry) in _NUMBER_TYPES:
                own += 1
            else:
                nested += _check_sizes(entry, inner)
    return nested if place in _LISTING_TOKENS else nested + own


def _too_deep(field: str | None) -> RequestError:
    return RequestError(f"{field or 'the body'} is nested more than {MAX_DEPTH} levels deep", field)
