"""One trace as an observation, with a step for each agent that made calls."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from affidavit.contracts.budgets import Cost
from affidavit.contracts.vocabulary import Effect
from affidavit.observing.formats import conventions
from affidavit.observing.formats.conventions import Kind
from affidavit.observing.formats.counting import Counted, counted_calls, order
from affidavit.observing.formats.shapes import located
from affidavit.observing.formats.spans import Span
from affidavit.observing.gaps import Gaps
from affidavit.observing.reported import (
    DEFAULT_STEP,
    NOT_REPORTED,
    Observation,
    ObservedCall,
    ObservedStep,
    invalid,
)


def read_trace(given: Iterable[Span], place: str) -> Observation:
    gaps = Gaps()
    spans = _parents_first(given, gaps)
    kinds = {span.id: conventions.kind_of(span) for span in spans}
    owners = _owners(spans, kinds)
    counted = counted_calls(spans, kinds, gaps)
    calls: dict[str, list[ObservedCall]] = {}
    sources: dict[str, dict[str, Span]] = {}
    for call in counted:
        step, source = owners[call.span.id]
        with located(f"span {call.span.id}"):
            calls.setdefault(step, []).append(_call(call, gaps))
        sources.setdefault(step, {})[source.id] = source
    if not counted:
        gaps.add("No span is a model call or a tool call", f"trace {spans[0].trace}")
        calls[DEFAULT_STEP], sources[DEFAULT_STEP] = [], {spans[0].id: spans[0]}
    ends = {step: max(sources[step].values(), key=order) for step in calls}
    recorded = {call.span.id for call in counted} | {span.id for span in ends.values()}
    for span in spans:
        if span.error is not None and span.id not in recorded:
            gaps.add("A span that is not a step or a call reports an error", f"span {span.id}")
    steps = [_step(step, calls[step], list(sources[step].values()), ends[step]) for step in calls]
    return Observation(steps, inputs={"trace_id": spans[0].trace}, gaps=gaps, place=place)


def _parents_first(given: Iterable[Span], gaps: Gaps) -> list[Span]:
    by_id: dict[str, Span] = {}
    for span in given:
        # A collector that sends a batch again repeats its spans exactly.
        if by_id.setdefault(span.id, span) != span:
            raise invalid(f"Two different spans have the id {span.id}. Remove one.")
    spans: list[Span] = []
    children: dict[str | None, list[Span]] = {}
    for span in sorted(by_id.values(), key=order):
        if span.parent in by_id:
            children.setdefault(span.parent, []).append(span)
            continue
        spans.append(span)
        if span.parent is not None:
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
            name = conventions.agent_name(span) or DEFAULT_STEP
            owners[span.id] = name.replace("/", "_"), span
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


def _call(call: Counted, gaps: Gaps) -> ObservedCall:
    attributes, place = call.attributes, f"span {call.span.id}"
    started_at, ended_at = _times(call.span)
    if not (started_at and ended_at):
        gaps.add("A span's times are missing or unreadable", place)
    if call.kind is Kind.MODEL:
        tool, effect = "model", Effect.MODEL
        arguments = conventions.model_arguments(attributes)
        result = conventions.model_result(attributes)
        if "messages" not in arguments or (call.error is None and "messages" not in result):
            gaps.add("A model call's messages are not in the trace", place)
    else:
        tool, effect = conventions.tool_name(call.span), None
        arguments = conventions.tool_arguments(attributes)
        result = conventions.tool_result(attributes)
        if arguments is not NOT_REPORTED and not isinstance(arguments, dict):
            gaps.add("A call's arguments are not one JSON object", place)
    return ObservedCall(
        tool,
        arguments if isinstance(arguments, dict) else None,
        result=result if call.error is None else NOT_REPORTED,
        error=call.error,
        effect=effect,
        cost=None if call.tokens is None else Cost(tokens=call.tokens),
        started_at=started_at,
        ended_at=ended_at,
    )
