"""Reads `--config`, `--recipe` and `--gate` files: YAML whose keys are the flags' names."""

import io
from importlib import resources
from pathlib import Path
from typing import Any

import yaml

from specserve.config.engine import EngineConfig
from specserve.config.setting import switch_names
from specserve.config.spelling import respell
from specserve.errors import ConfigError

FORMAT_VERSION = 1
MAX_BYTES = 64 << 10
MAX_DEPTH = 8
# The last three are settings of the server, which this package may not import.
_SWITCHES = (*switch_names(EngineConfig), "require_gate", "allow_credentials", "disable_log_stats")
_WITH_OWN_NAMES = ("models", "variants", "lora_modules")  # their keys are the user's own, and stay as written


def read_config(
    name: str, kind: str = "config file", bundled_in: str = "configs", only_bundled: bool = False
) -> dict[str, Any]:
    """The settings in a file, or in the bundled preset of that name, keyed as Python names."""
    presets = {preset.name: preset for preset in resources.files("specserve").joinpath(bundled_in).iterdir()}
    path = Path(name).expanduser()
    is_file = path.exists() and not path.is_dir() and not only_bundled
    source = path if is_file else presets.get(f"{name.lower()}.yaml", path)
    try:
        with source.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ConfigError(f"it is larger than {MAX_BYTES} bytes")
        _check_nesting(content)
        settings = yaml.load(io.BytesIO(content), _SettingsLoader) or {}
        if not isinstance(settings, dict):
            raise ConfigError("it must hold lines of the form 'setting: value'")
        if str(version := settings.pop("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
            raise ConfigError(f"it has version {version!r}; this release reads version {FORMAT_VERSION}")
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot use the {kind} {name}: {error}") from error
    return with_our_spelling(settings)


def with_our_spelling(settings: dict[str, Any]) -> dict[str, Any]:
    """`no-x: true` becomes `x: false`, and vLLM's other spellings become ours."""
    return respell(settings, _SWITCHES)


def _check_nesting(content: bytes) -> None:
    depth = 0
    for event in yaml.parse(io.BytesIO(content)):  # from a stream, errors quote no line, which may hold a key
        if isinstance(event, yaml.AliasEvent):  # a few of them can stand for gigabytes
            raise ConfigError("YAML aliases are not supported; write the value out")
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > MAX_DEPTH:
            raise ConfigError(f"it is nested more than {MAX_DEPTH} deep")


class _SettingsLoader(yaml.SafeLoader):
    """Spells keys one way, and refuses a repeated one, which YAML would silently overwrite."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        return self._entries(node, keeps_names=False)

    def _entries(self, node: yaml.MappingNode, keeps_names: bool) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise ConfigError(f"line {key.start_mark.line + 1} has a key that is not a name")
            name = key.value.strip() if keeps_names else key.value.strip().lstrip("-").lower().replace("-", "_")
            if name in mapping:
                raise ConfigError(f"line {key.start_mark.line + 1} sets {key.value} a second time")
            if name in _WITH_OWN_NAMES and isinstance(value, yaml.MappingNode) and not keeps_names:
                mapping[name] = self._entries(value, keeps_names=True)
            else:
                mapping[name] = self.construct_object(value, deep=True)
        return mapping
