"""From what a check or guard returned or raised to a finding."""

from typing import TypeAlias

from attrs import evolve

from affidavit.actors.usercode.containment import Cancelled, Error, Outcome, Value
from affidavit.actors.usercode.errors import describe_error, safe_text
from affidavit.contracts.reading.details import detail_of
from affidavit.contracts.record.events import Found
from affidavit.contracts.results import Finding
from affidavit.contracts.vocabulary import Result

Verdicts: TypeAlias = list[tuple[Found, bytes | None]]
"""Findings, each with its reason before that is redacted and stored."""


def read_verdict(blank: Found, outcome: Outcome) -> Verdicts:
    """`blank` with its result, or nothing if the rule was stopped. Only a plain yes is a pass."""
    reason = None
    match outcome:
        case Cancelled():
            return []
        case Error(error):
            result, reason = Result.ERROR, describe_error(error)
        case Value(value) if type(value) is bool:
            result = Result.PASSED if value else Result.FAILED
        case Value(value) if type(value) is Finding and _is_coherent(value):
            result = Result(value.result)
            reason = None if value.reason is None else detail_of(safe_text(value.reason))
        case Value(value):
            kind = (
                "a Finding at odds with itself" if type(value) is Finding else type(value).__name__
            )
            result = Result.ERROR
            reason = detail_of(f"it returned {kind}, not a bool or an af.Finding(bool, reason)")
    return [(evolve(blank, result=result), reason)]


def _is_coherent(finding: Finding) -> bool:
    known = isinstance(finding.result, str) and finding.result in tuple(Result)
    return known and finding.passed is (finding.result == Result.PASSED)
