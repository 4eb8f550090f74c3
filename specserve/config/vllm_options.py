"""Reads the table of vLLM's options that are no settings of ours."""

import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

_TABLE = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())


class VllmOption(NamedTuple):
    name: str
    outcome: str  # ignored, refused, alias, or object: each of its keys is an option
    text: str = ""  # why it is ignored, what to do if it is refused, or the setting that it is an alias of
    kind: str = "values"  # or switches or lists
    source: str = "engine"  # or server or removed
    allowed: tuple[str, ...] = ()  # values that are not refused
    same_as: str | None = None  # a setting whose value is not refused either


def _options_of(group: dict[str, Any], outcome: str) -> Iterator[VllmOption]:
    prefix = f"{group['keys_of']}." if "keys_of" in group else ""
    text, source = group["reason" if outcome == "ignored" else "instead"], group.get("source", "engine")
    for kind in ("switches", "values", "lists"):
        for name in group.get(kind, "").split():
            allowed = tuple(group.get("unless", {}).get(name, "").split())
            yield VllmOption(prefix + name, outcome, text, kind, source, allowed, group.get("same_as"))


def listed_options() -> Iterator[VllmOption]:
    for name in _TABLE["objects"].split():
        yield VllmOption(name, "object")
    for source, aliases in _TABLE["aliases"].items():
        for name, setting in aliases.items():
            yield VllmOption(name, "alias", setting, source=source)
    for outcome in ("ignored", "refused"):
        for group in _TABLE[outcome]:
            yield from _options_of(group, outcome)


OPTIONS = {option.name: option for option in listed_options()}
# Those that are not keys of a JSON option.
FLAGS = {name: option for name, option in OPTIONS.items() if "." not in name}
SHORT_FLAGS: dict[str, str] = _TABLE["short_flags"]
# By setting and by vLLM's value.
SUBSTITUTES = {
    (setting, theirs): ours
    for setting, values in _TABLE["substitutes"].items()
    for ours, listed in values.items()
    for theirs in listed.split()
}
REPLACEABLE_TEMPLATES = [f"tool_chat_template_{name}.jinja" for name in _TABLE["templates"]["replaceable"].split()]
