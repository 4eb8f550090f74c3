"""The LoRA adapters that an engine serves beside its model."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from specserve.config.checks import mapping, refuse_unknown, text
from specserve.errors import ConfigError

DEFAULT_LORAS, MAX_LORAS = 8, 256
DEFAULT_LORA_RANK, MAX_LORA_RANK = 16, 512
MAX_NAME_CHARACTERS = 256
_KEYS = ("name", "path", "base_model_name", "is_3d_lora_weight")


@dataclass(frozen=True)
class PinnedAdapter:
    """In place of a path: an adapter as it was first read. A later load reads the same bytes, or fails."""

    folder: Path
    digest: str


AdapterSource = str | PinnedAdapter


def adapter_sources(setting: str, value: object) -> dict[str, AdapterSource]:
    """Each adapter's path by its name, from `NAME=PATH`, vLLM's JSON object, a list of those, or such a mapping."""
    if isinstance(value, Mapping) and all(isinstance(source, PinnedAdapter) for source in value.values()):
        return dict(value)
    if isinstance(value, Mapping) and not {"name", "path"} <= value.keys():
        value = [{"name": name, "path": path} for name, path in value.items()]
    paths: dict[str, AdapterSource] = {}
    for entry in value if isinstance(value, list | tuple) else [value]:
        name, path = _name_and_path(setting, entry)
        if len(name) > MAX_NAME_CHARACTERS or not name.isprintable():
            raise ConfigError(f"a name in {setting} must be one line of at most {MAX_NAME_CHARACTERS} characters")
        if name in paths:
            raise ConfigError(f"{setting} has two adapters with the name {name!r}")
        paths[name] = path
    if len(paths) > MAX_LORAS:
        raise ConfigError(f"{setting} may have at most {MAX_LORAS} adapters, got {len(paths)}")
    return paths


def sole_adapter(adapters: Mapping[str, AdapterSource] | None) -> str | None:
    """Its name, for a command that runs a model with an adapter as one variant."""
    if adapters and len(adapters) > 1:
        raise ConfigError(f"lora_modules has {len(adapters)} adapters, and each is a variant by itself; name only one")
    return next(iter(adapters or ()), None)


def _name_and_path(setting: str, entry: object) -> tuple[str, str]:
    if isinstance(entry, str) and not entry.lstrip().startswith("{"):
        name, _, path = entry.partition("=")
        if not (name.strip() and path.strip()):
            raise ConfigError(f"{setting} takes NAME=PATH, got {reprlib.repr(entry)}")
        return name.strip(), path.strip()
    fields = mapping(setting, entry)
    refuse_unknown(f"key in {setting}", fields, _KEYS)
    return text(f"name in {setting}", fields.get("name")), text(f"path in {setting}", fields.get("path"))
