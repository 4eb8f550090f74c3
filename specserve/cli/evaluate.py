from typing import Annotated, Any

import typer
from typer import Argument, Option

from specserve.cli import gate_flags
from specserve.cli.common import any_failure_is_an_error, read_settings
from specserve.cli.flags import with_engine_flags
from specserve.errors import ConfigError
from specserve_eval.results import Verdict


@with_engine_flags
@gate_flags.with_gate_flags
def evaluate(
    candidate: Annotated[str | None, Argument(help="A hub id or a folder.")] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="MODEL", help="The model to compare with. Default: the one that the candidate was made from."),
    ] = None,
    baseline_revision: Annotated[
        str | None, Option(metavar="NAME", help="The baseline's branch, tag or commit on the hub.")
    ] = None,
    record: Annotated[
        str | None, Option(metavar="PATH", help="Where to write the gate record. Default: beside the candidate.")
    ] = None,
    output: Annotated[
        gate_flags.Outputs,
        Option("--output", "-o", metavar="FILE", help="Also write .json, .md or .xml (JUnit). Repeatable."),
    ] = None,
    json: gate_flags.Json = False,
    gate: gate_flags.Gate = None,
    cache: gate_flags.Cache = True,
    **flags: Any,
) -> None:
    """Judge a variant against its baseline. Exits with 0 for PASS, 1 for FAIL, 2 on an error, 3 if INCONCLUSIVE."""
    terms = gate_flags.pop_settings(flags)
    with any_failure_is_an_error():
        config, server = read_settings({"model": candidate, **flags})
        from specserve_eval import reports
        from specserve_eval.reports.terminal import print_gate

        reports.check_outputs(output or [], reports.GATE_FORMATS)
        from specserve_eval.gate import evaluate as run_gate

        adapters, verdicts = config.lora_modules or {}, []
        if len(adapters) > 1 and (json or output):
            raise ConfigError("--json and --output hold one verdict; name one adapter in --lora-modules")
        for name in adapters or [""]:
            settings = config.settings()
            settings["lora_modules"] = {name: adapters[name]} if adapters else None
            result = run_gate(
                settings.pop("model"),
                baseline,
                gate=server.gate if gate is None else gate,
                record=record or server.gate_record,
                baseline_revision=baseline_revision,
                use_cache=cache,
                **terms,
                **vars(server.chat),
                **settings,
            )
            if json:
                typer.echo(reports.as_json(result), nl=False)
            else:
                print_gate(result)
            reports.write_outputs(result, output or [], reports.GATE_FORMATS)
            verdicts.append(result.verdict)
    raise typer.Exit(Verdict.FAIL.exit_code if Verdict.FAIL in verdicts else max(one.exit_code for one in verdicts))
