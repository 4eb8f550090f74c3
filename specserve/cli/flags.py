"""Makes flags of the declared settings, and takes vLLM's ways of writing them."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from specserve.config import vllm_settings
from specserve.config.checks import text
from specserve.config.engine import EngineConfig
from specserve.config.setting import Declared, Setting, checked_later, declared
from specserve.server.settings import ServerConfig

Command = Callable[..., None]


def flags_of(config_class: type[Any]) -> dict[str, Declared]:
    return {name: one for name, one in declared(config_class).items() if one.setting.help}


def _help(setting: Setting, default: object) -> str:
    sentences = [setting.help]
    if setting.repeatable:
        sentences.append("The flag may be repeated.")
    if default is True:
        sentences.append("Default: on.")
    elif default is not None and default is not MISSING and default is not False:
        sentences.append(f"Default: {default}.")
    return " ".join(sentences)


def _parameter(name: str, flag: Declared, panel: str | None) -> inspect.Parameter:
    """Values stay text, and None where not given. The setting's check reads them as it reads those of a file."""
    setting = flag.setting
    option = typer.Option(
        *((f"--{name.replace('_', '-')}", setting.short) if setting.short else ()),
        metavar=setting.metavar or None,
        help=_help(*flag),
        show_default=False,
        rich_help_panel=panel,
        hidden=not setting.help,
    )
    kind: Any = str if setting.metavar else bool
    if setting.repeatable:
        kind = list[str]
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def with_flags(flags: Mapping[str, Declared], panel: str | None = None) -> Callable[[Command], Command]:
    """Shows Typer these flags in place of the command's `**flags`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        parameters = [one for one in signature.parameters.values() if one.kind != one.VAR_KEYWORD]
        parameters += [_parameter(name, flag, panel) for name, flag in flags.items()]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        return command

    return decorate


def _vllm_flag(name: str) -> Declared:
    """It has no help, so it is accepted but not listed."""
    return Declared(Setting(checked_later, "" if name in vllm_settings.SWITCHES_WITHOUT_EFFECT else "VALUE"), None)


_CONFIG = Setting(text, "FILE", "A YAML file of these flags, or the name of a bundled preset. Flags override it.")
_ENGINE_FLAGS = {
    "config": Declared(_CONFIG, None),
    **flags_of(EngineConfig),
    **{name: _vllm_flag(name) for name in vllm_settings.NAMES},
}
_SERVER_FLAGS = flags_of(ServerConfig)
_REPEATABLE = [name for name, (setting, _) in (_SERVER_FLAGS | _ENGINE_FLAGS).items() if setting.repeatable]
_SHORT = [setting.short for setting, _ in (_SERVER_FLAGS | _ENGINE_FLAGS).values() if setting.short]

with_engine_flags = with_flags(_ENGINE_FLAGS, "Engine")


def with_server_flags(command: Command) -> Command:
    return with_engine_flags(with_flags(_SERVER_FLAGS, "Server")(command))


class VllmStyleCommand(TyperCommand):
    """Takes underscores in flags, `--model`, and after a model several values for one flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        has_model = bool(args) and (
            not args[0].startswith("-") or any(word.split("=")[0] == "--model" for word in args)
        )
        words: list[str] = []
        flag, values = "", 0
        for word in args:
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                flag, values = name.replace("_", "-"), len(equals)
                words += [value] * values if flag == "--model" else [flag + equals + value]
            else:
                flag = "" if word in _SHORT else flag
                words += [flag, word] if has_model and values and flag[2:].replace("-", "_") in _REPEATABLE else [word]
                values += 1
        return super().parse_args(ctx, words)
