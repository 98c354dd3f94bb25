"""JUnit XML, as CI services read it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from attrs import frozen


@frozen(kw_only=True)
class Case:
    name: str
    result: str | None
    """`failure`, `error` or `skipped`, or `None` if it passed. The next three describe that."""
    kind: str
    message: str
    details: Sequence[str]
    notes: Sequence[str]


def suite_xml(name: str, cases: Sequence[Case]) -> str:
    counts = Counter(case.result for case in cases)
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name=name,
        tests=str(len(cases)),
        failures=str(counts["failure"]),
        errors=str(counts["error"]),
        skipped=str(counts["skipped"]),
    )
    for case in cases:
        element = SubElement(suite, "testcase", classname=name, name=_printable(case.name))
        if case.result is not None:
            result = SubElement(element, case.result, type=case.kind)
            result.set("message", _printable(case.message))
            result.text = _lines(case.details)
        if case.notes:
            SubElement(element, "system-out").text = _lines(case.notes)
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, encoding="unicode")}\n'


def _lines(rows: Iterable[str]) -> str:
    return "\n".join(map(_printable, rows))


def _printable(text: str) -> str:
    """XML has no way to write most control characters, and ElementTree passes them through."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
