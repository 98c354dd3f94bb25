"""One call that two instrumentors report side by side, in spans that overlap but aren't nested."""

import heapq
from collections.abc import Callable, Hashable, Iterator
from datetime import datetime

from attrs import define

from affidavit.importers import conventions
from affidavit.importers.conventions import Kind
from affidavit.importers.observations import NOT_REPORTED, Gaps
from affidavit.importers.requests import requests_of
from affidavit.importers.span_calls import SpanCall, is_same_tool_call

_MOST_REPORTERS = 8


@define(eq=False)
class _Report:
    call: SpanCall
    reporters: frozenset[str]
    name: str
    """The tool's or the model's."""
    signs: tuple[Hashable, Hashable, Hashable]
    """What another report of the call would share, the surest first. Any may be missing."""


Open = list[tuple[datetime, str, _Report]]
"""A heap of reports, with the first to end on top."""


def without_repeats(calls: list[SpanCall], gaps: Gaps) -> list[SpanCall]:
    """`calls` are in the order of their starts.

    Spans of one instrumentor are always distinct calls. So are tool calls that share no id, since
    to merge those could hide a repeated write.
    """
    if len({call.span.reporter for call in calls}) < 2:
        return calls
    reports = list(map(_report, calls))
    for sign in (lambda r: r.signs[0], lambda r: r.signs[1], lambda r: r.signs[2]):
        repeats = set()
        for first, second in _pairs(reports, sign):
            first.call.absorb(second.call)
            repeats.add(second)
        reports = [report for report in reports if report not in repeats]
    for _, second in _pairs(reports, lambda r: r.call.kind is Kind.MODEL or r.name):
        place = f"span {second.call.span.id}"
        gaps.add("Two instrumentors may report the same call, which counts twice", place)
    return [report.call for report in reports]


def _report(call: SpanCall) -> _Report:
    attributes, reporters = call.attributes, frozenset([call.span.reporter])
    if call.kind is Kind.TOOL:
        name = conventions.tool_name(call.span)
        return _Report(call, reporters, name, (conventions.tool_call_id(attributes), None, None))
    model = conventions.model_name(attributes)
    name = "" if model is NOT_REPORTED else str(model).rpartition("/")[2]
    asked = frozenset((m.name, m.id) for m in requests_of(attributes) if m.id)
    return _Report(call, reporters, name, (conventions.response_id(attributes), asked, call.tokens))


def _pairs(
    reports: list[_Report], sign: Callable[[_Report], Hashable]
) -> Iterator[tuple[_Report, _Report]]:
    """Each report with an earlier one that is still open, has its sign and has other reporters."""
    waiting: dict[Hashable, dict[frozenset[str], Open]] = {}
    for report in reports:
        start, end = report.call.span.started_at, report.call.span.ended_at
        if not (start and end and (mark := sign(report))):
            continue
        groups, kept = waiting.setdefault((report.call.kind, mark), {}), report
        if first := _take(groups, report, start):
            yield first, report
            first.reporters |= report.reporters
            kept, end = first, first.call.span.ended_at or end
        if kept.reporters in groups or len(groups) < _MOST_REPORTERS:
            heapq.heappush(groups.setdefault(kept.reporters, []), (end, kept.call.span.id, kept))


def _take(groups: dict[frozenset[str], Open], report: _Report, start: datetime) -> _Report | None:
    for reporters, heap in groups.items():
        while heap and heap[0][0] <= start and heap[0][2].call.span.started_at != start:
            heapq.heappop(heap)
        if heap and reporters.isdisjoint(report.reporters) and _agree(heap[0][2], report):
            return heapq.heappop(heap)[2]
    return None


def _agree(one: _Report, other: _Report) -> bool:
    if one.call.kind is Kind.TOOL:
        return is_same_tool_call(one.call, other.call)
    # One may name the model as it was asked for, and the other with its date.
    shorter, longer = sorted((one.name, other.name), key=len)
    signs = zip(one.signs, other.signs, strict=True)
    return shorter in longer and all(a == b or not (a and b) for a, b in signs)
