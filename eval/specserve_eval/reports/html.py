"""A comparison as one page, with no script and nothing to fetch."""

from importlib import resources

import jinja2

from specserve_eval.reports import charts, tables
from specserve_eval.results import Comparison

MAX_ANSWERS = 200  # of each variant
MAX_CHARACTERS = 2000  # of each text


def _shown(text: str) -> str:
    """Mostly its end, where a prompt has its question."""
    start = MAX_CHARACTERS // 4
    return text if len(text) <= MAX_CHARACTERS else f"{text[:start]} […] {text[start - MAX_CHARACTERS :]}"


def of_comparison(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((resources.files("specserve_eval.reports") / "report.html").read_text("utf-8"))
    scatters = (charts.scatter(comparison, index) for index in range(len(comparison.baseline.speeds)))
    return template.render(
        comparison=comparison,
        conclusions=tables.conclusions(comparison),
        context=[line for variant in comparison.variants[:1] if variant.gate for line in tables.context(variant.gate)],
        tables=tables.of_comparison(comparison),
        intervals=tables.INTERVALS,
        scatters=[scatter for scatter in scatters if scatter],
        forest=charts.forest(comparison),
        max_answers=MAX_ANSWERS,
        shown=_shown,
    )
