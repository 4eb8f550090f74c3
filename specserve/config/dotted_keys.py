"""Dotted keys set one entry of a JSON setting: `speculative_config.method`. With a `+` they add to a list."""

import json
import reprlib
from contextlib import suppress
from typing import Any

from specserve.config.checks import integer, mapping
from specserve.errors import ConfigError

MAX_KEYS = 8


def typed(value: object) -> Any:
    """Text is read as JSON, or as a number with a suffix such as 8k. Other text stays as it is."""
    if value in ("True", "False"):  # as text, both would turn a template's switch on
        return value == "True"
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        with suppress(ConfigError):
            return integer("", value, 0, 2**63)
    return value


def with_entry(name: str, whole: object, path: str, value: object) -> dict[str, Any]:
    """A copy of `whole`, which is the setting `name`, with `value` at `path`: the keys after the setting's name."""
    keys = path.removesuffix("+").split(".")
    if not all(keys) or len(keys) > MAX_KEYS:
        raise ConfigError(f"{name} takes 1 to {MAX_KEYS} keys with a dot before each, got {reprlib.repr(path)}")
    result = inner = mapping(name, whole, keeps_nulls=True)
    for key in keys[:-1]:
        inner[key] = mapping(f"{key} in {name}", inner.get(key), keeps_nulls=True)
        inner = inner[key]
    earlier = inner.get(keys[-1])
    entry = str(value).split(",") if path.endswith("+") and not isinstance(value, list) else typed(value)
    if isinstance(earlier, list) and isinstance(entry, list):
        entry = earlier + entry
    elif isinstance(earlier, dict) and isinstance(entry, dict):
        entry = earlier | entry
    inner[keys[-1]] = entry
    return result
