import json
from datetime import datetime
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option

from specserve.cli.common import for_a_server, plain_failures
from specserve.cli.gate_flags import Json
from specserve.errors import ConfigError
from specserve.server.admin_client import ask

drafter = typer.Typer(no_args_is_help=True, help="Replace a running server's drafter. Needs SPECSERVE_ADMIN_KEY.")

Url = Annotated[str, Option(help="The server's address.")]
Model = Annotated[str | None, Option(metavar="NAME", help="The model, if a deployment has several.")]
Variant = Annotated[str | None, Option(metavar="NAME", help="A deployment's variant. Default: the stable one.")]
_URL = "http://127.0.0.1:8000"
_FIGURES = {
    "Tokens": ("generated_tokens", "{:,}"),
    "Acceptance": ("acceptance", "{:.1%}"),
    "Tokens a step": ("tokens_per_step", "{:.2f}"),
    "Gain": ("gain", "{:.2f}x"),
}


@drafter.command()
def load(
    folder: Annotated[str | None, Argument(help="The drafter's folder, as the server sees it, or its hub id.")] = None,
    url: Url = _URL,
    method: Annotated[
        str, Option(metavar="NAME", help="auto, draft_model, eagle3 or dflash. mtp and self need no folder.")
    ] = "auto",
    model: Model = None,
    variant: Variant = None,
    as_json: Json = False,
) -> None:
    """Swap a drafter in while requests run. If it cannot be used, the old one stays."""
    with plain_failures():
        order = {"drafter": folder and for_a_server(folder), "method": method, "model": model, "variant": variant}
        _show_load(ask(url, "drafters", order), as_json)


@drafter.command()
def unload(url: Url = _URL, model: Model = None, variant: Variant = None, as_json: Json = False) -> None:
    """Go on without a drafter with weights. Lookup stays."""
    load(None, url, "none", model, variant, as_json)


@drafter.command()
def status(url: Url = _URL, as_json: Json = False) -> None:
    """Show the latest drafters, and the acceptance under each."""
    with plain_failures():
        report = ask(url, "drafters")
    if as_json:
        typer.echo(json.dumps(report, indent=2))
        return
    console = Console(markup=False, highlight=False)
    for one in report["variants"]:
        title = one["model"] if len(report["variants"]) == 1 else f"{one['model']}: {one['variant']}"
        table = Table(title=Text(title), box=box.SIMPLE_HEAD, collapse_padding=True)
        for heading in ("Drafter", "Since", *_FIGURES):
            table.add_column(heading, overflow="fold")
        for period in one["drafters"]:
            figures = ("" if period[key] is None else style.format(period[key]) for key, style in _FIGURES.values())
            since = datetime.fromtimestamp(period["since"]).isoformat(" ", "seconds")
            table.add_row(Text(period["name"]), since, *figures)
        console.print(table)
        for engine in one["engines"]:
            if engine["name"] != one["drafters"][0]["name"]:
                console.print(f"{engine['engine']} has {engine['name']}")


def _show_load(report: dict[str, Any], as_json: bool) -> None:
    engines = report["engines"]
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    for one in engines:
        if not (as_json or one["refusal"]):
            times = f"read in {one['load_seconds']:.1f} s; requests paused for {1000 * one['pause_seconds']:.0f} ms"
            typer.echo(f"{one['engine'].capitalize()} now has {one['name']} ({times})")
    if refusals := [f"{one['engine']} keeps {one['name']}: {one['refusal']}" for one in engines if one["refusal"]]:
        raise ConfigError("; ".join(refusals))
