"""Results on a terminal."""

from collections.abc import Iterable

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from specserve_eval.reports import tables
from specserve_eval.results import Comparison, GateResult

_COLOURS = {"PASS": "bold green", "FAIL": "bold red", "INCONCLUSIVE": "bold yellow"}
_WIDTH_IN_A_LOG = 160


def print_gate(result: GateResult) -> None:
    console = _print_tables(tables.of_gate(result))
    for heading, lines in tables.notes(result, quotes_traffic=True).items():
        _print_lines(console, ["", heading, *(f"- {line}" for line in lines)])
    _print_lines(console, ["", *tables.context(result), *([f"Recorded in {result.record}"] if result.record else [])])
    console.print(Text.assemble((result.verdict, _COLOURS[result.verdict]), ": ", " ".join(result.reasons)))


def print_comparison(comparison: Comparison) -> None:
    console = _print_tables(tables.of_comparison(comparison))
    for variant in comparison.variants:
        if variant.gate:
            _print_lines(console, [f"{variant.name}: {variant.gate.verdict}. {' '.join(variant.gate.reasons)}"])
            _print_lines(console, [f"  Earlier: {earlier.summary}" for earlier in variant.gate.earlier])
    _print_lines(console, tables.conclusions(comparison))


def _print_tables(contents: list[tables.Table]) -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = _WIDTH_IN_A_LOG
    for content in contents:
        table = Table(title=Text(content.title), title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True)
        for index, heading in enumerate(content.headings):
            table.add_column(Text(heading), justify="right" if index else "left", overflow="fold")
        for row in content.rows:
            table.add_row(*(Text(cell, _COLOURS.get(cell, "")) for cell in row))
        console.print(table)
    console.soft_wrap = True
    _print_lines(console, [tables.INTERVALS])
    return console


def _print_lines(console: Console, lines: Iterable[str]) -> None:
    for line in lines:
        console.print(Text(line))
