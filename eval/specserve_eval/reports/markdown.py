"""Results as a comment on a pull request."""

import re

from specserve_eval.reports import tables
from specserve_eval.results import Comparison, GateResult

# All that could open markup, a link, a mention or a new cell. An underscore within a word opens nothing.
_MARKUP = re.compile(r"[\\`*<>|~#&$!]|(?<=\])[(\[:]|(?<!\w)_|_(?!\w)|^[-+=\[]|(?<=\w):(?=//)|(?<=www)\.")


def of_gate(result: GateResult) -> str:
    against = f" against {_text(result.baseline.model)}" if result.baseline else ""
    return _document(
        f"## Accuracy gate: {result.verdict}",
        f"Judged {_text(result.candidate.model)}{against}, on {result.candidate.backend}.",
        "\n".join(f"- {_text(line)}" for line in (*result.reasons, *tables.context(result))),
        *map(_table, tables.of_gate(result)),
        *(_list(heading, lines) for heading, lines in tables.notes(result, quotes_traffic=False).items()),
        f"{tables.INTERVALS} Plan `{result.plan['id']}`, fingerprint `{result.candidate.fingerprint[:16]}`.",
    )


def of_comparison(comparison: Comparison) -> str:
    earlier = [f"{one.name}: {run.summary}" for one in comparison.variants if one.gate for run in one.gate.earlier]
    return _document(
        f"## {_text(comparison.baseline.name)} and its variants",
        "\n".join(f"- {_text(line)}" for line in tables.conclusions(comparison)),
        *map(_table, tables.of_comparison(comparison)),
        *([_list("Earlier verdicts", earlier)] if earlier else []),
        f"{tables.INTERVALS} Timed on {comparison.machine}.",
    )


def _document(*blocks: str) -> str:
    return "\n\n".join(blocks) + "\n"


def _list(heading: str, lines: list[str]) -> str:
    return "\n".join([f"### {heading}", "", *(f"- {_text(line)}" for line in lines)])


def _table(table: tables.Table) -> str:
    head, *rows = ("| " + " | ".join(map(_text, row)) + " |" for row in (table.headings, *table.rows))
    return "\n".join([f"### {_text(table.title)}", "", head, "|---" + "|--:" * (len(table.headings) - 1) + "|", *rows])


def _text(text: str) -> str:
    if re.fullmatch(r"[-+.,%\d \[\]]*", text):  # figures
        return text
    return _MARKUP.sub(lambda found: f"\\{found[0]}", " ".join(text.split())).replace("@", "@\N{WORD JOINER}")
