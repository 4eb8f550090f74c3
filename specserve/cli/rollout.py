import json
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

rollout = typer.Typer(no_args_is_help=True, help="Move a deployment's traffic to a variant. Needs SPECSERVE_ADMIN_KEY.")

Name = Annotated[str, Argument(help="The model's name in the deploy file.")]
Url = Annotated[str, Option(help="The deployment's address.")]
_URL = "http://127.0.0.1:8000"
_EVENTS_SHOWN = 5
_FIGURES = {"Requests": ("requests", "d"), "Errors": ("error_rate", ".1%"), "P99": ("latency_p99", ".2f")}


@rollout.command()
def start(
    name: Name,
    folder: Annotated[str, Argument(help="The variant's folder, as the replicas see it, or its hub id.")],
    url: Url = _URL,
    variant: Annotated[str | None, Option(help="Its name. Default: the folder's.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting of its own. Repeatable.")
    ] = None,
    split: Annotated[float | None, Option(metavar="PERCENT", help="Keep it at this share of the traffic.")] = None,
    shadow: Annotated[float | None, Option(metavar="PERCENT", help="Send it copies that no client sees.")] = None,
    gate_record: Annotated[str | None, Option(metavar="PATH", help="Default: in the folder.")] = None,
    override_gate: Annotated[str | None, Option(metavar="REASON", help="Go on without a PASS. It is recorded.")] = None,
    as_json: Json = False,
) -> None:
    """Start a canary. Returns once it takes traffic."""
    with plain_failures():
        given = {
            "model": for_a_server(folder),
            "gate_record": gate_record and for_a_server(gate_record),
            "override_gate": override_gate,
        }
        changes = dict(map(_setting, settings or ())) | {
            key: value for key, value in given.items() if value is not None
        }
        order = {
            "action": "start",
            "model": name,
            "name": variant,
            "settings": changes,
            "split": split,
            "shadow": shadow,
        }
        _show(ask(url, "rollouts", order), name, as_json)


@rollout.command()
def status(
    name: Annotated[str | None, Argument(help="Default: all models.")] = None, url: Url = _URL, as_json: Json = False
) -> None:
    """Show the variants side by side, and what has happened."""
    with plain_failures():
        _show(ask(url, "rollouts"), name, as_json)


@rollout.command()
def promote(name: Name, url: Url = _URL, as_json: Json = False) -> None:
    """Give the canary all the traffic now."""
    with plain_failures():
        _show(ask(url, "rollouts", {"action": "promote", "model": name}), name, as_json)


@rollout.command()
def rollback(name: Name, url: Url = _URL, as_json: Json = False) -> None:
    """Withdraw the canary. Without one, go back to the model of the deploy file."""
    with plain_failures():
        _show(ask(url, "rollouts", {"action": "rollback", "model": name}), name, as_json)


def _setting(words: str) -> tuple[str, Any]:
    key, equals, value = words.partition("=")
    if not equals:
        raise ConfigError(f"--set takes KEY=VALUE, got {words!r}")
    switches = {"true": True, "false": False}
    return key.strip().lstrip("-").lower().replace("-", "_"), switches.get(value.lower(), value)


def _show(report: dict[str, Any], name: str | None, as_json: bool) -> None:
    if name is not None:
        if name not in report["models"]:
            raise ConfigError(f"there is no model {name!r}; there is {', '.join(report['models'])}")
        report["models"] = {name: report["models"][name]}
    if as_json:
        typer.echo(json.dumps(report, indent=2))
        return
    console = Console(markup=False, highlight=False)
    for model, facts in report["models"].items():
        table = Table(title=Text(model), box=box.SIMPLE_HEAD, collapse_padding=True)
        for heading in ("Variant", "Mode", "Traffic", "Gate", "Replicas", *_FIGURES):
            table.add_column(heading, overflow="fold")
        for one in facts["variants"]:
            figures = ("" if one[key] is None else format(one[key], style) for key, style in _FIGURES.values())
            replicas = f"{one['serving'] + one['spare']} of {one['wanted']}"
            table.add_row(Text(one["name"]), one["mode"], f"{one['percent']:g}%", one["gate"], replicas, *figures)
        console.print(table)
        for one in facts["variants"]:
            if one["shadowed"]:
                console.print(
                    f"{one['name']}: {one['identical']:.0%} of {one['shadowed']} shadowed replies are identical"
                )
            if one["note"]:
                console.print(f"{one['name']}: {one['note']}")
        for event in facts["events"][-_EVENTS_SHOWN:]:
            console.print(f"{event['time']} {event['variant']} {event['event']}: {event['reason']}")
