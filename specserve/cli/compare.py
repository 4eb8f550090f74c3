import logging
import shlex
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from specserve.cli import gate_flags
from specserve.cli.common import any_failure_is_an_error, read_settings
from specserve.cli.flags import with_engine_flags

logger = logging.getLogger(__name__)

DEFAULT_REPORT = Path("specserve-report.html")


@with_engine_flags
@gate_flags.with_gate_flags
def compare(
    baseline: Annotated[str, Argument(help="The original: a hub id or a folder.")],
    variants: Annotated[
        list[str],
        Argument(help="MODEL, or MODEL,setting=value. Settings alone, as in kv-cache-dtype=fp8, use the original."),
    ],
    output: Annotated[
        gate_flags.Outputs,
        Option(
            "--output", "-o", metavar="FILE", help=f"Write .html, .json or .md. Repeatable. Default: {DEFAULT_REPORT}."
        ),
    ] = None,
    json: gate_flags.Json = False,
    workload: Annotated[
        list[str] | None, Option(help="chat, edit or load. Repeatable. Default: chat and load.")
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(help="Time your own prompts: .txt (one a line), .jsonl, .json, or a folder of recorded traffic."),
    ] = None,
    rounds: Annotated[int, Option(help="How often each model is timed, in turns.")] = 3,
    hourly_price: Annotated[
        float | None, Option(help="The price of this machine per hour, to compute the cost per million tokens.")
    ] = None,
    gate: gate_flags.Gate = None,
    cache: gate_flags.Cache = True,
    **flags: Any,
) -> None:
    """Compare variants with their original in quality, memory and speed, and write an HTML report."""
    terms = gate_flags.pop_settings(flags)
    with any_failure_is_an_error():
        config, server = read_settings({"model": baseline, **flags})
        settings = config.settings() | vars(server.chat)
        from specserve_eval import reports
        from specserve_eval.reports.terminal import print_comparison

        paths = list(output or [])
        paths += [] if any(path.suffix.lower() == ".html" for path in paths) else [DEFAULT_REPORT]
        reports.check_outputs(paths, reports.COMPARISON_FORMATS)
        from specserve_eval.comparison import compare as run_comparison

        comparison = run_comparison(
            settings.pop("model"),
            variants,
            gate=server.gate if gate is None else gate,
            workloads=workload,
            prompts=prompts,
            rounds=rounds,
            hourly_price=hourly_price,
            use_cache=cache,
            **terms,
            **settings,
        )
        comparison = replace(comparison, command=shlex.join(["specserve", *sys.argv[1:]]))
        if json:
            typer.echo(reports.as_json(comparison), nl=False)
        else:
            print_comparison(comparison)
        reports.write_outputs(comparison, paths, reports.COMPARISON_FORMATS)
        logger.info("Wrote %s", ", ".join(map(str, paths)))
