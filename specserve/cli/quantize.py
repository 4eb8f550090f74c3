from typing import Annotated, Any

import typer
from typer import Argument, Option

from specserve.cli import gate_flags
from specserve.cli.common import any_failure_is_an_error
from specserve.config.limits import size_text
from specserve.errors import ConfigError, QuantizationError
from specserve.quantization.recipe import FORMATS, METHODS

Text = str | None  # values stay text here; Recipe reads them, exactly as it reads those of a recipe file


def quantize(
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    out: Annotated[str, Option(metavar="DIR", help="The folder to write. An unfinished run in it is resumed.")],
    method: Annotated[Text, Option(metavar="NAME", help=f"{', '.join(METHODS)}. Default: auto.")] = None,
    group_size: Annotated[
        Text, Option(metavar="G", help="Inputs that share a scale; -1 is all. Default: fits.")
    ] = None,
    kv_cache_dtype: Annotated[Text, Option(metavar="fp8", help="Calibrate the scales of an FP8 KV cache.")] = None,
    format: Annotated[Text, Option(metavar="NAME", help=f"{', '.join(FORMATS)}. Default: one for vLLM.")] = None,
    symmetric: Annotated[bool | None, Option(help="No zero points. Default: for 8 bits and --format gptq.")] = None,
    calibration: Annotated[
        Text,
        Option(metavar="FILE", help="Text, JSON Lines, or a hub data set. Default: the model writes its own text."),
    ] = None,
    num_samples: Annotated[Text, Option(metavar="N", help="Calibration windows. Default: 32; 128 on a GPU.")] = None,
    seq_len: Annotated[Text, Option(metavar="L", help="Tokens in each. Default: 512; 1024 on a GPU.")] = None,
    damping: Annotated[Text, Option(metavar="X", help="Of the Hessians. Default: fits the sample size.")] = None,
    seed: Annotated[Text, Option(metavar="N", help="For the text that the model writes. Default: 0.")] = None,
    device: Annotated[Text, Option(metavar="NAME", help="auto (default), cpu or cuda.")] = None,
    recipe: Annotated[
        Text, Option(metavar="FILE", help="A YAML file of these flags, or the name of a bundled one. Flags beat it.")
    ] = None,
    revision: Annotated[Text, Option(metavar="NAME", help="The hub branch, tag or commit.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the checkpoint that --out holds.")] = False,
    gate: gate_flags.Gate = None,
    tasks: gate_flags.Tasks = None,
    data_dir: gate_flags.DataDir = None,
    margin: gate_flags.Margin = None,
    max_items: gate_flags.MaxItems = None,
) -> None:
    """Write a quantized copy of a model. With --gate, also judge it, and exit as `specserve eval` does."""
    from specserve.quantization import run

    terms: dict[str, Any] = {"tasks": tasks or None, "data_dir": data_dir, "margin": margin, "max_items": max_items}
    with any_failure_is_an_error(QuantizationError):
        if gate is not None:
            from specserve_eval.gate import check_gate

            check_gate(model, revision, gate, terms)
        elif given := [name for name, value in terms.items() if value is not None]:
            raise ConfigError(f"--{given[0].replace('_', '-')} needs --gate")
        result = run.quantize(
            model,
            out,
            recipe=recipe,
            revision=revision,
            overwrite=overwrite,
            method=method,
            group_size=group_size,
            kv_cache_dtype=kv_cache_dtype,
            format=format,
            symmetric=symmetric,
            calibration=calibration,
            num_samples=num_samples,
            seq_len=seq_len,
            damping=damping,
            seed=seed,
            device=device,
        )
    share = result.size_bytes / result.original_size_bytes
    typer.echo(f"Wrote {result.path} ({result.method}, as {result.format})")
    typer.echo(f"Size: {size_text(result.size_bytes)}, {share:.0%} of the original's")
    typer.echo(f"KL from the original: {result.kl:.4f} nats a token, on a short sample text")
    if gate is not None:
        with any_failure_is_an_error():
            from specserve_eval.gate import evaluate
            from specserve_eval.reports.terminal import print_gate

            judged = evaluate(result.path, model, baseline_revision=revision, gate=gate, **terms)
            print_gate(judged)
        raise typer.Exit(judged.verdict.exit_code)
