"""The engine's settings as a dataclass and as flags of argparse, for scripts that were written for vLLM."""

import sys
from argparse import SUPPRESS, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import MISSING, make_dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

from specserve.config.command_line import flag_for, plain_words
from specserve.config.dotted_keys import typed
from specserve.config.engine import EngineConfig
from specserve.config.setting import declared
from specserve.config.spelling import negations
from specserve.config.vllm_options import FLAGS, SHORT_FLAGS
from specserve.config.vllm_settings import OF_A_SERVER
from specserve.errors import ConfigError

Parser = TypeVar("Parser", bound=ArgumentParser)

# A script may compute with these, so they do not stay text.
_TYPED_METAVARS = ("N", "SIZE", "SHARE", "GIB", "TOKENS", "JSON")


class FlexibleArgumentParser(ArgumentParser):
    """Takes underscores in flags, dotted keys and `-O3`."""

    def __init__(self, *arguments: Any, conflict_handler: str = "resolve", **keywords: Any) -> None:
        """A script's own flag replaces one of the engine's, since we have some that vLLM lacks, such as --threads."""
        super().__init__(*arguments, conflict_handler=conflict_handler, **keywords)  # type: ignore[misc]

    def parse_known_args(self, args: Sequence[str] | None = None, namespace: Any = None) -> Any:  # type: ignore[override]
        try:
            words = plain_words(sys.argv[1:] if args is None else args, self._as_declared)
        except ConfigError as error:
            self.error(str(error))
        return super().parse_known_args(words, namespace)

    def _as_declared(self, flag: str) -> str:
        """A script may have declared its flag with underscores."""
        return next((own for own in self._option_string_actions if own.replace("_", "-") == flag), flag)


class _Switch(BooleanOptionalAction):
    """Also `--disable-x` turns `--enable-x` off."""

    def __init__(self, option_strings: Sequence[str], dest: str, **keywords: Any) -> None:
        super().__init__(option_strings, dest, **keywords)
        self._off = [flag_for(name) for name in negations(dest)]
        self.option_strings = [*option_strings, *self._off]

    def __call__(self, parser: Any, namespace: Namespace, values: Any, option_string: str | None = None) -> None:
        setattr(namespace, self.dest, option_string not in self._off)


def _defaults() -> dict[str, Any]:
    ours = {name: None if one.default is MISSING else one.default for name, one in declared(EngineConfig).items()}
    return ours | dict.fromkeys((*OF_A_SERVER, *FLAGS))


def _arguments() -> Iterator[tuple[str, list[str], dict[str, Any]]]:
    """Each setting's name, its short flags, and the keywords for `add_argument`."""
    for name, (setting, _) in declared(EngineConfig).items():
        keywords: dict[str, Any] = {"help": setting.help.replace("%", "%%") or "A hub id or a folder."}
        if setting.help and not setting.metavar:
            keywords["action"] = _Switch
        else:
            keywords["metavar"] = setting.metavar or None
            keywords["type"] = typed if setting.metavar in _TYPED_METAVARS else str
            keywords["nargs"] = "+" if setting.repeatable else None
        yield name, [setting.short] if setting.short else [], keywords
    of_a_server = {"served_model_name": "lists", "disable_log_stats": "switches"}
    kinds = {name: of_a_server.get(name, "values") for name in OF_A_SERVER}
    kinds |= {name: option.kind for name, option in FLAGS.items() if option.source == "engine"}
    for name, kind in kinds.items():
        keywords = {"switches": {"action": _Switch}, "values": {"type": typed}, "lists": {"nargs": "+"}}[kind]  # type: ignore[assignment]
        if name == "hf_token":
            keywords = {"nargs": "?", "const": True}
        yield name, [short for short, meant in SHORT_FLAGS.items() if meant == name], keywords | {"help": SUPPRESS}


if TYPE_CHECKING:
    _Fields = Any
else:
    _Fields = make_dataclass("_Fields", [(name, Any, default) for name, default in _defaults().items()], repr=False)


class EngineArgs(_Fields):  # type: ignore[misc]
    """A field for each keyword of `LLM`, so that `LLM(**dataclasses.asdict(args))` works. `LLM` checks the values."""

    @staticmethod
    def add_cli_args(parser: Parser) -> Parser:
        """Adds the engine's flags, except those that the parser has already."""
        group, defaults = parser.add_argument_group("Engine", conflict_handler="error"), _defaults()
        for name, short, keywords in _arguments():
            with suppress(ArgumentError):
                group.add_argument(flag_for(name), *short, default=defaults[name], **keywords)
        return parser

    @classmethod
    def from_cli_args(cls, args: Namespace) -> Self:
        """Leaves out the script's own arguments."""
        return cls(**{name: getattr(args, name) for name, _, _ in _arguments() if hasattr(args, name)})

    def __repr__(self) -> str:
        defaults = _defaults()
        given = {name: value for name, value in vars(self).items() if value != defaults.get(name)}
        given.pop("hf_token", None)
        return f"EngineArgs({', '.join(f'{name}={value!r}' for name, value in given.items())})"
