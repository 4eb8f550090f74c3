"""What the doctor has found, as tables or as JSON that is safe to publish."""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from specserve.doctor.peaks import Peaks
from specserve.doctor.step_times import StepTime

FORMAT_VERSION = 1
_FOLDERS = re.compile(r"(?<![\w.])~?/(?:[^/\s'\"][^/\n'\":]*/)+")


def without_folders(text: str) -> str:
    """A path keeps only its last part, since its folders may name the user."""
    return _FOLDERS.sub("", text)


@dataclass(frozen=True)
class CheckResult:
    name: str
    seconds: float
    error: float | None = None  # the largest difference from the reference, as a share of the tolerance
    fault: str | None = None


@dataclass(frozen=True)
class TileResult:
    kernel: str
    max_num_tokens: int
    tile: str
    seconds: float | None
    fault: str | None


@dataclass
class Report:
    machine: dict[str, str]
    model: dict[str, Any]
    checks: list[CheckResult] = field(default_factory=list)
    tiles: list[TileResult] = field(default_factory=list)
    peaks: Peaks | None = None
    steps: list[StepTime] = field(default_factory=list)

    @property
    def failures(self) -> list[CheckResult]:
        return [check for check in self.checks if check.fault]

    def as_json(self) -> str:
        content = {"version": FORMAT_VERSION, "passed": not self.failures, **asdict(self)}
        return json.dumps(content, indent=2)

    def show(self) -> None:
        console = Console(highlight=False, markup=False)
        console.print("; ".join(f"{name}: {value}" for name, value in self.machine.items()))
        console.print("; ".join(f"{name}: {value}" for name, value in self.model.items()))
        console.print(self._checks_table())
        if self.tiles:
            rejected = [tile for tile in self.tiles if tile.fault]
            kernels = len({tile.kernel for tile in self.tiles})
            console.print(f"Tiles: {len(self.tiles)} trials of {kernels} kernels, {len(rejected)} rejected")
            for tile in rejected:
                console.print(f"  {tile.kernel}, {tile.max_num_tokens} tokens, {tile.tile}: {tile.fault}")
        if self.peaks:
            rates = ", ".join(f"{rate / 1e9:,.0f} in {kind}" for kind, rate in self.peaks.operations_per_second.items())
            console.print(f"Memory bandwidth: {self.peaks.bytes_per_second / 1e9:,.1f} GB/s")
            console.print(f"Arithmetic peak, in GOP/s: {rates}")
            if self.peaks.is_disturbed:
                console.print(
                    "Other work shared the cores. Without it, the limits would be higher and the times shorter."
                )
        if self.steps:
            console.print(self._steps_table())
        for check in self.failures:
            console.print(f"FAILED {check.name}: {check.fault}")
        total = len(self.checks)
        console.print(
            f"{len(self.failures)} of {total} checks failed." if self.failures else f"All {total} checks passed."
        )

    def _checks_table(self) -> Table:
        table = Table(box=box.SIMPLE_HEAD, collapse_padding=True)
        table.add_column("Check", overflow="fold")
        for heading in ("Result", "Error /\ntolerance", "Seconds"):
            table.add_column(heading, justify="right", no_wrap=True)
        for check in self.checks:
            verdict = Text("FAILED", "bold red") if check.fault else Text("ok")
            error = "" if check.error is None else f"{check.error:.2f}"
            table.add_row(Text(check.name), verdict, error, f"{check.seconds:.1f}")
        return table

    def _steps_table(self) -> Table:
        caption = f"For {self.model['layers']} layers, from the times of {self.model['layers_run']}"
        table = Table(caption=caption, box=box.SIMPLE_HEAD, collapse_padding=True)
        table.add_column("Step")
        for heading in (
            "Time\nms",
            "Memory\nlimit, ms",
            "Arithmetic\nlimit, ms",
            "Share of\nbandwidth",
            "Share of\npeak",
        ):
            table.add_column(heading, justify="right", no_wrap=True)
        for step in self.steps:
            limits = step.memory_seconds, step.arithmetic_seconds
            table.add_row(
                f"{step.kind}, {step.tokens:,} {'token' if step.tokens == 1 else 'tokens'}",
                *(f"{1000 * seconds:,.2f}" for seconds in (step.seconds, *limits)),
                *(f"{seconds / step.seconds:.0%}" for seconds in limits),
            )
        return table
