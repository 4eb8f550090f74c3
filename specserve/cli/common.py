"""What commands share: the config file, and how a failure ends."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Any

import typer

from specserve import vllm_settings
from specserve.config import EngineConfig
from specserve.config_file import read_config
from specserve.errors import ConfigError, GateError, RequestError
from specserve.logs import log_to_stderr
from specserve.server.settings import ServerConfig
from specserve.setting_checks import refuse_unknown
from specserve_quant.errors import CheckpointError


def read_settings(flags: dict[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    given = {name: value for name, value in flags.items() if value is not None}
    stored = read_config(given.pop("config")) if "config" in given else {}
    server_names = [setting.name for setting in fields(ServerConfig)]
    refuse_unknown(
        "setting in the config file", stored, [*EngineConfig.setting_names(), *server_names, *vllm_settings.NAMES]
    )
    settings = {name: value for name, value in stored.items() if value is not None} | given
    server = ServerConfig(**{name: settings.pop(name) for name in server_names if name in settings})
    if server.log_format != "text":
        log_to_stderr(server.log_format)
    return EngineConfig.from_settings(settings), server


@contextmanager
def plain_failures(*also: type[Exception]) -> Iterator[None]:
    """Ends with one line, not a traceback, for the faults that the user can mend."""
    faults: tuple[type[Exception], ...] = (ConfigError, CheckpointError, GateError, RequestError, *also)
    try:
        yield
    except faults as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from error


@contextmanager
def any_failure_is_an_error(*also: type[Exception]) -> Iterator[None]:
    """Python ends a crash with the status 1, which a pipeline would take for the verdict FAIL."""
    try:
        with plain_failures(*also):
            yield
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes the run.", err=True)
        raise typer.Exit(130) from None
    except Exception as error:
        traceback.print_exc()
        raise typer.Exit(2) from error
