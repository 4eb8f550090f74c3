"""The command line. Each command imports what it needs only when it runs."""

from typing import Annotated

import typer

import specserve
from specserve.cli.bench import bench
from specserve.cli.compare import compare
from specserve.cli.deploy import deploy
from specserve.cli.doctor import doctor
from specserve.cli.drafter import drafter
from specserve.cli.evaluate import evaluate
from specserve.cli.quantize import quantize
from specserve.cli.rollout import rollout
from specserve.cli.serve import serve
from specserve.cli.train_draft import train_draft
from specserve.cli.vllm_style import VllmStyleCommand
from specserve.process.logs import log_to_stderr

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(cls=VllmStyleCommand)(serve)
app.command()(quantize)
app.command("train-draft")(train_draft)
app.command("eval", cls=VllmStyleCommand)(evaluate)
app.command(cls=VllmStyleCommand)(compare)
app.command(cls=VllmStyleCommand)(bench)
app.command(cls=VllmStyleCommand)(doctor)
app.command()(deploy)
app.add_typer(rollout, name="rollout")
app.add_typer(drafter, name="drafter")


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(specserve.__version__)
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_show_version)] = False,
) -> None:
    """An LLM inference server built around exact speculative decoding."""
    log_to_stderr()


def main() -> None:
    app(prog_name="specserve")
