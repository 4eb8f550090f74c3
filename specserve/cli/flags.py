"""Makes flags of the declared settings."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import MISSING
from functools import wraps
from typing import Annotated, Any

import typer

from specserve.cli.vllm_style import VLLM_OPTIONS
from specserve.config.checks import text
from specserve.config.command_line import flag_for
from specserve.config.engine import EngineConfig
from specserve.config.setting import Declared, Setting, declared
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
        *((flag_for(name), setting.short) if setting.short else ()),
        metavar=setting.metavar or None,
        help=_help(*flag),
        show_default=False,
        rich_help_panel=panel,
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


_CONFIG = Setting(text, "FILE", "A YAML file of these flags, or the name of a bundled preset. Flags override it.")
_ENGINE_FLAGS = {"config": Declared(_CONFIG, None), **flags_of(EngineConfig)}


def with_engine_flags(command: Command) -> Command:
    """As a `VllmStyleCommand`, it also gets those of vLLM's other options that are given."""

    @wraps(command)
    def with_vllm_options(context: typer.Context, **flags: Any) -> None:
        command(**flags, **context.meta.get(VLLM_OPTIONS, {}))

    signature = inspect.signature(with_flags(_ENGINE_FLAGS, "Engine")(command))
    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    with_vllm_options.__signature__ = signature.replace(parameters=[*signature.parameters.values(), context])  # type: ignore[attr-defined]
    return with_vllm_options


def with_server_flags(command: Command) -> Command:
    return with_engine_flags(with_flags(flags_of(ServerConfig), "Server")(command))
