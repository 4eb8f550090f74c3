"""The flags that `eval`, `compare` and `quantize --gate` share."""

from pathlib import Path
from typing import Annotated

from typer import Option

_PANEL = "Gate"

Gate = Annotated[
    str | None,
    Option(metavar="FILE", help="A YAML gate file, or a preset: quick, default or strict.", rich_help_panel=_PANEL),
]
Tasks = Annotated[
    list[str] | None,
    Option(
        metavar="A,B",
        help="lm-eval tasks, your own lm-eval YAML, or CSV or JSON Lines files of prompts and answers.",
        rich_help_panel=_PANEL,
    ),
]
DataDir = Annotated[
    str | None,
    Option(metavar="DIR", help="Read the tasks from DIR/TASK/SPLIT.jsonl, not the hub.", rich_help_panel=_PANEL),
]
Margin = Annotated[
    str | None, Option(metavar="POINTS", help="The loss that is too much. Default: 2.", rich_help_panel=_PANEL)
]
MaxItems = Annotated[
    str | None, Option(metavar="N", help="At most this many items of each task, at random.", rich_help_panel=_PANEL)
]
Cache = Annotated[bool, Option(help="Keep responses on disk, to reuse them and to resume.", rich_help_panel=_PANEL)]
Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]
Outputs = list[Path] | None
