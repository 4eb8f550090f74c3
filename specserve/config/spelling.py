"""Gives each setting one name, however vLLM lets it be written in a file, a flag or a keyword."""

from collections.abc import Collection, Mapping
from typing import Any

from specserve.config.checks import mapping, refuse_unknown
from specserve.config.dotted_keys import with_entry
from specserve.config.vllm_options import FLAGS, OPTIONS
from specserve.errors import ConfigError

_VLLM_SWITCHES = frozenset(name for name, option in FLAGS.items() if option.kind == "switches")
_ALIASES = {name: option.text for name, option in OPTIONS.items() if option.outcome == "alias"}
_OBJECTS = [name for name, option in FLAGS.items() if option.outcome == "object"]


def negations(switch: str) -> list[str]:
    """The names that turn a switch off: `no_x`, and `disable_x` for `enable_x` or the reverse."""
    verb, _, rest = switch.partition("_")
    opposite = {"enable": "disable", "disable": "enable"}.get(verb)
    return [f"no_{switch}", f"{opposite}_{rest}"] if opposite else [f"no_{switch}"]


def respell(settings: Mapping[str, Any], our_switches: Collection[str]) -> dict[str, Any]:
    """Resolves negated switches, dotted keys and aliases."""
    switches = _VLLM_SWITCHES.union(our_switches)
    negated = {name: switch for switch in switches for name in negations(switch) if name not in switches}
    plain = {name: value for name, value in settings.items() if name not in negated and "." not in name}
    for name, value in settings.items():
        if name in negated:
            if isinstance(value, bool) and plain.get(negated[name]) is value:
                raise ConfigError(f"{name} contradicts {negated[name]}; leave one of them out")
            plain[negated[name]] = not value if isinstance(value, bool) else value
        elif "." in name:
            _set(plain, name, value)
    for name in _OBJECTS:
        if plain.get(name) is not None:
            plain[name] = mapping(name, plain[name])
            keys = [key.partition(".")[2] for key in OPTIONS if key.startswith(f"{name}.")]
            refuse_unknown(f"{name} key", plain[name], keys)
    for alias, setting in _ALIASES.items():
        name, _, key = alias.partition(".")
        value = (plain.get(name) or {}).pop(key, None) if key else plain.pop(name, None)
        gives_way = alias == "kv_offloading_size" and plain.get(setting) is not None  # as in the first release
        if value not in (None, "", "None") and not gives_way:
            _set(plain, setting, value)
    if plain.get("reasoning_parser") == "":  # vLLM's default
        del plain["reasoning_parser"]
    return plain


def _set(settings: dict[str, Any], dotted_name: str, value: object) -> None:
    name, dot, path = dotted_name.partition(".")
    settings[name] = with_entry(name, settings.get(name), path, value) if dot else value
