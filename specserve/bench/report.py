"""Results as a table or as JSON."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from specserve.bench.measurements import Result

if TYPE_CHECKING:
    from specserve.bench.replay import TraceResult

FORMAT_VERSION = 1
_DEPTHS_SHOWN = 6


def as_json(target: str, results: Sequence["Result | TraceResult"]) -> str:
    return json.dumps({"version": FORMAT_VERSION, "target": target, "results": [*map(asdict, results)]}, indent=2)


def print_table(target: str, results: list[Result]) -> None:
    table = Table(title=Text(target), caption="Times in seconds", box=box.SIMPLE_HEAD, collapse_padding=True)
    table.add_column("Workload", overflow="fold")
    for heading in ("Tokens", "Tokens/s", "TTFT\nP50", "TTFT\nP99", "Latency\nP50", "Latency\nP99", "Tokens\nper step"):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        figures = (result.tokens_per_second, result.ttft_p50, result.ttft_p99, result.latency_p50, result.latency_p99)
        per_step = "n/a" if result.tokens_per_step is None else f"{result.tokens_per_step:.2f}"
        table.add_row(
            Text(result.workload), str(result.output_tokens), *(f"{figure:.2f}" for figure in figures), per_step
        )
    console = Console()
    console.print(table)
    if any(result.drafters or result.measured_gain for result in results):
        console.print(_speculation_table(results))
    if not all(result.cache_emptied for result in results):
        console.print("The server has no /reset_prefix_cache: restart it before repeating a workload.")


def print_trace(target: str, result: "TraceResult") -> None:
    caption = "Times in seconds. The prompts are random tokens"
    table = Table(
        title=Text(f"{result.trace} on {target}"), caption=caption, box=box.SIMPLE_HEAD, collapse_padding=True
    )
    table.add_column("Kind", overflow="fold")
    headings = "Answered,Refused,Failed,TTFT P50,TTFT P99,Latency P50,Latency P99,Slowest refusal"
    for heading in headings.split(","):
        table.add_column(heading.replace(" ", "\n"), justify="right", no_wrap=True)
    for kind in result.kinds:
        times = (kind.ttft_p50, kind.ttft_p99, kind.latency_p50, kind.latency_p99, kind.slowest_refusal)
        counts = map(str, (kind.answered, kind.refused, kind.failed))
        table.add_row(Text(kind.kind), *counts, *("" if seconds is None else f"{seconds:.2f}" for seconds in times))
    console = Console(markup=False, highlight=False)
    console.print(table)
    console.print(
        f"{result.requests_per_second:.2f} answers/s and {result.tokens_per_second:.1f} tokens/s over "
        f"{result.seconds:.0f} seconds; {result.cached_tokens} of {result.prompt_tokens} prompt tokens were cached."
    )
    if result.shortened:
        console.print(f"{result.shortened} requests were shortened to fit the context; lower --length-scale.")
    if result.first_fault:
        console.print(f"The first failure: {result.first_fault}")


def _speculation_table(results: list[Result]) -> Table:
    caption = "Percent accepted, in all and by depth. A gain with ~ is the engine's estimate, of decoding alone"
    table = Table(title="Speculation", caption=caption, box=box.SIMPLE_HEAD, collapse_padding=True)
    for heading in ("Workload", "Gain", "Drafter"):
        table.add_column(heading, overflow="fold")
    for heading in ("Drafted", "All", *map(str, range(1, _DEPTHS_SHOWN + 1))):
        table.add_column(heading, justify="right", no_wrap=True)
    for result in results:
        gain = f"{result.measured_gain:.2f}x" if result.measured_gain else f"~{result.estimated_gain or 1:.2f}x"
        lead: list[Text | str] = [Text(result.workload), gain]
        for drafter in result.drafters:
            pairs = [
                (sum(drafter.accepted), sum(drafter.drafted)),
                *zip(drafter.accepted, drafter.drafted, strict=True),
            ]
            shares = [f"{100 * right / made:.0f}" if made else "" for right, made in pairs[: _DEPTHS_SHOWN + 1]]
            table.add_row(*lead, Text(drafter.name), str(sum(drafter.drafted)), *shares)
            lead = ["", ""]
        if not result.drafters:
            table.add_row(*lead, "none")
    return table
