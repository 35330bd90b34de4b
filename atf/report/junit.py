"""A report as JUnit XML. Unlike pytest's own, it is red for a run that stopped early."""

from __future__ import annotations

from xml.etree.ElementTree import Element, SubElement, indent, tostring

from atf.report import causes, words
from atf.report.model import Check, Outcome, Report, Verdict
from atf.report.text import one_line

_TAGS = {
    Outcome.WRONG: "failure",
    Outcome.KNOWN_DEFECT: "skipped",
    Outcome.NOT_APPLICABLE: "skipped",
    Outcome.COULD_NOT_CHECK: "error",
    Outcome.NOT_RUN: "error",
}


def render(report: Report) -> str:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name="slurm-atf", timestamp=report.started)
    properties = SubElement(suite, "properties")
    facts = [("verdict", report.verdict.value), ("cluster", words.cluster(report))]
    facts += [("warning", text) for text in report.warnings]
    for name, value in [*facts, *(("note", text) for text in report.remarks)]:
        SubElement(properties, "property", name=name, value=value)
    for check in report.checks:
        module = check.module.removesuffix(".py").replace("/", ".")
        case = SubElement(suite, "testcase", classname=module, name=check.name)
        case.set("time", f"{check.seconds:.3f}")
        if tag := _TAGS.get(check.outcome):
            message = one_line(causes.gist(check), 500) or check.outcome.value
            SubElement(case, tag, type=check.outcome.value, message=message).text = _story(check)
    for number, fault in enumerate(report.faults, 1):
        case = SubElement(suite, "testcase", classname="atf", name=f"the cluster ({number})")
        told = causes.told(fault)
        SubElement(case, "failure", message=one_line(told, 500)).text = f"{told}\n\n{fault.cure}"
    problems = report.problems
    if report.verdict is Verdict.NOTHING_CHECKED:
        problems = [f"{report.verdict.value}: {words.grounds(report)}"]
    if problems:
        case = SubElement(suite, "testcase", classname="atf", name="the run", time="0")
        SubElement(case, "error", message=one_line(problems[0], 500)).text = "\n".join(problems)
    suite.set("tests", str(len(suite.findall("testcase"))))
    for name, tag in ("failures", "failure"), ("errors", "error"), ("skipped", "skipped"):
        suite.set(name, str(len(suite.findall(f"testcase/{tag}"))))
    suite.set("time", f"{report.seconds:.3f}")
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _story(check: Check) -> str:
    parts = [check.promise, check.message]
    if evidence := check.evidence:
        rules = [rule for rule in evidence.rules_broken if rule not in check.message]
        parts += ["\n".join(rules), evidence.where, "\n".join(evidence.commands), evidence.rerun]
    return "\n\n".join(filter(None, parts))
