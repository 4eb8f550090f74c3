"""Reads how `specserve compare` names a variant: `MODEL`, `MODEL,setting=value`, or settings alone."""

import os
from collections.abc import Mapping
from typing import Any

from specserve.config.checks import refuse_unknown, text
from specserve.config.engine import EngineConfig
from specserve.errors import ConfigError

Variant = str | os.PathLike[str] | Mapping[str, Any]
_SWITCHES = {"true": True, "on": True, "false": False, "off": False}


def read_variant(variant: Variant, shared: EngineConfig) -> tuple[str, EngineConfig]:
    """Its name and settings. `shared` has those of all variants, and the baseline's weights."""
    given = dict(variant) if isinstance(variant, Mapping) else _parse(text("a variant", variant))
    refuse_unknown("setting of a variant", given, ["name", *EngineConfig.setting_names()])
    name = given.pop("name", None)
    own_weights = {"revision": None} if given.get("model", shared.model) != shared.model else {}
    config = EngineConfig.from_settings(shared.settings() | own_weights | given)
    words = [short_name(config.model)] if "model" in given else []
    words += [f"{key.replace('_', '-')}={value}" for key, value in given.items() if key != "model"]
    return text("name", name or ",".join(words)), config


def short_name(model: str) -> str:
    return os.path.basename(os.path.normpath(model))  # noqa: PTH119


def _parse(words: str) -> dict[str, Any]:
    if os.path.isdir(words):  # noqa: PTH112  it takes any text, where Path raises on one that is too long
        return {"model": words}
    given: dict[str, Any] = {}
    for place, word in enumerate(words.split(",")):
        key, is_setting, value = (part.strip() for part in word.partition("="))
        if is_setting:
            name = key.lstrip("-").lower().replace("-", "_")
            given[name] = value if name == "name" else _SWITCHES.get(value.lower(), value)
        elif place == 0:
            given["model"] = key
        else:
            raise ConfigError(f"the variant {words} has {word!r} where setting=value belongs")
    return given
