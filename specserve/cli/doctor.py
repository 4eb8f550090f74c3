from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from specserve.cli.common import plain_failures, read_settings
from specserve.cli.flags import with_engine_flags
from specserve.config.files import read_config
from specserve.errors import ConfigError


@with_engine_flags
def doctor(
    model: Annotated[
        str | None, Argument(help="A hub id or folder, of which only the config is read. Default: built-in shapes.")
    ] = None,
    output: Annotated[Path | None, Option(help="Also write the report to this file, as JSON.")] = None,
    json: Annotated[bool, Option("--json", help="Print JSON instead of tables.")] = False,
    **flags: Any,
) -> None:
    """Check every kernel on this machine, and time steps beside its limits. Exits with 1 if a check fails."""
    from specserve.doctor.examination import examine

    with plain_failures():
        if model is None and flags["config"]:
            model = read_config(flags["config"]).get("model")
        config, _ = read_settings({"model": "built-in shapes" if model is None else model, **flags})
        if output and (output.is_dir() or not output.parent.is_dir()):
            raise ConfigError(f"--output must be a file in a folder that exists, got {output}")
        report = examine(config, has_model=model is not None)
        typer.echo(report.as_json()) if json else report.show()
        if output:
            try:
                output.write_text(report.as_json() + "\n")
            except OSError as error:
                raise ConfigError(f"cannot write {output}: {error}") from error
    raise typer.Exit(1 if report.failures else 0)
