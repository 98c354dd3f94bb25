"""Each trace as an observation, with a step for each agent that made calls."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from affidavit.contracts.budgets import Cost
from affidavit.contracts.vocabulary import Effect
from affidavit.importers import conventions
from affidavit.importers.conventions import Kind
from affidavit.importers.fields import Fields, located
from affidavit.importers.observations import (
    DEFAULT_STEP,
    NOT_REPORTED,
    Gaps,
    Observation,
    ObservedCall,
    ObservedStep,
    invalid,
)
from affidavit.importers.overlaps import without_repeats
from affidavit.importers.requests import kinds_of, match_requests
from affidavit.importers.span_calls import SpanCall, distinct_calls, start_order
from affidavit.importers.spans import Span
from affidavit.importers.tool_names import tool_name
from affidavit.importers.unread import wraps_call
from affidavit.importers.unread_spans import CallsRead


def read_traces(name: str, traces: Mapping[str, Iterable[Span]]) -> list[Observation]:
    """A file's traces are read together, since one's prompts may tell of another's calls."""
    calls_read, read = CallsRead(), []
    for trace, given in traces.items():
        with located(place := f"{name}, trace {trace}"):
            gaps = Gaps()
            spans = _parents_first(given, gaps)
            kinds = kinds_of(spans)
            calls = without_repeats(distinct_calls(spans, kinds, gaps), gaps)
            match_requests(calls, gaps)
            calls_read.add_trace(spans, kinds, calls, gaps)
            others = frozenset(span.name for span in spans if kinds[span.id] is Kind.OTHER)
            read.append((trace, _steps(spans, kinds, calls, gaps), gaps, others, place))
    calls_read.report_the_rest()
    return [
        Observation(
            steps,
            inputs={"trace_id": trace},
            gaps=gaps,
            unread=gaps.unread,
            other_spans=others,
            place=place,
        )
        for trace, steps, gaps, others, place in read
    ]


def _steps(
    spans: Sequence[Span], kinds: Mapping[str, Kind], counted: Sequence[SpanCall], gaps: Gaps
) -> list[ObservedStep]:
    owners = _owners(spans, kinds)
    calls: dict[str, list[ObservedCall]] = {}
    sources: dict[str, dict[str, Span]] = {}
    for call in counted:
        step, source = owners[call.span.id]
        if call.span.started_at is None and len(counted) > 1:
            gaps.add_unread(f"span {call.span.id}", "A call has no start, so its order is unknown")
        with located(f"span {call.span.id}"):
            calls.setdefault(step, []).append(_call(call, gaps))
        sources.setdefault(step, {})[source.id] = source
    if not counted:
        gaps.add("No span is a model call or a tool call", f"trace {spans[0].trace}")
        calls[DEFAULT_STEP], sources[DEFAULT_STEP] = [], {spans[0].id: spans[0]}
    ends = {step: max(sources[step].values(), key=start_order) for step in calls}
    recorded = {call.span.id for call in counted} | {span.id for span in ends.values()}
    for span in spans:
        if span.error is not None and span.id not in recorded:
            gaps.add("A span that is not a step or a call reports an error", f"span {span.id}")
    return [_step(step, calls[step], list(sources[step].values()), ends[step]) for step in calls]


def _parents_first(given: Iterable[Span], gaps: Gaps) -> list[Span]:
    by_id: dict[str, Span] = {}
    for span in given:
        # A collector that sends a batch again repeats its spans exactly.
        if by_id.setdefault(span.id, span) != span:
            raise invalid(f"Two different spans have the id {span.id}. Remove one.")
    spans: list[Span] = []
    children: dict[str | None, list[Span]] = {}
    for span in sorted(by_id.values(), key=start_order):
        if span.parent in by_id:
            children.setdefault(span.parent, []).append(span)
            continue
        spans.append(span)
        if span.parent is not None and span.needs_parent:
            gaps.add_unread(f"span {span.id}", "A span's parent was left out of the export")
        elif span.parent is not None:
            gaps.add("A span's parent is not in the file", f"span {span.id}")
    for span in spans:
        spans.extend(children.pop(span.id, ()))
    if children:
        raise invalid(f"The parents of span {next(iter(children))} go in a circle. Correct them.")
    return spans


def _owners(spans: Sequence[Span], kinds: Mapping[str, Kind]) -> dict[str, tuple[str, Span]]:
    """For each span, its step's id and span: those of the nearest agent, or else of its root."""
    owners: dict[str, tuple[str, Span]] = {}
    for span in spans:
        if kinds[span.id] is Kind.AGENT:
            # An agent's name is free text, which may end in a line break or join two emoji.
            name = "".join(filter(str.isprintable, conventions.agent_name(span) or ""))
            owners[span.id] = name.replace("/", "_") if name.strip() else DEFAULT_STEP, span
        else:
            owners[span.id] = owners.get(span.parent or "", (DEFAULT_STEP, span))
    return owners


def _step(name: str, calls: list[ObservedCall], spans: list[Span], last: Span) -> ObservedStep:
    times = [at for span in spans for at in _times(span) if at]
    answered = last.error is None and conventions.kind_of(last) in (Kind.AGENT, Kind.OTHER)
    return ObservedStep(
        name,
        calls,
        output=conventions.agent_output(last) if answered else NOT_REPORTED,
        error=last.error,
        started_at=min(times, default=None),
        ended_at=max(times, default=None),
    )


def _times(span: Span) -> tuple[datetime | None, datetime | None]:
    start, end = span.started_at, span.ended_at
    return start, None if start and end and end < start else end


def _call(call: SpanCall, gaps: Gaps) -> ObservedCall:
    attributes, place = call.attributes, f"span {call.span.id}"
    started_at, ended_at = _times(call.span)
    if not (started_at and ended_at):
        gaps.add("A span's times are missing or unreadable", place)
    arguments: Fields | None
    error = call.error
    if call.kind is Kind.MODEL:
        tool, effect = "model", Effect.MODEL
        arguments = conventions.model_arguments(attributes)
        result = conventions.model_result(attributes)
        if "messages" not in arguments or (call.error is None and "messages" not in result):
            gaps.add("A model call's messages are not in the trace", place)
    else:
        tool, effect = tool_name(conventions.tool_name(call.span), gaps, place), None
        arguments, result = call.arguments(), conventions.tool_result(attributes)
        error = error or conventions.tool_error(attributes)
        if arguments is None and conventions.tool_arguments(attributes) is not NOT_REPORTED:
            gaps.add("A call's arguments are not one JSON object of names and values", place)
        if arguments and wraps_call(arguments):
            gaps.add_unread(place, "A call's arguments wrap a call to another tool")
    return ObservedCall(
        tool,
        arguments,
        result=result if error is None else NOT_REPORTED,
        error=error,
        effect=effect,
        cost=None if call.tokens is None else Cost(tokens=call.tokens),
        started_at=started_at,
        ended_at=ended_at,
    )
