"""The flags that `eval`, `compare` and `quantize --gate` share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from specserve.cli.flags import flags_of, with_flags
from specserve.server.settings import ChatSettings, ServerConfig
from specserve_eval.settings import GateSettings

_PANEL = "Gate"
_FLAGS = flags_of(GateSettings)
_CHAT_FLAGS = {name: flags_of(ServerConfig)[name] for name in ChatSettings.names()}

Gate = Annotated[
    str | None,
    Option(
        metavar="FILE",
        help="A YAML gate file, or a preset: quick, default, strict or retrained.",
        rich_help_panel=_PANEL,
    ),
]
Cache = Annotated[bool, Option(help="Cache responses on disk, so that later runs reuse them.", rich_help_panel=_PANEL)]
Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Outputs = list[Path] | None

with_gate_flags = with_flags(_FLAGS | _CHAT_FLAGS, _PANEL)


def pop_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Takes the gate's settings out of a command's flags."""
    return {name: flags.pop(name) for name in _FLAGS}


def pop_chat_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """For a command without --config. In the others they are read as a server's settings are."""
    return {name: flags.pop(name) for name in _CHAT_FLAGS}
