"""One trace as an observation, with a step for each agent that made calls."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

from attrs import define

from affidavit.contracts.budgets import Cost
from affidavit.contracts.vocabulary import Effect
from affidavit.importers import conventions
from affidavit.importers.conventions import Kind
from affidavit.importers.fields import IN_SPANS, has_usage, located, tokens_in
from affidavit.importers.observations import (
    DEFAULT_STEP,
    NOT_REPORTED,
    Gaps,
    Observation,
    ObservedCall,
    ObservedStep,
    invalid,
)
from affidavit.importers.spans import Fields, Span


def read_trace(given: Iterable[Span], place: str) -> Observation:
    gaps = Gaps()
    spans = _parents_first(given, gaps)
    kinds = {span.id: conventions.kind_of(span) for span in spans}
    owners = _owners(spans, kinds)
    counted = _distinct_calls(spans, kinds, gaps)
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
    ends = {step: max(sources[step].values(), key=_start_order) for step in calls}
    recorded = {call.span.id for call in counted} | {span.id for span in ends.values()}
    for span in spans:
        if span.error is not None and span.id not in recorded:
            gaps.add("A span that is not a step or a call reports an error", f"span {span.id}")
    steps = [_step(step, calls[step], list(sources[step].values()), ends[step]) for step in calls]
    return Observation(steps, inputs={"trace_id": spans[0].trace}, gaps=gaps, place=place)


@define(eq=False)
class _Call:
    """A call, with what the other spans that report it add."""

    span: Span
    kind: Kind
    attributes: Fields
    error: str | None
    tokens: int | None = None


@define
class _Below:
    """What a span's descendants hold."""

    has_tokens: bool = False
    models: int = 0
    latest: _Call | None = None
    """The model call that started last."""
    direct_models: int = 0
    direct: _Call | None = None
    """Model calls that aren't inside a tool, and so may be the span's own call over again."""

    def take(self, other: "_Below") -> None:
        self.has_tokens |= other.has_tokens
        self.models += other.models
        self.direct_models += other.direct_models
        self.direct = self.direct or other.direct
        if other.latest and (
            not self.latest or _start_order(other.latest.span) > _start_order(self.latest.span)
        ):
            self.latest = other.latest


def _start_order(span: Span) -> tuple[float, str]:
    """Exporters list spans in any order."""
    return span.started_at.timestamp() if span.started_at else float("inf"), span.id


def _distinct_calls(spans: Sequence[Span], kinds: Mapping[str, Kind], gaps: Gaps) -> list[_Call]:
    """Each call once, though nested spans may report it and its tokens several times.

    `spans` has parents before their children.
    """
    calls = _tool_calls(spans, kinds)
    subtrees: dict[str | None, _Below] = {}
    for span in reversed(spans):
        below, kind, place = subtrees.pop(span.id, _Below()), kinds[span.id], f"span {span.id}"
        answers = not conventions.is_embedding(span)
        tokens = tokens_in(span.attributes, IN_SPANS, gaps, place, answers=answers)
        is_model_call = (
            kind in (Kind.AGENT, Kind.OTHER) and not below.models and not below.has_tokens
        )
        is_model_call = is_model_call and has_usage(span.attributes, IN_SPANS)
        if is_model_call and kind is Kind.AGENT:
            gaps.add("Usage with no model span below it counts as one model call", place)
        if is_model_call or (kind is Kind.MODEL and not below.direct):
            call = calls[span.id] = _Call(span, Kind.MODEL, span.attributes, span.error, tokens)
            below.take(_Below(tokens is not None, 1, call, 1, call))
        elif kind is Kind.MODEL and below.direct and below.direct_models == 1:
            call = below.direct
            call.attributes = {**span.attributes, **call.attributes}
            if call.tokens is None and tokens is not None:
                call.tokens, below.has_tokens = tokens, True
        elif tokens is not None and not below.has_tokens:
            if below.models > 1:
                gaps.add("Several calls have only a total of tokens, counted at the last", place)
            if payer := below.latest or calls.get(span.id):
                payer.tokens, below.has_tokens = tokens, True
        if kind is Kind.TOOL:
            below.direct, below.direct_models = None, 0
        subtrees.setdefault(span.parent, _Below()).take(below)
    return sorted(set(calls.values()), key=lambda call: _start_order(call.span))


def _tool_calls(spans: Sequence[Span], kinds: Mapping[str, Kind]) -> dict[str, _Call]:
    """By span id. A client's span and the server's span inside it give the same call."""
    calls: dict[str, _Call] = {}
    enclosing: dict[str | None, _Call | None] = {}
    repeated: set[str] = set()
    for span in spans:
        outer = enclosing.get(span.parent)
        if kinds[span.id] is Kind.TOOL:
            # A second such span beside the first is a retry, which is a call of its own.
            if outer and outer.span.id not in repeated and _is_same_call(outer, span):
                repeated.add(outer.span.id)
                outer.attributes = {**span.attributes, **outer.attributes}
                outer.error = outer.error or span.error
            else:
                outer = _Call(span, Kind.TOOL, span.attributes, span.error)
            calls[span.id] = outer
        enclosing[span.id] = outer if kinds[span.id] in (Kind.TOOL, Kind.OTHER) else None
    return calls


def _is_same_call(outer: _Call, inner: Span) -> bool:
    pairs = (
        (read(outer.attributes), read(inner.attributes))
        for read in (conventions.tool_call_id, conventions.tool_arguments)
    )
    return conventions.tool_name(outer.span) == conventions.tool_name(inner) and all(
        NOT_REPORTED in pair or pair[0] == pair[1] for pair in pairs
    )


def _parents_first(given: Iterable[Span], gaps: Gaps) -> list[Span]:
    by_id: dict[str, Span] = {}
    for span in given:
        # A collector that sends a batch again repeats its spans exactly.
        if by_id.setdefault(span.id, span) != span:
            raise invalid(f"Two different spans have the id {span.id}. Remove one.")
    spans: list[Span] = []
    children: dict[str | None, list[Span]] = {}
    for span in sorted(by_id.values(), key=_start_order):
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


def _call(call: _Call, gaps: Gaps) -> ObservedCall:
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
