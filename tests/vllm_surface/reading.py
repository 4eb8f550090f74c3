"""Runs a command line through `specserve serve`, up to where the model would be loaded."""

import os
from functools import cache
from typing import NamedTuple
from unittest import mock

import typer
from typer.testing import CliRunner

from specserve.cli import app
from specserve.config.engine import EngineConfig
from specserve.server import lifecycle
from specserve.server.settings import ServerConfig


class Reading(NamedTuple):
    engine: EngineConfig | None  # None if the command line was refused
    server: ServerConfig | None
    said: str


@cache
def _command():
    return typer.main.get_command(app)


def read_command_line(*words: object) -> Reading:
    with (
        mock.patch.object(lifecycle, "serve") as serve,
        mock.patch("typer.testing._get_command", lambda app: _command()),  # building it takes longer than running it
        mock.patch.dict(os.environ, COLUMNS="300"),
    ):
        ended = CliRunner().invoke(app, ["serve", *map(str, words)], catch_exceptions=False)
    assert ended.exit_code == (0 if serve.called else 2), ended.output
    return Reading(*(serve.call_args.args[:2] if serve.called else (None, None)), ended.stderr)
