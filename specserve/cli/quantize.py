from typing import Annotated, Any

import typer
from typer import Argument, Option

from specserve.cli import gate_flags
from specserve.cli.common import any_failure_is_an_error
from specserve.cli.flags import flags_of, with_flags
from specserve.config.limits import size_text
from specserve.errors import ConfigError, QuantizationError
from specserve.quantization.recipe import Recipe
from specserve.quantization.record import RECORD_FILE


@gate_flags.with_gate_flags
@with_flags(flags_of(Recipe))
def quantize(
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    out: Annotated[str, Option(metavar="DIR", help="The folder to write. An unfinished run in it is resumed.")],
    recipe: Annotated[
        str | None,
        Option(metavar="FILE", help="A YAML file of these flags, or the name of a bundled one. Flags override it."),
    ] = None,
    revision: Annotated[
        str | None, Option(metavar="NAME", help="The model's branch, tag or commit on the hub.")
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the checkpoint that --out holds.")] = False,
    gate: gate_flags.Gate = None,
    **flags: Any,
) -> None:
    """Write a quantized copy of a model. With --gate, also judge it, and exit as `specserve eval` does."""
    from specserve.quantization import run

    terms = gate_flags.pop_settings(flags) | gate_flags.pop_chat_settings(flags)
    with any_failure_is_an_error(QuantizationError):
        if gate is not None:
            from specserve_eval.gate import check_gate

            asked = Recipe.read(recipe, flags)
            check_gate(model, revision, gate, terms, chosen_on=asked.calibration if asked.has_target else None)
        elif given := [name for name, value in terms.items() if value is not None]:
            raise ConfigError(f"--{given[0].replace('_', '-')} needs --gate")
        result = run.quantize(model, out, recipe=recipe, revision=revision, overwrite=overwrite, **flags)
    share = result.size_bytes / result.original_size_bytes
    typer.echo(f"Wrote {result.path} ({result.method}, as {result.format})")
    typer.echo(f"Size: {size_text(result.size_bytes)}, {share:.0%} of the original's")
    typer.echo(f"KL from the original: {result.kl:.4f} nats a token, on a short sample text")
    if result.matrices_in_8_bits:
        typer.echo(f"Matrices in 8 bits: {len(result.matrices_in_8_bits)}; {RECORD_FILE} lists them")
    if result.validation_kl is not None:
        typer.echo(f"KL on the calibration text that was set aside: {result.validation_kl:.4f} nats a token")
    if gate is not None:
        with any_failure_is_an_error():
            from specserve_eval.gate import evaluate
            from specserve_eval.reports.terminal import print_gate

            judged = evaluate(result.path, model, baseline_revision=revision, gate=gate, **terms)
            print_gate(judged)
        raise typer.Exit(judged.verdict.exit_code)
