from typing import Annotated, Any

import typer
from typer import Argument, Option

from specserve.cli.common import any_failure_is_an_error
from specserve.cli.flags import flags_of, with_flags
from specserve.config.engine import EngineConfig
from specserve.errors import TrainingError
from specserve.training.result import TrainDraftResult
from specserve.training.settings import ENGINE_SETTINGS, TrainingSettings


@with_flags({name: flags_of(EngineConfig)[name] for name in ENGINE_SETTINGS}, "The model, as it will be served")
@with_flags(flags_of(TrainingSettings))
def train_draft(
    model: Annotated[str, Argument(help="A hub id or a folder.")],
    out: Annotated[
        str,
        Option(
            metavar="DIR",
            help="The folder to write. `serve` finds one in the model's folder. An unfinished run in it is resumed.",
        ),
    ],
    start_from: Annotated[
        str | None,
        Option(
            "--from",
            metavar="DRAFTER",
            help="The draft model or head to adapt; mtp for the model's MTP layer, or none for a new EAGLE-3 head. "
            "Default: the drafter that `serve` would take, if there is one.",
        ),
    ] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace the drafter that --out holds.")] = False,
    **flags: Any,
) -> None:
    """Train a drafter on a model's own replies, and measure how much faster it makes the model."""
    from specserve.training import run

    with any_failure_is_an_error(TrainingError):
        result = run.train_draft(model, out, start_from=start_from, overwrite=overwrite, **flags)
    typer.echo(_summary(result))


def _summary(result: TrainDraftResult) -> str:
    speeds = f"{result.tokens_per_second:.1f} against {result.baseline_tokens_per_second:.1f} tokens/s for one request"
    before = f" (before: {result.acceptance_before[0]:.1%})" if result.started_from else ""
    seen = min(result.generated_tokens, result.trained_tokens)  # the time may end within the first epoch
    lines = [
        f"Wrote {result.path} ({result.kind}, trained on {seen:,} tokens)",
        f"First draft tokens accepted on held-out prompts: {result.acceptance[0]:.1%}{before}",
    ]
    if not result.is_faster:
        advice = "Train for longer or on more prompts"
        return "\n".join([*lines, f"No speed-up over {result.baseline}: {result.speedup:.2f}x ({speeds}). {advice}."])
    return "\n".join([*lines, f"Speed-up over {result.baseline}: {result.speedup:.2f}x ({speeds})"])
