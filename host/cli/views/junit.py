"""Replays as JUnit XML, with a test case for each run."""

from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from affidavit.contracts.judging.comparing.tallies import place_of
from affidavit.contracts.judging.reports import ReplayReport
from affidavit.contracts.vocabulary import Verdict

_SUITE = "affidavit.replay"
_ELEMENTS = {Verdict.UNACCEPTABLE: "failure", Verdict.NON_CERTIFIABLE: "error"}


def junit_xml(reports: Sequence[ReplayReport]) -> str:
    counts = Counter(report.verdict for report in reports)
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name=_SUITE,
        tests=str(len(reports)),
        failures=str(counts[Verdict.UNACCEPTABLE]),
        errors=str(counts[Verdict.NON_CERTIFIABLE]),
        skipped="0",
    )
    suite.extend([_case(report) for report in reports])
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _case(report: ReplayReport) -> Element:
    case = Element("testcase", classname=_SUITE, name=_printable(report.run_id))
    if tag := _ELEMENTS.get(report.verdict):
        first = report.first_divergence
        message = place_of(first) if first else "The recorded run was non-certifiable"
        problem = SubElement(case, tag, type=report.verdict.value, message=_printable(message))
        problem.text = _lines(found.message for found in report.differences if not found.tolerated)
    tolerated = [f"tolerated: {found.message}" for found in report.differences if found.tolerated]
    if notes := _lines([*tolerated, *report.warnings, *report.drift]):
        SubElement(case, "system-out").text = notes
    return case


def _lines(rows: Iterable[str]) -> str:
    return "\n".join(map(_printable, rows))


def _printable(text: str) -> str:
    """XML has no way to write most control characters, and ElementTree passes them through."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
