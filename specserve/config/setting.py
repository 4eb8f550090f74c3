"""How a setting is declared: once, as a field of a dataclass.

    port: Annotated[int, Setting(integer_in(0, 65535), "N", "The port to listen on.")] = 8000

The field's name is the Python keyword, the key in a config file and, with dashes, the flag.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, NamedTuple

from specserve.config.checks import boolean, choice, integer, number

# From a setting's name and the value that was given to the value to keep. It raises ConfigError.
Check = Callable[[str, Any], Any]


@dataclass(frozen=True)
class Setting:
    check: Check
    metavar: str = ""  # stands for the value in --help; a switch has none
    help: str = ""  # a setting without it has no flag
    short: str | None = None
    repeatable: bool = False


class Declared(NamedTuple):
    setting: Setting
    default: Any  # dataclasses.MISSING if the field has none, or a factory


def switch(help: str) -> Setting:
    return Setting(boolean, help=help)


def declared(config_class: type[Any]) -> dict[str, Declared]:
    """The settings of a dataclass, in the order of its fields."""
    return {
        field.name: Declared(annotation, field.default)
        for field in fields(config_class)
        for annotation in getattr(field.type, "__metadata__", ())
        if isinstance(annotation, Setting)
    }


def switch_names(config_class: type[Any]) -> list[str]:
    return [name for name, (setting, _) in declared(config_class).items() if setting.check is boolean]


def check_settings(config: object) -> None:
    """Replaces each value by what its check makes of it. None needs no check where it is the default."""
    for name, (setting, default) in declared(type(config)).items():
        value = getattr(config, name)
        if value is not None or default is not None:
            setattr(config, name, setting.check(name, value))


def integer_in(low: int, high: int) -> Check:
    return partial(integer, low=low, high=high)


def number_in(low: float, high: float, unit: str = "") -> Check:
    return lambda name, value: number(f"{name} (in {unit})" if unit else name, value, low, high)


def one_of(*choices: str, aliases: Mapping[str, Any] | None = None) -> Check:
    """`aliases` gives the value to keep for some of the choices."""

    def check(name: str, value: object) -> Any:
        chosen = choice(name, value, choices)
        return (aliases or {}).get(chosen, chosen)

    return check


def checked_later(name: str, value: object) -> object:
    """For a setting that can only be read together with others, or by the code that uses it."""
    return value
