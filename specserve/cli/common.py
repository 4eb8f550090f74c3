"""What commands share: the config file, and how a failure ends."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import typer

from specserve.config.engine import EngineConfig
from specserve.config.files import read_config, with_our_spelling
from specserve.errors import CheckpointError, ConfigError, GateError, RequestError
from specserve.process.logs import log_to_stderr
from specserve.server.settings import ServerConfig, split_settings


def read_settings(flags: dict[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    given = {name: value for name, value in flags.items() if value is not None}
    stored = read_config(given.pop("config")) if "config" in given else {}
    settings = stored | with_our_spelling(given)
    # Only `serve` has flags for secrets. `compare` would write the token into its report, with the command line.
    if "api_key" in flags and isinstance(token := settings.get("hf_token"), str) and token not in ("", "True", "None"):
        os.environ["HF_TOKEN"] = settings.pop("hf_token")  # so that the engine's process has it too
    return split_settings(settings, "the config file", lambda server: log_to_stderr(server.log_format))


def for_a_server(name: str) -> str:
    """A server has another working folder. What is no path here may be one on its machine, or a hub id."""
    try:
        return str(Path(name).expanduser().resolve(strict=True)) if name else name
    except (OSError, RuntimeError):  # the second is for an unknown user
        return name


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
