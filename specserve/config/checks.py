"""Reads one setting's value, however it came: from a flag, a file or a keyword."""

import difflib
import json
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from typing import Any

from specserve.errors import ConfigError

# As in vLLM: lower case counts in thousands, upper case in 1024s.
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}
_MOST_LISTED = 200  # more names would bury the error


def integer(name: str, value: object, low: int, high: int) -> int:
    parsed = value
    if isinstance(value, str) and (match := re.fullmatch(r"(-?\d{1,20}(?:\.\d{1,9})?)([kmgtKMGT]?)", value.strip())):
        exact = Decimal(match[1]) * _SUFFIXES[match[2]]
        parsed = int(exact) if match[2] or exact == int(exact) else None
    if isinstance(parsed, bool) or not isinstance(parsed, int) or not low <= parsed <= high:
        raise ConfigError(f"{name} must be an integer from {low} to {high}, got {reprlib.repr(value)}")
    return parsed


def number(name: str, value: Any, low: float, high: float) -> float:
    try:
        if not isinstance(value, bool) and low <= (parsed := float(value)) <= high:
            return parsed
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{name} must be a number from {low:g} to {high:g}, got {reprlib.repr(value)}")


def text(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise ConfigError(f"{name} must be a non-empty string, got {reprlib.repr(value)}")
    return str(value)


def optional_text(name: str, value: object) -> str | None:
    return None if value is None else text(name, value)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, got {reprlib.repr(value)}")
    return value


def refuse_unknown(what: str, given: Iterable[object], known: Collection[str], listed: str = "") -> None:
    """`listed` says where to find the known names, if they are too many to show."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            if not listed:
                listed = f"supported: {', '.join(known)}" if len(known) <= _MOST_LISTED else "--help lists the settings"
            hint = f"did you mean {close[0]}?" if close else listed
            raise ConfigError(f"unsupported {what} {reprlib.repr(name)}; {hint}")


def refuse_blank(given: Mapping[str, Any], names: Iterable[str], where: str) -> None:
    """For settings that protect something. Left blank, as by a variable that was not set, they would be off."""
    for name in names:
        if name in given and (given[name] in (None, []) or not str(given[name]).strip()):
            raise ConfigError(f"{name.replace('_', '-')} is blank in {where}; give it a value, or remove the line")


def optional_integer(name: str, value: object, low: int, high: int) -> int | None:
    return None if value is None else integer(name, value, low, high)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    chosen = str(value).strip().lower().removeprefix("torch.")
    refuse_unknown(name, [chosen], choices)
    return chosen


def mapping(name: str, value: object, keeps_nulls: bool = False) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{name} is not valid JSON: {error}") from error
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a JSON object, got {reprlib.repr(value)}")
    return {key: entry for key, entry in (value or {}).items() if keeps_nulls or entry is not None}
