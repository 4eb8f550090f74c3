"""A result as a table, JSON, Markdown, JUnit XML or HTML. In each of them, names and model output stay text."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve_eval.reports import html, junit, markdown
from specserve_eval.results import Comparison, GateResult

Formats = Mapping[str, Callable[[Any], str]]


def as_json(result: GateResult | Comparison) -> str:
    return json.dumps(result.to_dict(), indent=2, allow_nan=False) + "\n"


GATE_FORMATS: Formats = {".json": as_json, ".md": markdown.of_gate, ".xml": junit.of_gate}
COMPARISON_FORMATS: Formats = {".json": as_json, ".md": markdown.of_comparison, ".html": html.of_comparison}


def check_outputs(paths: Sequence[Path], formats: Formats) -> None:
    """Before the run, so that none is lost to a typing error."""
    for path in paths:
        if path.suffix.lower() not in formats:
            raise ConfigError(f"cannot tell the format of {path}; end its name in {', '.join(formats)}")
        if path.is_dir():
            raise ConfigError(f"{path} is a folder; name a file")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error}") from error


def write_outputs(result: GateResult | Comparison, paths: Sequence[Path], formats: Formats) -> None:
    for path in paths:
        try:
            path.write_text(formats[path.suffix.lower()](result), encoding="utf-8", errors="replace")
        except OSError as error:
            raise ConfigError(f"cannot write {path}: {error}") from error
