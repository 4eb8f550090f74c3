"""How a quantization config names the modules of a model."""

import re
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from specserve.errors import CheckpointError


def spellings(module: str) -> list[str]:
    """The text part of a multimodal model has two names, and a config may use another than its tensors."""
    plain = module.replace("language_model.", "")
    nested = plain.replace("model.", "model.language_model.", 1)
    return list(dict.fromkeys([module, plain, nested, f"language_model.{plain}"]))


def pattern(name: str, text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise CheckpointError(f"{name} has the bad pattern {reprlib.repr(text)}: {error}") from error


class ModuleList:
    """An entry is a part of a module's dotted name, where `*` stands for anything, or "re:" and a regular expression.

    It covers all that is inside those modules.
    """

    def __init__(self, name: str, entries: object, also: Sequence[str] = ()) -> None:
        entries = entries or []
        if not isinstance(entries, list) or not all(isinstance(entry, str) for entry in entries):
            raise CheckpointError(f"{name} must be a list of module names, got {reprlib.repr(entries)}")
        entries = [*entries, *also]
        self._patterns = [pattern(name, entry[3:]) for entry in entries if entry.startswith("re:")]
        if parts := [re.escape(entry).replace(r"\*", ".*") for entry in entries if not entry.startswith("re:")]:
            self._patterns.append(re.compile(rf"(.*\.)?({'|'.join(parts)})(\.|$)"))

    def __contains__(self, module: str) -> bool:
        return any(match.match(spelling) for spelling in spellings(module) for match in self._patterns)


def skipped_with_head(settings: Mapping[str, Any], name: str) -> ModuleList:
    """For the formats that leave the LM head plain without listing it."""
    return ModuleList(name, settings.get(name), also=["lm_head"])
