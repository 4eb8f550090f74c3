import logging
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from specserve.cli.common import plain_failures, read_settings
from specserve.cli.flags import with_engine_flags
from specserve.config.checks import number
from specserve.errors import ConfigError

if TYPE_CHECKING:
    from specserve.bench.http_target import HttpTarget
    from specserve.bench.measurements import Target

logger = logging.getLogger(__name__)


def _of_traces(text: str) -> Any:
    return Option(help=text, rich_help_panel="Traces")


@with_engine_flags
def bench(
    model: Annotated[str | None, Argument(help="The model to run in process, or its name at --url.")] = None,
    url: Annotated[str | None, Option(help="An OpenAI-compatible server.")] = None,
    api_key: Annotated[str | None, Option(help="Sent to --url as a bearer token.")] = None,
    workload: Annotated[
        list[str] | None,
        Option(help="chat, edit, load (default: all three), agent, spec_bench or one of its categories."),
    ] = None,
    prompts: Annotated[
        Path | None, Option(help="Your own prompts: .txt (one a line), .jsonl, .json, or a folder of recorded traffic.")
    ] = None,
    data_dir: Annotated[Path | None, Option(help="Draw the workloads from Spec-Bench and HumanEval here.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Default: the workload's; 128 for --prompts.")] = None,
    concurrency: Annotated[
        int | None, Option(min=1, max=4096, help="Default: the workload's; 1 for --prompts.")
    ] = None,
    requests: Annotated[int | None, Option(min=1, help="Send only the first so many of each workload.")] = None,
    versus_plain: Annotated[
        bool, Option("--versus-plain", help="Also run each workload without speculation, to measure the gain.")
    ] = False,
    temperature: Annotated[float, Option(min=0, max=2)] = 0.0,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Always generate up to the cap.")] = False,
    synthetic_acceptance: Annotated[
        float | None, Option(help="Accept each drafted token with this chance, for timing. The report says so.")
    ] = None,
    trace: Annotated[
        Path | None, _of_traces("Replay recorded traffic on --url: Azure's CSV or Mooncake's JSONL.")
    ] = None,
    length_scale: Annotated[float, _of_traces("Multiplies the lengths of prompts and replies.")] = 1.0,
    rate: Annotated[float | None, _of_traces("Requests a second, on average. Default: the trace's own times.")] = None,
    duration: Annotated[float | None, _of_traces("Send for so many seconds. Default: the whole trace.")] = None,
    high_priority: Annotated[float, _of_traces("The share of the requests that get the priority -1.")] = 0.0,
    json: Annotated[bool, Option("--json", help="Print JSON instead of a table.")] = False,
    **flags: Any,
) -> None:
    """Measure throughput and latency, of a server or of the engine in process."""
    from specserve.bench import report
    from specserve.bench.measurements import BenchError, measure, measure_beside_plain
    from specserve.bench.prompt_file import read_prompts
    from specserve.bench.replay import replay
    from specserve.bench.traces import read_trace, scale
    from specserve.bench.workloads import PROMPT_FILE_MAX_TOKENS, SPEC_BENCH, STANDARD, Workload, standard_workload

    with plain_failures(BenchError):
        if trace is not None:
            others = (workload, prompts, data_dir, max_tokens, concurrency, versus_plain, synthetic_acceptance)
            if url is None or any(others):
                raise ConfigError("--trace needs the --url of a server, and takes no other workload or its settings")
            scaling = {"length_scale": length_scale, "rate": rate, "duration": duration}
            for name, value in scaling.items():
                number(name, 1 if value is None else value, 1e-4, 1e6)
            arrivals = scale(
                read_trace(trace)[:requests], length_scale, rate, duration, number("high_priority", high_priority, 0, 1)
            )
            server = _server(model, url, api_key, flags)
            result = replay(server, trace.name, arrivals, temperature)
            typer.echo(report.as_json(server.name, [result])) if json else report.print_trace(server.name, result)
            raise typer.Exit(1 if result.first_fault else 0)
        if rate or duration or high_priority or length_scale != 1:
            raise ConfigError("--rate, --duration, --length-scale and --high-priority need a --trace")
        names = [name.strip().lower() for given in workload or () for name in given.split(",")]
        names = [part for name in names for part in (SPEC_BENCH if name == "spec_bench" else [name])]
        workloads = [standard_workload(name, data_dir) for name in names or (() if prompts else STANDARD)]
        if prompts:
            workloads.append(Workload(prompts.name, read_prompts(prompts), PROMPT_FILE_MAX_TOKENS, 1))
        target = _target(model, url, api_key, flags | {"synthetic_acceptance": synthetic_acceptance})
        results = []
        for whole in workloads:
            usual = replace(whole, prompts=whole.prompts[:requests])
            logger.info("Running %s: %d requests", usual.name, len(usual.prompts))
            limits = replace(
                usual, max_tokens=max_tokens or usual.max_tokens, concurrency=concurrency or usual.concurrency
            )
            run = measure_beside_plain if versus_plain else measure
            results.append(run(target, replace(limits, temperature=temperature, ignore_eos=ignore_eos)))
    if json:
        typer.echo(report.as_json(target.name, results))
    else:
        report.print_table(target.name, results)


def _target(model: str | None, url: str | None, api_key: str | None, flags: dict[str, Any]) -> "Target":
    if url is None:
        if model is None and flags["config"] is None:
            raise ConfigError("name a model to run in process, or give the --url of a server")
        if (acceptance := flags.pop("synthetic_acceptance")) is not None:
            number("synthetic_acceptance", acceptance, 0, 1)
        config, _ = read_settings({"model": model, **flags})
        from specserve.bench.engine_target import EngineTarget

        return EngineTarget(config, acceptance)
    return _server(model, url, api_key, flags)


def _server(model: str | None, url: str, api_key: str | None, flags: dict[str, Any]) -> "HttpTarget":
    if given := [name for name, value in flags.items() if value is not None]:
        raise ConfigError(f"--{given[0].replace('_', '-')} sets up the in-process engine; it cannot act on --url")
    from specserve.bench.http_target import HttpTarget

    return HttpTarget(url, model, api_key)
