"""A verdict as JUnit XML: a case for the gate, one for each test of accuracy, and one for each guard."""

import re
from xml.etree import ElementTree

from specserve_eval.reports import tables
from specserve_eval.results import GateResult, Verdict

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def of_gate(result: GateResult) -> str:
    earlier = [f"Earlier, on the same weights: {run.summary}." for run in result.earlier]
    cases = [("gate", "verdict", result.verdict, " ".join([*result.reasons, *earlier]))]
    cases += [
        ("accuracy", task.name, task.verdict, f"{task.difference.value:+.2f} points on {task.items} items")
        for task in result.tasks
        if task.verdict and task.difference
    ]
    cases += [
        (
            "guards",
            guard.name,
            guard.verdict,
            f"{tables.guard_figure(guard)} {guard.unit}; the limit is {guard.limit:g}",
        )
        for guard in result.guards
    ]
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(suites, "testsuite", name=f"specserve gate: {result.candidate.model}")
    for group, name, verdict, detail in cases:
        case = ElementTree.SubElement(suite, "testcase", classname=f"specserve.{group}", name=name)
        # INCONCLUSIVE blocks a deploy, so it must not look green. Beside a FAIL it marks a test that was cut short.
        if verdict == Verdict.INCONCLUSIVE and result.verdict == Verdict.FAIL:
            ElementTree.SubElement(case, "skipped", message=f"{verdict}: {detail}")
        elif verdict != Verdict.PASS:
            ElementTree.SubElement(case, "failure", type=str(verdict), message=f"{verdict}: {detail}")
        ElementTree.SubElement(case, "system-out").text = detail
    counts = {"tests": "testcase", "failures": "*/failure", "skipped": "*/skipped", "errors": "*/error"}
    suite.attrib |= {name: str(len(suite.findall(path))) for name, path in counts.items()}
    ElementTree.indent(suites)
    document = _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", ElementTree.tostring(suites, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{document}\n'
